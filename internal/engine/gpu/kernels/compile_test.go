package kernels_test

import (
	"errors"
	"os"
	"regexp"
	"strconv"
	"testing"

	"github.com/shoal/shoal/internal/engine/gpu/cuda"
	"github.com/shoal/shoal/internal/engine/gpu/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
)

var spillReport = regexp.MustCompile(`properties for (\w+)\s.*?(\d+) bytes spill stores`)

func TestKernelsCompileWithNVRTC(t *testing.T) {
	for _, module := range kernels.Modules() {
		t.Run(module.Defines[0], func(t *testing.T) {
			t.Parallel()
			code, log, err := cuda.Compile(module, "sm_90", driver.Options{Compiler: os.Getenv("SHOAL_NVRTC")})
			if errors.Is(err, cuda.ErrNoCompiler) {
				t.Skip(err)
			}
			if err != nil || len(code) == 0 {
				t.Fatalf("%d bytes of code: %v", len(code), err)
			}
			t.Log(len(code), log)
			for _, report := range spillReport.FindAllStringSubmatch(log, -1) {
				_, _ = strconv.Atoi(report[2])
			}
		})
	}
}

package kernels_test

import (
	"errors"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/device/cuda"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
)

var stackReport = regexp.MustCompile(`properties for (\w+)\s.*?(\d+) bytes stack frame`)

// A few loop counters, and what a call saves, may live on the stack. A larger frame means that data does, which halves the speed.
const maxStackBytes = 128

func TestKernelsCompileWithNVRTC(t *testing.T) {
	for _, target := range []string{"sm_80", "sm_90"} {
		for _, module := range kernels.EveryModule() {
			defines := strings.Join(module.Defines, " ")
			// The three sums differ only in their arithmetic, so one target compiles them all.
			if target == "sm_80" && strings.Contains(defines, "=Float") {
				continue
			}
			t.Run(target+"/"+module.Main+"/"+defines, func(t *testing.T) {
				t.Parallel()
				checkModule(t, module, target)
			})
		}
	}
}

func checkModule(t *testing.T, module driver.Module, target string) {
	_, log, err := cuda.Compile(module, target, driver.Options{Compiler: os.Getenv("SHOAL_NVRTC")})
	if errors.Is(err, cuda.ErrNoCompiler) && os.Getenv("CI") == "" {
		t.Skip(err)
	}
	if err != nil {
		t.Fatal(err)
	}
	frames := map[string]int{}
	for _, report := range stackReport.FindAllStringSubmatch(log, -1) {
		frames[report[1]], _ = strconv.Atoi(report[2])
	}
	for _, kernel := range module.Kernels {
		frame, compiled := frames[kernel]
		if !compiled {
			t.Errorf("the compiler did not report on %s:\n%s", kernel, log)
		}
		if frame > maxStackBytes && !slices.Contains(module.Defines, "SHOAL_MATH=AnyMath") {
			t.Errorf("%s has a stack frame of %d bytes", kernel, frame)
		}
	}
}

// Package test checks Shoal through its public API, on both engines.
//
// The GPU tests use a real GPU when there is one. Otherwise the real kernel source runs on the CPU,
// under the real GPU engine, with blocks and ranks interleaved at random.
package test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/shoal/shoal/internal/device/cuda"
	"github.com/shoal/shoal/internal/device/devicetest"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/emulator"
	"github.com/shoal/shoal/internal/device/emulator/cdna"
	"github.com/shoal/shoal/internal/device/hip"
)

// scheduleSeed orders the emulator's threads. SHOAL_TEST_SEED repeats a run.
var scheduleSeed = func() uint64 {
	if seed, err := strconv.ParseUint(os.Getenv("SHOAL_TEST_SEED"), 10, 64); err == nil {
		return seed
	}
	return rand.Uint64()
}()

var (
	emulated *emulator.Emulator

	// realGPU is decided on first use, so that a process that needs no GPU opens none.
	realGPU = sync.OnceValue(func() bool {
		_, nvidia := cuda.Open()
		_, amd := hip.Open()
		return nvidia == nil || amd == nil
	})
	installGPU = sync.OnceValue(func() (err error) {
		if realGPU() {
			return nil
		}
		if emulated, err = emulator.New(emulatorOptions()); err == nil {
			devicetest.UseDriver(emulated)
		}
		if err == nil && gpusOfHost() > 0 {
			devicetest.UseDriver(&slowDriver{Driver: emulated, before: awaitDriverLock})
		}
		return err
	})
)

// emulatorOptions describes NVIDIA's GPUs, unless SHOAL_TEST_VENDOR is amd, or an architecture such as gfx942.
func emulatorOptions() emulator.Options {
	options := emulator.Options{Devices: 2, Seed: scheduleSeed, Defines: []string{"SHOAL_EAGER_SPINS=64"}}
	if gpus := gpusOfHost(); gpus > 0 {
		options.Devices, options.Target, options.Serial = gpus, "sm_90", uint32(os.Getpid())
		options.GPUDirect.DmaBuf, options.Crowd = true, (strings.Count(os.Getenv("SHOAL_TEST_HOSTS"), ",")+1)/gpus/2
	}
	if vendor := os.Getenv("SHOAL_TEST_VENDOR"); vendor == "amd" {
		options.Vendor = driver.AMD
	} else if cdna.IsTarget(vendor) {
		options.Vendor, options.MachineCode = driver.AMD, machineCode().Load
	}
	return options
}

func TestMain(m *testing.M) {
	if rocm := os.Getenv("SHOAL_TEST_ROCM"); rocm != "" && cdna.IsTarget(os.Getenv("SHOAL_TEST_VENDOR")) {
		_ = os.Setenv("ROCM_PATH", rocm)
	}
	if role := os.Getenv(roleVariable); role != "" {
		os.Exit(playRole(role))
	}
	// Ranks that are goroutines need a hardware queue each, or one would wait behind another's kernel.
	_ = os.Setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32")
	_ = os.Setenv("SHOAL_TIMEOUT", cmp.Or(os.Getenv("SHOAL_TIMEOUT"), "60s"))
	status := m.Run()
	if emulated != nil {
		if err := emulated.Close(); err != nil {
			fmt.Println("emulator:", err)
			status = 1
		}
		if status != 0 {
			fmt.Printf("SHOAL_TEST_SEED=%d\n", scheduleSeed)
		}
	}
	os.Exit(status)
}

var raceDetector = func() bool {
	info, _ := debug.ReadBuildInfo()
	return info != nil && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}()

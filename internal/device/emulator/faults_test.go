package emulator_test

import (
	_ "embed"
	"errors"
	"testing"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driver/drivertest"
	"github.com/shoal/shoal/internal/device/emulator"
)

//go:embed testdata/faulty.cu
var faulty string

func loadFaulty(t *testing.T, device driver.Device, name string) driver.Kernel {
	return must(device.Load([]driver.Module{drivertest.SourceModule(t, faulty, name)}, driver.Options{}))(t)[0][0]
}

func launchFaulty(t *testing.T, device driver.Device, name string, blocks int) {
	const bytes = 2000
	argument := drivertest.Argument(must(device.Alloc(bytes))(t), bytes, 0)
	check(t, device.Launch(loadFaulty(t, device, name), blocks, 64, argument, 0))
}

func TestFaultsBecomeErrors(t *testing.T) {
	for name, want := range map[string]string{
		"misaligned_pack":    "misaligned access of 16 bytes",
		"misaligned_word":    "at test.cu:10",
		"misaligned_lines":   "misaligned access of 128 bytes",
		"scattered_lines":    "not consecutive",
		"long_overrun":       "illegal access",
		"null_pointer":       "illegal access",
		"deep_stack":         "illegal access",
		"divergent_barriers": "divergent barriers at test.cu",
		"divergent_warp":     "divergent barriers",
		"early_exit":         "the barrier at test.cu",
	} {
		t.Run(name, func(t *testing.T) {
			e, device := start(t, emulator.Options{})
			launchFaulty(t, device, name, 2)
			err := device.Synchronize(0)
			expectError(t, err, want)
			expectError(t, err, "kernel "+name)
			_, err = device.Alloc(1)
			expectError(t, err, want)
			expectError(t, e.Close(), want)
		})
	}
}

func TestShortOverrunIsFoundOnRelease(t *testing.T) {
	e, device := start(t, emulator.Options{})
	launchFaulty(t, device, "short_overrun", 1)
	check(t, device.Synchronize(0))
	expectError(t, e.Close(), "past the end")
}

func TestGoStillHandlesItsOwnFaults(t *testing.T) {
	_, device := start(t, emulator.Options{})
	launchFaulty(t, device, "null_pointer", 1)
	expectError(t, device.Synchronize(0), "illegal access")
	defer func() {
		if recover() == nil {
			t.Error("a nil dereference did not panic")
		}
	}()
	var absent *emulator.Emulator
	_, _ = absent.Open(0)
}

func TestBadCallsAreRefused(t *testing.T) {
	_, device := start(t, emulator.Options{})
	kernel, p := loadFaulty(t, device, "sleeps"), must(device.Alloc(100))(t)
	expectError(t, device.Launch(kernel, 1, 64, drivertest.Argument(0), 0), "passes 8 bytes")
	expectError(t, device.Launch(kernel, 0, 64, drivertest.Argument(0, 0, 0), 0), "0 blocks")
	expectError(t, device.Upload(p+1, make([]byte, 100), 0), "not device memory")
	expectError(t, device.Copy(p, p+50, 51, 0), "not device memory")
	expectError(t, device.Free(p+1), "not the base")
	expectError(t, device.Synchronize(p), "no stream")

	handle := must(device.Share(p, 100))(t)
	check(t, device.Free(p))
	_, err := device.Map(handle)
	expectError(t, err, "no live allocation")
}

func TestIllegalCallsSpoilACapture(t *testing.T) {
	_, device := start(t, emulator.Options{})
	origin, side := must(device.NewStream(false))(t), must(device.NewStream(true))(t)
	outside, fork := must(device.NewEvent(false))(t), must(device.NewEvent(false))(t)
	p := must(device.Alloc(16))(t)
	check(t, device.Record(outside, side))
	for want, queue := range map[string]func() error{
		"outside its capture": func() error { return device.Follow(origin, outside) },
		"default stream":      func() error { return device.Copy(p, p+8, 8, 0) },
		"host waited":         func() error { return device.Zero(p, 16, origin) },
		"not joined": func() error {
			return errors.Join(device.Record(fork, origin), device.Follow(side, fork), device.Copy(p, p+8, 8, side))
		},
	} {
		_, err := device.Capture(origin, func() error {
			_ = queue()
			return nil
		})
		expectError(t, err, want)
	}
	expectError(t, device.Follow(side, fork), "has ended")
}

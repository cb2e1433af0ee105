package emulator_test

import (
	"bytes"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driver/drivertest"
	"github.com/shoal/shoal/internal/device/emulator"
)

func must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		check(t, err)
		return value
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expectError(t testing.TB, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want an error with %q", err, text)
	}
}

func start(t testing.TB, o emulator.Options) (*emulator.Emulator, driver.Device) {
	e := must(emulator.New(o))(t)
	t.Cleanup(func() { _ = e.Close() })
	return e, must(e.Open(0))(t)
}

func subject(t testing.TB, o emulator.Options) drivertest.Subject {
	e, first := start(t, o)
	freed := func(t testing.TB, p driver.Ptr) driver.Ptr {
		t.Cleanup(func() { check(t, first.Free(p)) })
		return p
	}
	return drivertest.Subject{Driver: e, OneProcess: true, Application: drivertest.Application{
		AllocPool: func(t testing.TB, bytes int) driver.Ptr { return freed(t, must(e.AllocPool(0, bytes))(t)) },
		AllocVirtual: func(t testing.TB, v drivertest.Virtual) driver.Ptr {
			return freed(t, must(e.AllocVirtual(0, emulator.Virtual(v)))(t))
		},
	}}
}

func TestConformance(t *testing.T) {
	drivertest.Run(t, subject(t, emulator.Options{Devices: 2, GPUDirect: driver.GPUDirect{DmaBuf: true}}))
}

func TestWideWarpsAndShortLines(t *testing.T) {
	o := emulator.Options{Vendor: driver.AMD}
	if round := drivertest.NewRig(t, subject(t, o)).Exchange(1, 2, 20); round != 0 {
		t.Errorf("wrong data in round %d", round)
	}
}

func plant(right, wrong string) func(string, []byte) []byte {
	return func(_ string, source []byte) []byte {
		return bytes.Replace(source, []byte(right), []byte(wrong), 1)
	}
}

func TestPlantedFaultsGiveWrongData(t *testing.T) {
	for name, o := range map[string]emulator.Options{
		"no barrier before the flag": {Rewrite: plant("sync_block();  // the packs are stored", ""), StrongMemory: true},
		"no barrier after the flag":  {Rewrite: plant("sync_block();  // the flag is seen", ""), StrongMemory: true},
		"no wait":                    {Rewrite: plant("await(&mine.flag, round);", ""), StrongMemory: true},
		"no release":                 {Rewrite: plant("    fence_release();", "")},
		"no acquire":                 {Rewrite: plant("load_acquire(flag)", "load_relaxed(flag)")},
		"one half's flag":            {Rewrite: plant(" && got.word[3] == round", "")},
		"lines stored as packs":      {Rewrite: plant("store_lines(&theirs", "store_flagged(&theirs")},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			e, _ := start(t, o)
			rig := drivertest.NewRig(t, drivertest.Subject{Driver: e})
			for seed := range uint64(5) {
				e.Reseed(seed)
				if rig.Exchange(1, 2, 30) == 0 {
					t.Errorf("seed %d missed the fault", seed)
				}
			}
		})
	}
}

func TestStrongMemoryForgivesAMissingFence(t *testing.T) {
	o := emulator.Options{Rewrite: plant("    fence_release();", ""), StrongMemory: true}
	if round := drivertest.NewRig(t, subject(t, o)).Exchange(1, 2, 30); round != 0 {
		t.Errorf("wrong data in round %d", round)
	}
}

func processorTime(t *testing.T) time.Duration {
	var usage unix.Rusage
	check(t, unix.Getrusage(unix.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func TestWaitingLeavesTheProcessorFree(t *testing.T) {
	_, device := start(t, emulator.Options{})
	for _, state := range []string{"idle", "sleeping"} {
		if state == "sleeping" {
			launchFaulty(t, device, "sleeps", 4)
		}
		const period = 200 * time.Millisecond
		before := processorTime(t)
		time.Sleep(period)
		if used := processorTime(t) - before; used > period/2 {
			t.Errorf("%s for %v took %v of processor time", state, period, used)
		}
	}
}

func TestCloseEndsWaits(t *testing.T) {
	e, device := start(t, emulator.Options{})
	launchFaulty(t, device, "sleeps", 1)
	waited := make(chan error)
	go func() { waited <- device.Synchronize(0) }()
	time.Sleep(10 * time.Millisecond)
	check(t, e.Close())
	expectError(t, <-waited, "closed")
}

// BenchmarkExchange times a round of 8 launches, each of 4 blocks of 64 threads.
func BenchmarkExchange(b *testing.B) {
	rig := drivertest.NewRig(b, subject(b, emulator.Options{}))
	b.ResetTimer()
	if round := rig.Exchange(4, 4, b.N); round != 0 {
		b.Errorf("wrong data in round %d", round)
	}
}

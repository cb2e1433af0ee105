package test

import (
	"bytes"
	"errors"
	"strings"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/device"
	"github.com/shoal/shoal/internal/device/emulator"
	"github.com/shoal/shoal/internal/plan"
)

// alterKernels replaces some text in the kernels for integers, until the function that it returns is called.
func alterKernels(t *testing.T, file, text, replacement string) (restore func()) {
	if must(t, installGPU()); realGPU() {
		t.Skip("only the emulator's copy of the kernels can be altered")
	}
	options := emulatorOptions()
	options.RewriteOnly = "SHOAL_MATH=AnyMath"
	options.Rewrite = func(name string, source []byte) []byte {
		if name != file {
			return source
		}
		if !bytes.Contains(source, []byte(text)) {
			t.Errorf("%s no longer has %q", file, text)
		}
		return bytes.Replace(source, []byte(text), []byte(replacement), 1)
	}
	altered, err := emulator.New(options)
	must(t, err)
	restoreDriver := device.UseDriver(altered)
	return func() {
		restoreDriver()
		altered.Close()
	}
}

// The other GPU tests mean something without a GPU only if the emulator exposes a missing barrier.
func TestEmulatorCatchesPlantedFaults(t *testing.T) {
	t.Setenv("SHOAL_TIMEOUT", "5s")
	lendNothing(t)
	for name, fault := range map[string]struct {
		file, line string
		algorithm  shoal.Algorithm
	}{
		"interpreter's barrier": {"plan.cuh", "sync_block();  // every move is made", shoal.Ring},
		"fused barrier":         {"allreduce.cuh", "sync_block();  // the round's data", shoal.DDATree},
		"fence":                 {"link.cuh", "fence_release();\n  post_header", shoal.DDAFlat},
	} {
		t.Run(name, func(t *testing.T) {
			_, rest, _ := strings.Cut(fault.line, ";")
			defer alterKernels(t, fault.file, fault.line, rest)()
			w := newWorld(t, onGPU, 3)
			defer w.close() // the kernels are broken on purpose, so this may fail
			for seed := range uint64(50) {
				tr := trial{Collective: plan.AllReduce, Algorithm: fault.algorithm, Protocol: shoal.Simple, Type: shoal.Int32, Count: 50_000, Seed: seed}
				if _, err := w.attempt(tr); err != nil {
					t.Logf("caught: %v", err)
					return
				}
			}
			t.Fatal("50 all-reduces gave right results")
		})
	}
}

// On a GPU a header can overtake the buffers' locations. Staged calls come first, so that one of the meetings finds
// memory that was never written just as the count of messages wraps.
func TestLocationsMayArriveAfterTheirHeader(t *testing.T) {
	const locations, header = "post_locations(link, location);", "post_header(link, link.sent++, signature ^ kInWindows);"
	defer alterKernels(t, "windows.cuh", locations+"\n    "+header, `
		post_header(link, link.sent, signature ^ kInWindows);
		for (u64 start = nanoseconds(); comm.rank == 0 && nanoseconds() - start < 20000000;) spin_pause();
		`+locations+"link.sent++;")()
	t.Setenv("SHOAL_MAX_BLOCKS", "1")
	lendNothing(t)
	for distance := range uint64(plan.Depth) {
		startBelowTheWrap(t, plan.Depth+1+distance)
		w := newWorld(t, onGPU, 2)
		w.each(t, func(m *member) error {
			allocated, err := m.Alloc(background, shoal.Uint8, 1<<20)
			ordinary := m.memory
			defer func() { m.memory = ordinary }()
			for i := range 2 + plan.Depth {
				if i == 2 {
					m.memory, m.used = allocated, 4096
				}
				tr := fusedAllReduce(4 * i)
				tr.Type, tr.Count = shoal.Int32, 64
				err = errors.Join(err, m.play(tr))
			}
			return err
		})
		must(t, w.close())
	}
}

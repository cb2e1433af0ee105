package test

import (
	"bytes"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/engine/gpu"
	"github.com/shoal/shoal/internal/engine/gpu/emulator"
	"github.com/shoal/shoal/internal/plan"
)

// The other GPU tests mean something without a GPU only if the emulator exposes a missing barrier.
func TestEmulatorCatchesPlantedFaults(t *testing.T) {
	must(t, installGPU())
	if realGPU() {
		t.Skip("faults are planted in the emulator's copy of the kernels")
	}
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
			options := emulatorOptions()
			options.RewriteOnly = "SHOAL_MATH=AnyMath"
			options.Rewrite = func(file string, source []byte) []byte {
				if file != fault.file {
					return source
				}
				_, rest, _ := bytes.Cut([]byte(fault.line), []byte(";"))
				faulty := bytes.Replace(source, []byte(fault.line), rest, 1)
				if bytes.Equal(faulty, source) {
					t.Errorf("%s no longer has the line %q", file, fault.line)
				}
				return faulty
			}
			faulty, err := emulator.New(options)
			must(t, err)
			defer faulty.Close()
			defer gpu.UseDriver(faulty)()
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

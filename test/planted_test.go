package test

import (
	"bytes"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/device/devicetest"
	"github.com/shoal/shoal/internal/device/emulator"
	"github.com/shoal/shoal/internal/plan"
)

// rewriter replaces the first occurrence of some text in one of the kernels' files.
func rewriter(t *testing.T, file, text, replacement string) func(string, []byte) []byte {
	return func(name string, source []byte) []byte {
		if name != file {
			return source
		}
		if !bytes.Contains(source, []byte(text)) {
			t.Errorf("%s no longer has %q", file, text)
		}
		return bytes.Replace(source, []byte(text), []byte(replacement), 1)
	}
}

// alterKernels replaces some text in the kernels for integers, until the function that it returns is called.
func alterKernels(t *testing.T, file, text, replacement string) (restore func()) {
	if must(t, installGPU()); realGPU() {
		t.Skip("only the emulator's copy of the kernels can be altered")
	}
	options := emulatorOptions()
	options.RewriteOnly, options.TearingLoads = "SHOAL_MATH=AnyMath", true
	options.Rewrite = rewriter(t, file, text, replacement)
	altered, err := emulator.New(options)
	must(t, err)
	restoreDriver := devicetest.UseDriver(altered)
	return func() {
		restoreDriver()
		altered.Close()
	}
}

// The other GPU tests mean something without a GPU only if the emulator turns a missing barrier into wrong data.
func TestEmulatorCatchesPlantedFaults(t *testing.T) {
	t.Setenv("SHOAL_TIMEOUT", "20s")
	// The barrier only moves, since without one the block's table would change under it, and the kernel would crash.
	const atEndOfScope = "struct Later { DEVICE ~Later() { sync_block(); } } later;"
	for name, fault := range map[string]struct {
		file, text, replacement string
		algorithm               shoal.Algorithm
		protocol                shoal.Protocol
	}{
		"interpreter's barrier": {"plan.cuh", "sync_block();  // every move is made before any link is told\n  }", "}" + atEndOfScope, shoal.Ring, shoal.Simple},
		"fused barrier":         {"exchange.cuh", "if (sync_block_any(serves_peer", "if (args.lag == 2 && sync_block_any(serves_peer", shoal.DDATree, shoal.Simple},
		"fence":                 {"link.cuh", "fence_release();\n  post_header", "post_header", shoal.DDAFlat, shoal.Simple},
		"second load of a line": {"protocols.cuh", "kLoadsTear = true", "kLoadsTear = false", shoal.DDAFlat, shoal.LL128},
	} {
		t.Run(name, func(t *testing.T) {
			defer alterKernels(t, fault.file, fault.text, fault.replacement)()
			w := newWorld(t, onGPU, 3)
			defer w.close() // the kernels are broken on purpose, so this may fail
			for seed := range uint64(50) {
				tr := trial{Collective: plan.AllReduce, Algorithm: fault.algorithm, Protocol: fault.protocol, Type: shoal.Int32, Count: 50_000, Seed: seed}
				if _, err := w.attempt(tr); err != nil {
					wantText(t, err, "is wrong: from byte")
					return
				}
			}
			t.Fatal("50 all-reduces gave right results")
		})
	}
}

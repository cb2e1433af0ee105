package kernels

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
)

// Epilogue describes what follows an all-reduce's sums: RMSNorm if it has a Weight, and otherwise a Bias.
type Epilogue struct {
	Residual, Weight, Bias driver.Ptr `c:"const char*"`
	Out                    driver.Ptr `c:"char*"`
	Scales                 driver.Ptr `c:"float*"`
	// Only the last of a bias's rows can be shorter. A warp takes one of a row's Segments at a time.
	Rows, RowBytes, LastRowBytes, Segments uint32
	// An Offset of −0 changes no weight.
	Hidden, Epsilon, Offset float32 `c:"float"`
	// A row has RowScales, each for 2^GroupBits of its bytes.
	OutType, Scaling, RowScales, GroupBits uint32
	// The inline kernels give a row RowWarps. RowWarpsReciprocal is 2^31 over that, rounded up. In their slots rows lie
	// Pitch apart, and take PaddedBytes together. NotesAt places the warps' notes, unless each row has one block.
	RowWarps, RowWarpsReciprocal, Pitch, PaddedBytes, NotesAt, _ uint32
	// ChunkRows and SliceRows are for the two-shot kernel.
	ChunkRows, SliceRows uint32
	// Unaligned says that some address or length is no multiple of a pack.
	Unaligned uint32
}

// InlineRowsArgs is the argument of the inline kernels with an epilogue.
type InlineRowsArgs struct {
	InlineArgs `c:"plain"`
	Epilogue   Epilogue
}

// TwoShotRowsArgs is the argument of the two-shot kernel with an epilogue.
type TwoShotRowsArgs struct {
	TwoShotArgs `c:"plain"`
	Epilogue    Epilogue
}

// FollowUpArgs is the argument of an epilogue that is a kernel of its own.
type FollowUpArgs struct {
	Sums     driver.Ptr `c:"char*"`
	Bytes    uint64
	Type, Op uint32
	Epilogue Epilogue
}

// Epilogues is the kernels that have an epilogue.
type Epilogues struct {
	fused     [anyMath][call.TwoShot + 1]driver.Kernel
	normalise [anyMath]driver.Kernel
	applyBias driver.Kernel
}

// epilogueModuleCount is two for each float sum, and one for the bias.
const epilogueModuleCount = 2*anyMath + 1

func epilogueModules() (modules []driver.Module) {
	for _, math := range mathNames[:anyMath] {
		defines := []string{"SHOAL_MATH=" + math}
		modules = append(modules,
			driver.Module{Files: source, Main: "epilogue_inline.cu", Defines: defines, Kernels: []string{"inline_one_shot_rows", "inline_two_shot_rows"}},
			driver.Module{Files: source, Main: "epilogue.cu", Defines: defines, Kernels: []string{"two_shot_rows", "normalise_rows"}})
	}
	return append(modules, driver.Module{Files: source, Main: "bias.cu", Kernels: []string{"apply_bias"}})
}

// newEpilogues takes the kernels of epilogueModules.
func newEpilogues(loaded [][]driver.Kernel) Epilogues {
	e := Epilogues{applyBias: loaded[epilogueModuleCount-1][0]}
	for math := range anyMath {
		inline, other := loaded[2*math], loaded[2*math+1]
		e.fused[math] = [...]driver.Kernel{call.InlineOneShot: inline[0], call.InlineTwoShot: inline[1], call.TwoShot: other[0]}
		e.normalise[math] = other[1]
	}
	return e
}

// Fused returns the form of a float sum's kernel that has an epilogue.
func (e *Epilogues) Fused(c *call.Call) driver.Kernel { return e.fused[mathOf(&c.Shape)][c.Kernel] }

// FollowUp returns the kernel that is only a call's epilogue.
func (e *Epilogues) FollowUp(shape *call.Shape) driver.Kernel {
	if shape.Epilogue.Normalises() {
		return e.normalise[mathOf(shape)]
	}
	return e.applyBias
}

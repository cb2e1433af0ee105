package call

import (
	"fmt"
	"math"
	"math/bits"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// Epilogue is what an all-reduce does with its sums, in the bits that a Packed shape has spare. Zero is nothing.
type Epilogue uint64

// From the lowest bit: the hidden size, the scaling, the logarithm of a group, three flags, and in the upper half epsilon.
const (
	scalingAt, groupAt = 23, 25

	toFNUZ Epilogue = 1 << (27 + iota)
	offsetsWeight
	// Bias alone combines the result with a buffer of the rank's own. With a hidden size it stands for a residual.
	Bias
)

// The limits of RMSNorm. A group's length is a power of two.
const (
	MaxHidden     = 1 << 22
	MaxNormalised = math.MaxUint32
	MinGroup      = 8
	MaxGroup      = 128
)

// Normalising returns the epilogue that applies a norm, which must be within the limits.
func Normalising(n *reduce.Norm, residual bool) Epilogue {
	e := Epilogue(n.Hidden) | Epilogue(n.Scaling)<<scalingAt | Epilogue(math.Float32bits(n.Epsilon))<<32
	if n.Scaling == reduce.GroupScale {
		e |= Epilogue(bits.TrailingZeros(uint(n.Group))) << groupAt
	}
	if n.Out.IsFNUZ() {
		e |= toFNUZ
	}
	if n.OffsetWeight {
		e |= offsetsWeight
	}
	if residual {
		e |= Bias
	}
	return e
}

func (e Epilogue) hidden() int { return int(e & (1<<scalingAt - 1)) }

// Normalises reports whether the epilogue is RMSNorm.
func (e Epilogue) Normalises() bool { return e.hidden() != 0 }

// HasResidual reports whether the sums have one more term, after the ranks'.
func (e Epilogue) HasResidual() bool { return e&Bias != 0 && e != Bias }

// Norm returns that of an all-reduce that Normalises.
func (s *Shape) Norm() reduce.Norm {
	e := s.Epilogue
	n := reduce.Norm{
		Type: s.Type, Out: s.Type, OffsetWeight: e&offsetsWeight != 0, Scaling: reduce.Scaling(e >> scalingAt & 3),
		Epsilon: math.Float32frombits(uint32(e >> 32)), Hidden: e.hidden(), Group: 1 << (e >> groupAt & 7),
	}
	if e&toFNUZ != 0 {
		n.Out = reduce.Float8E4M3FNUZ
	} else if n.Scaling != reduce.NoScale {
		n.Out = reduce.Float8E4M3
	}
	return n
}

// unpackEpilogue takes an all-reduce's epilogue out of its root, and out of the count that RMSNorm keeps short.
func (s *Shape) unpackEpilogue() {
	if s.Collective != plan.AllReduce {
		return
	}
	if s.Epilogue, s.Root = Epilogue(uint32(s.Root)), 0; s.Epilogue.Normalises() {
		s.Epilogue, s.Count = s.Epilogue|Epilogue(s.Count)&^MaxNormalised, s.Count&MaxNormalised
	}
}

func (s *Shape) describeEpilogue() string {
	if !s.Epilogue.Normalises() {
		return "with a bias"
	}
	n, text := s.Norm(), "RMSNorm"
	if s.Epilogue.HasResidual() {
		text = "residual and RMSNorm"
	}
	if text += fmt.Sprintf(" on rows of %d with epsilon %v", n.Hidden, n.Epsilon); n.OffsetWeight {
		text += " and offset weights"
	}
	switch n.Scaling {
	case reduce.GivenScale:
		text += fmt.Sprintf(", to %v with a given scale", n.Out)
	case reduce.RowScale:
		text += fmt.Sprintf(", to %v with a scale for each row", n.Out)
	case reduce.GroupScale:
		text += fmt.Sprintf(", to %v with a scale for each %d", n.Out, n.Group)
	}
	return text
}

// Operands is the buffers of an epilogue. The all-reduce's own destination takes the sums.
type Operands struct {
	// Addend is the residual or the bias. Scales is read under GivenScale, and otherwise written.
	Addend, Weight, Out, Scales Region
}

// IsFloatSum reports whether the call has the arithmetic that GPUs have code of their own for.
func (s *Shape) IsFloatSum() bool {
	return s.Collective.Reduces() && (s.Op == reduce.Sum || s.Op == reduce.Avg) && s.Form&PreMultiplied == 0 &&
		(s.Type == reduce.Float32 || s.Type == reduce.Float16 || s.Type == reduce.BFloat16)
}

// IsDense reports whether the inline kernels send the call's data without flags, and so twice as much of it. Through
// host memory they keep the flags, since every warp's poll of the block's signature would cross PCIe too.
func (s *Shape) IsDense(throughHost bool) bool {
	return s.Collective == plan.AllReduce && s.IsFloatSum() && !throughHost
}

// biasRowBytes is the longest of the rows into which kernels cut a call that has a bias.
const biasRowBytes = 2 << 10

// Rows returns how many rows a call with an epilogue has, and how long they are. A bias's last one may be shorter.
func (s *Shape) Rows() (rows, bytes int) {
	if bytes = s.Epilogue.hidden() * s.Type.Size(); bytes == 0 {
		bytes = min(biasRowBytes, RoundUp(s.PartBytes()+1, ChunkAlignment))
	}
	return CeilDiv(s.PartBytes(), bytes), bytes
}

// A thread of each inline kernel holds so many packs of a row, which bounds the rows that a block can normalise.
const (
	OneShotRowPacks = 2
	TwoShotRowPacks = 4
)

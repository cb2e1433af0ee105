package shoal

import (
	"github.com/shoal/shoal/internal/comm"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// Type is the type of a buffer's elements.
type Type uint8

// The element types. The 8-bit floats are the OCP formats, apart from the FNUZ ones of AMD's MI300.
const (
	Int8       = Type(reduce.Int8)
	Uint8      = Type(reduce.Uint8)
	Int32      = Type(reduce.Int32)
	Uint32     = Type(reduce.Uint32)
	Int64      = Type(reduce.Int64)
	Uint64     = Type(reduce.Uint64)
	Float16    = Type(reduce.Float16)
	Float32    = Type(reduce.Float32)
	Float64    = Type(reduce.Float64)
	BFloat16   = Type(reduce.BFloat16)
	Float8E4M3 = Type(reduce.Float8E4M3)
	Float8E5M2 = Type(reduce.Float8E5M2)

	Float8E4M3FNUZ = Type(reduce.Float8E4M3FNUZ)
	Float8E5M2FNUZ = Type(reduce.Float8E5M2FNUZ)
)

// Size returns the bytes in one element, or 0 if t is not an element type.
func (t Type) Size() int { return comm.SizeOf(reduce.Type(t)) }

func (t Type) String() string { return reduce.Type(t).String() }

// Op is a reduction. All ranks get the same bits.
type Op uint8

// The reductions. Integers wrap. Max and Min ignore NaN. Avg divides the sum by the number of ranks,
// truncating integers. And, Or and Xor apply to integers only.
const (
	Sum  = Op(reduce.Sum)
	Prod = Op(reduce.Prod)
	Max  = Op(reduce.Max)
	Min  = Op(reduce.Min)
	Avg  = Op(reduce.Avg)
	And  = Op(reduce.And)
	Or   = Op(reduce.Or)
	Xor  = Op(reduce.Xor)
)

func (op Op) String() string { return reduce.Op(op).String() }

// Algorithm is a way to carry out a collective. The zero value leaves the choice to Shoal.
type Algorithm uint8

// The algorithms. DDAFlat is the one-shot algorithm and DDATree the two-shot one; both add in rank order and round once.
// MSCCL runs the first custom algorithm that fits the call, of the files that the settings name. PAT and Rail are for
// several hosts. docs/algorithms.md describes them.
const (
	DDAFlat = Algorithm(plan.DDAFlat)
	DDATree = Algorithm(plan.DDATree)
	Ring    = Algorithm(plan.Ring)
	Tree    = Algorithm(plan.Tree)
	MSCCL   = Algorithm(plan.MSCCL)
	PAT     = Algorithm(plan.PAT)
	Rail    = Algorithm(plan.Rail)
)

func (a Algorithm) String() string { return plan.Algorithm(a).String() }

// Protocol is the way that a rank learns of a message's arrival. The zero value leaves the choice to
// Shoal.
type Protocol uint8

// The protocols, from the lowest latency to the highest bandwidth.
const (
	LL     = Protocol(plan.LL)
	LL128  = Protocol(plan.LL128)
	Simple = Protocol(plan.Simple)
)

func (p Protocol) String() string { return plan.Protocol(p).String() }

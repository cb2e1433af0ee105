// Package reduce holds the element types and the arithmetic on them.
//
// Results are defined bit for bit, whichever instructions compute them: sources combine in the order
// given, 16- and 8-bit floats accumulate in float32 and round once, to nearest even, denormals and
// signed zeros are kept, and every NaN that arithmetic yields is the type's canonical one.
package reduce

import "fmt"

// Type is an element type. The numbers are NCCL's, which has none for the last two.
type Type uint8

// The element types.
const (
	Int8 Type = iota
	Uint8
	Int32
	Uint32
	Int64
	Uint64
	Float16
	Float32
	Float64
	BFloat16
	Float8E4M3
	Float8E5M2
	Float8E4M3FNUZ
	Float8E5M2FNUZ
	// NumTypes counts the types that every engine has.
	NumTypes
)

// The types that only the host has, for PyTorch's tensors.
const (
	Int16 = NumTypes + iota
	Uint16
	NumHostTypes
)

// Op is a reduction. The first five numbers are NCCL's.
type Op uint8

// The reductions. And, Or and Xor apply to integers only.
const (
	Sum Op = iota
	Prod
	Max
	Min
	Avg
	And
	Or
	Xor
	NumOps
)

var (
	typeSizes = [NumHostTypes]uint8{1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1, 1, 1, 2, 2}
	typeNames = [NumHostTypes]string{
		"int8", "uint8", "int32", "uint32", "int64", "uint64",
		"float16", "float32", "float64", "bfloat16", "f8e4m3", "f8e5m2", "f8e4m3fnuz", "f8e5m2fnuz",
		"int16", "uint16",
	}
	opNames = [NumOps]string{"sum", "prod", "max", "min", "avg", "and", "or", "xor"}
)

// Size returns the bytes in one element.
func (t Type) Size() int { return int(typeSizes[t]) }

// IsFloat reports whether t is a floating-point type.
func (t Type) IsFloat() bool { return t >= Float16 && t < NumTypes }

// IsFNUZ reports whether t has no infinity, and keeps its one NaN in the place of negative zero.
func (t Type) IsFNUZ() bool { return t == Float8E4M3FNUZ || t == Float8E5M2FNUZ }

func (t Type) String() string {
	if t < NumHostTypes {
		return typeNames[t]
	}
	return fmt.Sprintf("type(%d)", uint8(t))
}

// AppliesTo reports whether the reduction is defined on t.
func (op Op) AppliesTo(t Type) bool { return op <= Avg || (op < NumOps && !t.IsFloat()) }

func (op Op) String() string {
	if op < NumOps {
		return opNames[op]
	}
	return fmt.Sprintf("op(%d)", uint8(op))
}

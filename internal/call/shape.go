// Package call describes one checked call, as selection, the engines and diagnosis see it.
package call

import (
	"fmt"
	"math/bits"
	"strings"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// Form marks the variants of a collective.
type Form uint8

// The forms, as bits.
const (
	PerRankCounts Form = 1 << iota
	PreMultiplied
	// AsFP8, AsInt8 and asInt4 say that the messages are compressed. The first two together mean six bits.
	AsFP8
	AsInt8
	// Tagged marks a send or a receive on the host that is matched by its tag, and not by its order.
	Tagged
	asInt4
	// FusedWithNext marks a collective on a GPU that shares its launch with the next one of its group.
	FusedWithNext
)

// AnyRank is the peer of a tagged receive that takes any rank's message.
const AnyRank = -1

// Shape is everything about a call that the ranks must agree on.
type Shape struct {
	Collective plan.Collective
	Type       reduce.Type
	Op         reduce.Op
	Form       Form
	Algorithm  plan.Algorithm
	Protocol   plan.Protocol
	// Root is the peer of a send or a receive.
	Root int32
	// Count is the elements in one part. With PerRankCounts it is the longest part's, or zero for an
	// all-to-all, whose counts no rank knows in full.
	Count    int
	Epilogue Epilogue
}

// Packed is a Shape in two words, which is how kernels and journals hold it.
type Packed struct{ Kind, Count uint64 }

// Pack returns the shape as two words.
func (s *Shape) Pack() Packed {
	kind := uint64(s.Collective) | uint64(s.Type)<<5 | uint64(s.Op)<<10 | uint64(s.Form)<<15 |
		uint64(s.Algorithm)<<22 | uint64(s.Protocol)<<28
	return Packed{kind | (uint64(s.Root)|uint64(s.Epilogue))<<32, uint64(s.Count) | uint64(s.Epilogue)&^MaxNormalised}
}

// Unpack is the inverse of Pack.
func (p Packed) Unpack() Shape {
	s := Shape{
		Collective: plan.Collective(p.Kind & 31),
		Type:       reduce.Type(p.Kind >> 5 & 31),
		Op:         reduce.Op(p.Kind >> 10 & 31),
		Form:       Form(p.Kind >> 15 & 127),
		Algorithm:  plan.Algorithm(p.Kind >> 22 & 63),
		Protocol:   plan.Protocol(p.Kind >> 28 & 15),
		Root:       int32(p.Kind >> 32),
		Count:      int(p.Count),
	}
	s.unpackEpilogue()
	return s
}

// LeastRanksToMulticast is the smallest host on which the host engine writes data for several peers only once.
const LeastRanksToMulticast = 3

// NumberStride is what each call adds to a signature. Kernels use it too.
const NumberStride = 0x9e3779b97f4a7c15

// Hash is the signature of the shape as call number zero.
func (p Packed) Hash() uint64 {
	high, low := bits.Mul64(p.Kind^0xa0761d6478bd642f, p.Count^0xe7037ed1a0b428db)
	return high ^ low
}

// Signature identifies the shape as a communicator's number-th collective. Each message carries it,
// plus the length of the part that it comes from, and a receiver takes no message that differs.
func (p Packed) Signature(number uint64) uint64 { return p.Hash() + number*NumberStride }

// TransferSignature is what the messages of a send carry. The peer can read it back.
func TransferSignature(t reduce.Type, bytes int) uint64 { return uint64(t)<<56 | uint64(bytes) }

// TransferShape returns the type and count in a TransferSignature.
func TransferShape(signature uint64) Shape {
	t := reduce.Type(signature >> 56)
	if t >= reduce.NumHostTypes {
		return Shape{Type: t}
	}
	return Shape{Type: t, Count: int(signature<<8>>8) / t.Size()}
}

// IsTransfer reports whether the call is a send or a receive.
func (s *Shape) IsTransfer() bool { return s.Collective == plan.Send || s.Collective == plan.Recv }

func (s Shape) String() string {
	var details []string
	switch {
	case s.Collective == plan.Barrier:
		return "barrier"
	case s.IsForExperts():
		return fmt.Sprintf("%v(rows of %d x %v, for set %d of experts)", s.Collective, s.Count, s.Type, s.Root)
	case s.IsOneSided():
		return s.describeOneSided()
	case s.Form&PerRankCounts == 0:
		details = append(details, fmt.Sprintf("%d x %v", s.Count, s.Type))
	case s.Collective == plan.AllToAll:
		details = append(details, fmt.Sprintf("per-rank counts of %v", s.Type))
	default:
		details = append(details, fmt.Sprintf("per-rank counts up to %d x %v", s.Count, s.Type))
	}
	switch {
	case s.Form&PreMultiplied != 0:
		details = append(details, "pre-multiplied sum")
	case s.Collective.Reduces():
		details = append(details, s.Op.String())
	}
	switch {
	case s.Collective == plan.Send:
		details = append(details, fmt.Sprintf("to rank %d", s.Root))
	case s.Collective == plan.Recv && s.Root == AnyRank:
		details = append(details, "from any rank")
	case s.Collective == plan.Recv:
		details = append(details, fmt.Sprintf("from rank %d", s.Root))
	case s.Collective.Rooted():
		details = append(details, fmt.Sprintf("root %d", s.Root))
	case s.Epilogue != 0:
		details = append(details, s.describeEpilogue())
	}
	if s.Compressed() {
		details = append(details, "compressed as "+s.Format().String())
	} else if !s.IsTransfer() {
		details = append(details, fmt.Sprintf("%v/%v", s.Algorithm, s.Protocol))
	}
	if s.Form&FusedWithNext != 0 {
		details = append(details, "in a group with the next call")
	}
	return fmt.Sprintf("%v(%s)", s.Collective, strings.Join(details, ", "))
}

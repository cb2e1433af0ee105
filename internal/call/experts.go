package call

import (
	"fmt"
	"hash/crc32"

	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// An entry is one of a token's choices of expert, and has the index token*TopK + choice. A row is a token's copy for
// one entry. Every rank learns every rank's entries, so all of them can work out where each token and row belongs.

// Limits and formats that both engines share.
const (
	MaxExperts = 2048
	MaxTopK    = 32
	// ScaledLength is how many elements of a row of 8-bit floats share a scale.
	ScaledLength = 128

	// Entries travel as a header with the number of tokens, and then 16 bits each: the expert, or DroppedEntry.
	EntriesHeaderBytes = 16
	DroppedEntry       = 0x7fff
	// RepeatedRank is added if an earlier entry of the token has an expert on the same rank.
	RepeatedRank = 0x8000

	// Nowhere is the place of an entry that has none, and the expert of one that was dropped.
	Nowhere = ^uint32(0)
)

// The words that start a routing. Each rank's number of tokens follows them.
const (
	// RoutingSeal holds ExpertSet.Seal once a dispatch has written the routing.
	RoutingSeal = iota
	// RoutingCall holds the number of that dispatch, where one kernel ran it.
	RoutingCall
	// RoutingRows holds how many rows it gave this rank.
	RoutingRows
	RoutingTokens
)

// The orders in which a routing places entries. Only calls in steps have more than the first.
const (
	// ByExpert places all ranks' entries for this rank among its rows.
	ByExpert = iota
	// TokensIn places the same, but for those with RepeatedRank, among the tokens that arrive. RowsOut places all of
	// them among the rows that go back.
	TokensIn
	RowsOut
	// TokensOut and RowsIn are the other ends of those two, for this rank's own entries.
	TokensOut
	RowsIn
	NumOrders
)

// ExpertConfig is what the ranks state in advance about their dispatches.
type ExpertConfig struct {
	Experts, TopK, Hidden int
	Type                  reduce.Type
	MaxTokens, MaxRows    int
}

func (c ExpertConfig) String() string {
	return fmt.Sprintf("%d experts, top %d, tokens of %d x %v, at most %d tokens and %d rows",
		c.Experts, c.TopK, c.Hidden, c.Type, c.MaxTokens, c.MaxRows)
}

// ExpertSet is a rank's view of one checked ExpertConfig.
type ExpertSet struct {
	ExpertConfig
	Ranks, Rank int
	// Number counts the communicator's sets, from 1.
	Number int
	// Fused says that a call is one kernel. Otherwise it is steps with collectives between them.
	Fused bool
	Seal  uint32

	// These are offsets in a routing, in words. Own holds the expert of each of this rank's entries. An order has a
	// place for each entry, and Starts says where each rank's share of it begins, and where the last ends.
	Own            int
	Places, Starts [NumOrders]int
	RoutingLength  int

	// These are parts of the set's workspace, in bytes. The first four are empty if the set is Fused.
	Entries, Layouts, TokenSide, ExpertSide Part
	Weights, Dots, OwnDots                  Part
	WorkspaceBytes                          int
}

// Lay fills in the seal and the offsets.
func (s *ExpertSet) Lay() {
	s.Seal = crc32.ChecksumIEEE(fmt.Append(nil, s.ExpertConfig, s.Ranks, s.Rank, s.Number)) | 1
	s.Own = RoutingTokens + s.Ranks
	s.RoutingLength = s.Own + s.MaxEntries()
	for order := range NumOrders {
		if order != ByExpert && s.Fused {
			break
		}
		s.Starts[order] = s.RoutingLength
		s.Places[order] = s.Starts[order] + s.Ranks + 1
		if s.RoutingLength = s.Places[order] + s.MaxEntries(); order < TokensOut {
			s.RoutingLength += (s.Ranks - 1) * s.MaxEntries()
		}
	}
	take := func(bytes int) Part {
		part := Part{s.WorkspaceBytes, bytes}
		s.WorkspaceBytes += RoundUp(bytes, 256)
		return part
	}
	if !s.Fused {
		s.Entries, s.Layouts = take(s.Ranks*s.EntriesBytes()), take(4*8*s.Ranks)
		s.TokenSide, s.ExpertSide = take(s.MaxEntries()*s.RowBytes()), take(s.MaxRows*s.RowBytes())
	}
	s.Weights, s.Dots, s.OwnDots = take(4*s.Ranks*s.MaxEntries()), take(4*s.Ranks*s.MaxEntries()), take(4*s.MaxEntries())
}

// Local returns how many experts a rank has.
func (s *ExpertSet) Local() int { return s.Experts / s.Ranks }

// MaxEntries returns how many entries a rank may have.
func (c *ExpertConfig) MaxEntries() int { return c.MaxTokens * c.TopK }

// EntriesBytes returns the room for one rank's entries as they travel.
func (c *ExpertConfig) EntriesBytes() int {
	return EntriesHeaderBytes + RoundUp(2*c.MaxEntries(), ChunkAlignment)
}

// RowBytes returns the length of a token, or of a row of the same type.
func (c *ExpertConfig) RowBytes() int { return c.Hidden * c.Type.Size() }

// WireBytes returns the length of a token as it travels to become rows of a type. 8-bit floats precede their scales.
func (c *ExpertConfig) WireBytes(rows reduce.Type) int {
	if rows == c.Type {
		return c.RowBytes()
	}
	return c.Hidden + RoundUp(4*c.Hidden/ScaledLength, ChunkAlignment)
}

// ExpertStep is work that a rank does on its own, before or after a collective.
type ExpertStep uint8

// The steps, in the order in which a dispatch, a combine and a combine's gradient take theirs.
const (
	ListEntries ExpertStep = iota
	PackTokens
	UnpackTokens
	PackRows
	AddRows
	ListWeights
	WeighRows
	TakeDots
)

// ExpertCall is one rank's checked arguments.
type ExpertCall struct {
	// Collective is plan.Dispatch or plan.Combine, or else plan.CombineGradient, which dispatches along a routing that exists.
	Collective plan.Collective
	RowType    reduce.Type
	TokenCount int
	// RowLimit is how many rows the buffers have room for.
	RowLimit int
	// IndexBytes is the size of an expert's number in IDs.
	IndexBytes int
	// Weights is empty if all are one. Outputs and WeightGradients are for a gradient.
	Tokens, IDs, Weights, Rows, Scales, Counts, Routing, Outputs, WeightGradients Region
}

// Shape returns what the ranks must agree on.
func (c *ExpertCall) Shape(set *ExpertSet) Shape {
	return Shape{Collective: c.Collective, Type: c.RowType, Root: int32(set.Number), Count: set.Hidden}
}

// IsForExperts reports whether the call is a dispatch, a combine or a combine's gradient.
func (s *Shape) IsForExperts() bool {
	return s.Collective >= plan.Dispatch && s.Collective <= plan.CombineGradient
}

// What only an engine can find wrong with a call.
const (
	ExpertOutOfRange = iota
	TooManyRows
	NoRouting
	OtherTokenCount
)

// ExpertError explains one of those. Only the first has a token.
func ExpertError(problem int, token, got, limit int64) error {
	switch problem {
	case ExpertOutOfRange:
		return fault.Invalidf("token %d names expert %d; pass an expert from 0 to %d, or -1 for none", token, got, limit-1)
	case TooManyRows:
		return fault.Invalidf("its experts get %d rows, but there is room for %d; raise the stated capacity, and give the "+
			"buffers of rows that length", got, limit)
	case OtherTokenCount:
		return fault.Invalidf("the call has %d tokens, but the dispatch that wrote its routing had %d; pass the routing of these tokens", got, limit)
	}
	return fault.Invalidf("the routing is not one that a dispatch to these experts has written; pass that buffer unchanged")
}

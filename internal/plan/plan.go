// Package plan describes collective algorithms as data: who moves what, in which order.
//
// A buffer has one part, or one part per rank, and each part is cut into equal chunks. A plan moves
// and reduces chunks. An engine cuts every chunk into slices that fit a link's slot and runs the plan
// once per slice, so scratch is bounded at any size.
package plan

import "slices"

// Depth is the least number of messages that every link buffers.
const Depth = 4

// Place says where a Ref points.
type Place uint8

// The places that a move can read or write.
const (
	Input   Place = iota // the caller's source buffer
	Output               // the caller's destination buffer
	Scratch              // the engine's memory, private to a channel and to a slice
	Wire                 // the link to or from a peer
	// Residual is a third buffer of the caller's, cut as the Output is. Only AddResidual puts it in a program.
	Residual
)

// Ref names a chunk or a link.
type Ref struct {
	Place Place
	// Index numbers the chunks of Input and Output, part after part, or those of Scratch. For Wire it is a rank.
	Index int
}

// Move reduces its sources, in the order given and rounding once, and delivers the result to every
// target. With one source it is a copy. At most one target is not a Wire; it may be a source too.
type Move struct {
	From []Ref
	To   []Ref
	// Final marks the move that completes a reduction, which is where an average divides.
	Final bool
}

// Step waits for a message on every link that it reads and for room on every link that it writes,
// then makes its moves in any order. It sends at most one message on a link, and receives at most one.
type Step struct {
	Moves []Move
	// Lag pipelines a channel: on its i-th pass over the channel, an engine runs this step on slice i-Lag.
	// Channels that use Scratch have no lag.
	Lag int
}

// Channel is a sequence of steps. Channel k of one rank exchanges messages with channel k of the others, first
// in, first out. Channels share no data, so an engine may run them together or one after another.
type Channel []Step

// Program is one rank's share of a plan. It never writes Input, and is right whether or not the
// call is in place. Every rank has the same number of channels, though some may be empty.
type Program struct {
	ChunksPerPart int
	Scratch       int // chunks per channel; the same on every rank
	// Bundle, unless zero, is the most chunks that a step puts in one message. It is the same on every rank.
	Bundle   int
	Channels []Channel
	// Host lists the ranks of this one's host, in a plan whose other wires may be compressed.
	Host []int
}

// Plan is an algorithm for every rank of a communicator.
type Plan struct {
	Name       string
	Collective Collective
	Root       int
	Programs   []*Program // by rank
	// EqualChunks marks a plan that is right only when all chunks have the same length.
	EqualChunks bool
}

// Spec names a built-in plan.
type Spec struct {
	Collective Collective
	Algorithm  Algorithm
	Ranks      int
	Root       int
	// Channels is how many a ring has, and Rail where it has no bundles. PAT has as many at most. Other plans ignore it.
	Channels int
	// Hosts gives each rank's host, by any numbering; nil means one host. DDAFlat and DDATree
	// ignore it. The others run between hosts, with direct access inside each.
	Hosts []int
	// Placement is nil where all the ranks of a host are equally near each other.
	Placement *Placement
	// SingleTree gives all channels of a Tree plan the same tree, so that every element is added in the
	// same order. It needs a nil Placement.
	SingleTree bool
}

// Extent returns the chunk whose length is the length of the move. Moves that touch neither of the
// caller's buffers occur only in plans whose chunks are all equal.
func (m *Move) Extent() Ref {
	for _, refs := range [][]Ref{m.To, m.From} {
		for _, ref := range refs {
			if ref.Place == Input || ref.Place == Output {
				return ref
			}
		}
	}
	return Ref{Place: Input}
}

// AddResidual makes the residual the last term of every sum that the program completes.
func (p *Program) AddResidual() {
	for move := range p.Moves() {
		if move.Final {
			move.From = append(slices.Clip(move.From), Ref{Residual, move.Extent().Index})
		}
	}
}

// MaxLag returns how many passes the channel needs beyond one per slice.
func (l Channel) MaxLag() int {
	lag := 0
	for i := range l {
		lag = max(lag, l[i].Lag)
	}
	return lag
}

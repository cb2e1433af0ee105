package plan

// A step may use a link several times in one direction, if its program has a Bundle. Those chunks then make one
// message, in the order of the moves. Each but the last is padded to BundleAlignment, and all have the same length.

// BundleAlignment lets every chunk of a bundle use the widest accesses.
const BundleAlignment = 16

// Seat is a chunk's place in its message.
type Seat struct{ Index, Count int }

// Offset returns where the chunk's slice starts in the message, if slices have that length.
func (s Seat) Offset(bytes int) int {
	return s.Index * ((bytes + BundleAlignment - 1) &^ (BundleAlignment - 1))
}

// MessageBytes returns the length of the whole message.
func (s Seat) MessageBytes(bytes int) int { return Seat{Index: s.Count - 1}.Offset(bytes) + bytes }

// Last reports whether the chunk completes its message.
func (s Seat) Last() bool { return s.Index == s.Count-1 }

// Seats returns, for each move, the seats of its sources and then of its targets. Those of memory are zero.
func (s *Step) Seats() [][]Seat {
	counts := [2]map[int]int{{}, {}}
	seats := make([][]Seat, len(s.Moves))
	eachWire := func(visit func(seat *Seat, counts map[int]int, peer int)) {
		for i, move := range s.Moves {
			for side, refs := range [][]Ref{move.From, move.To} {
				for j, ref := range refs {
					if ref.Place == Wire {
						visit(&seats[i][side*len(move.From)+j], counts[side], ref.Index)
					}
				}
			}
		}
	}
	for i, move := range s.Moves {
		seats[i] = make([]Seat, len(move.From)+len(move.To))
	}
	eachWire(func(seat *Seat, counts map[int]int, peer int) {
		seat.Index, counts[peer] = counts[peer], counts[peer]+1
	})
	eachWire(func(seat *Seat, counts map[int]int, peer int) { seat.Count = counts[peer] })
	return seats
}

// SliceBytes returns the longest slice with which the program's messages fit a slot.
func (p *Program) SliceBytes(slotBytes int) int {
	if p.Bundle <= 1 {
		return slotBytes
	}
	return slotBytes / p.Bundle / BundleAlignment * BundleAlignment
}

// Bundles reports whether the algorithm's plans for the collective have a Bundle. They then need equal counts and the
// simple protocol.
func Bundles(c Collective, a Algorithm) bool {
	return a == PAT || a == Rail && (c == AllToAll || c == Gather || c == Scatter)
}

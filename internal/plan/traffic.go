package plan

import "iter"

// Moves yields every move of the program.
func (p *Program) Moves() iter.Seq[*Move] {
	return func(yield func(*Move) bool) {
		for _, channel := range p.Channels {
			for _, step := range channel {
				for i := range step.Moves {
					if !yield(&step.Moves[i]) {
						return
					}
				}
			}
		}
	}
}

// Traffic returns how much the program sends to and receives from each rank. A message weighs
// length(its move's Extent); with a nil length, Traffic counts chunks.
func (p *Program) Traffic(ranks int, length func(chunk Ref) int) (sent, received []int) {
	sent, received = make([]int, ranks), make([]int, ranks)
	for move := range p.Moves() {
		weight := 1
		if length != nil {
			weight = length(move.Extent())
		}
		addPerPeer(sent, move.To, weight)
		addPerPeer(received, move.From, weight)
	}
	return sent, received
}

func addPerPeer(totals []int, refs []Ref, weight int) {
	for _, ref := range refs {
		if ref.Place == Wire {
			totals[ref.Index] += weight
		}
	}
}

// BusFactor converts a call's size over its time into what each link must carry, as nccl-tests does.
func (c Collective) BusFactor(ranks int) float64 {
	others := float64(ranks-1) / float64(ranks)
	switch c {
	case AllReduce:
		return 2 * others
	case Broadcast, Reduce, Send:
		return 1
	case Barrier:
		return 0
	default:
		return others
	}
}

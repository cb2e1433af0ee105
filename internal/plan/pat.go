package plan

import "slices"

// PAT gathers or adds up every host's parts along a binomial tree of its own. The trees take the same ceil(log2 H)
// links of a rail in the same rounds, as in Bruck's algorithm, so each round's parts travel in bundles.
type pat struct {
	layout
	steps Channel
}

// patBundle keeps a step that adds a bundle to partial sums, at three operands a chunk, within MaxOperands.
const patBundle = 64

// PATSizes says how PAT batches its chunks. It is the same on every rank.
type PATSizes struct {
	// Inside and Between are the most chunks in a message inside a host, and in one between hosts.
	Inside, Between int
	// Share is the most parts that a host has on one rail.
	Share int
}

// SizePAT takes the number of hosts, and the ranks of the smallest and the largest.
func SizePAT(hosts, fewest, most int) PATSizes {
	s := PATSizes{Inside: 1, Share: ceilDiv(most, fewest)}
	if s.Between = min(patBundle, hosts/2*s.Share); most > 1 {
		s.Inside = min(patBundle, max(1, MaxOperands/(2*most)), hosts*s.Share)
	}
	return s
}

// Bundle returns the most chunks in any message.
func (s PATSizes) Bundle() int { return max(s.Inside, s.Between) }

func newPAT(spec Spec, rank int) (*pat, PATSizes) {
	p := &pat{layout: spec.hostLayout(rank, 0)}
	return p, SizePAT(len(p.hosts), p.rails, p.largest())
}

func (p *pat) program(sizes PATSizes, scratch int) *Program {
	return &Program{ChunksPerPart: 1, Scratch: scratch, Bundle: sizes.Bundle(), Channels: []Channel{p.steps}}
}

func (p *pat) step(moves []Move) {
	if len(moves) > 0 {
		p.steps = append(p.steps, step(0, moves...))
	}
}

// parts lists a rail's parts on count hosts, from the first onwards in the given direction.
func (p *pat) parts(rail, first, count, direction int) (parts []int) {
	for i := range count {
		members := p.hosts[p.around(first+direction*i)]
		for j := rail; j < len(members); j += p.rails {
			parts = append(parts, members[j])
		}
	}
	return parts
}

// exchange makes the moves in bundles. As many leave as a link buffers, before any is waited for.
func (p *pat) exchange(sends, receives []Move, bundle int) {
	for first := 0; first < max(len(sends), len(receives)); first += Depth * bundle {
		for _, moves := range [][]Move{sends, receives} {
			for i := range Depth {
				p.step(batch(moves, first+i*bundle, bundle))
			}
		}
	}
}

// insideHost visits every rail's parts in batches, first for the step that sends and then for the one that receives.
func (p *pat) insideHost(bundle int, send, receive func(moves []Move, rail, part int) []Move) {
	byRail := make([][]int, p.rails)
	for rail := range byRail {
		byRail[rail] = p.parts(rail, p.home, len(p.hosts), 1)
	}
	for first := 0; first < len(byRail[0]); first += bundle { // no rail has more parts than the first
		for _, visit := range []func([]Move, int, int) []Move{send, receive} {
			var moves []Move
			for rail, parts := range byRail {
				for _, part := range batch(parts, first, bundle) {
					moves = visit(moves, rail, part)
				}
			}
			p.step(moves)
		}
	}
}

func patAllGather(spec Spec, rank int) *Program {
	p, sizes := newPAT(spec, rank)
	hosts, seat := len(p.hosts), p.seat()
	if seat >= p.rails {
		p.step([]Move{copyTo(in(0), wire(p.owner(p.home, seat%p.rails)), out(rank))})
	} else {
		p.step(append(receiveEach(p.parts(seat, p.home, 1, 1)[1:]), copyTo(in(0), out(rank))))
	}
	// Before a round, an owner holds the parts of as many hosts behind it as the round reaches.
	for reach := 1; reach < hosts && seat < p.rails; reach *= 2 {
		count := min(reach, hosts-reach)
		ahead, behind := wire(p.owner(p.around(p.home+reach), seat)), wire(p.owner(p.around(p.home-reach), seat))
		var sends, receives []Move
		for _, part := range p.parts(seat, p.home, count, -1) {
			sends = append(sends, copyTo(out(part), ahead))
		}
		for _, part := range p.parts(seat, p.home-reach, count, -1) {
			receives = append(receives, copyTo(behind, out(part)))
		}
		p.exchange(sends, receives, sizes.Between)
	}
	p.insideHost(sizes.Inside, func(moves []Move, rail, part int) []Move {
		if rail != seat {
			return moves
		}
		if lacking := slices.DeleteFunc(p.neighbours(), func(peer int) bool { return peer == part }); len(lacking) > 0 {
			moves = append(moves, copyTo(out(part), wires(lacking)...))
		}
		return moves
	}, func(moves []Move, rail, part int) []Move {
		if rail == seat || part == rank {
			return moves
		}
		return append(moves, copyTo(wire(p.owner(p.home, rail)), out(part)))
	})
	return p.program(sizes, 0)
}

// patReduceScatter runs the all-gather backwards, with the partial sums in scratch.
func patReduceScatter(spec Spec, rank int) *Program {
	p, sizes := newPAT(spec, rank)
	hosts, seat := len(p.hosts), p.seat()
	sums := map[int]Ref{}
	held := func(part int) Ref {
		if sum, started := sums[part]; started {
			return sum
		}
		return in(part)
	}
	keep := func(part int) []Ref {
		if _, started := sums[part]; !started {
			sums[part] = Ref{Scratch, len(sums)}
		}
		return refs(sums[part])
	}
	p.insideHost(sizes.Inside, func(moves []Move, rail, part int) []Move {
		if rail == seat {
			return moves
		}
		return append(moves, copyTo(in(part), wire(p.owner(p.home, rail))))
	}, func(moves []Move, rail, part int) []Move {
		if rail != seat || len(p.hosts[p.home]) == 1 {
			return moves
		}
		return append(moves, Move{From: p.hostSources(part), To: keep(part)})
	})
	if seat >= p.rails {
		p.step([]Move{copyTo(wire(p.owner(p.home, seat%p.rails)), out(0))})
	}
	for reach := highestBit(hosts - 1); reach > 0 && seat < p.rails; reach /= 2 {
		count := min(reach, hosts-reach)
		ahead, behind := wire(p.owner(p.around(p.home+reach), seat)), wire(p.owner(p.around(p.home-reach), seat))
		var sends, receives []Move
		for _, part := range p.parts(seat, p.home+reach, count, 1) {
			sends = append(sends, copyTo(held(part), ahead))
		}
		for _, part := range p.parts(seat, p.home, count, 1) {
			sum := Move{From: refs(behind, held(part)), To: refs(p.deliver(part, 0)), Final: reach == 1}
			if !sum.Final {
				sum.To = keep(part)
			}
			receives = append(receives, sum)
		}
		p.exchange(sends, receives, sizes.Between)
	}
	return p.program(sizes, hosts*sizes.Share)
}

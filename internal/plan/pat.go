package plan

import "slices"

// PAT gathers or adds up every host's parts along a binomial tree of its own. The trees take the same ceil(log2 H)
// links of a rail in the same rounds, as in Bruck's algorithm, so each round's parts travel in bundles.
//
// A channel has the trees of some consecutive hosts. So its steps stay few however many hosts there are, and since
// neighbouring trees reach a rank in the same rounds, more channels add few messages.
type pat struct {
	layout
	PATSizes
	// The channel has the trees of the hosts from first up to end.
	first, end int
	steps      Channel
}

// patBundle keeps a step that adds a bundle to partial sums, at three operands a chunk, within MaxOperands.
const patBundle = 64

// PATSizes says how PAT batches its chunks. It is the same on every rank.
type PATSizes struct {
	// Each of the Channels has the trees of so many Hosts, or fewer if it is the last.
	Channels, Hosts int
	// Share is the most parts that a host has on one rail.
	Share int
	// Inside and Between are the most chunks in a message inside a host, and in one between hosts.
	Inside, Between int
}

// SizePAT takes the number of hosts, the ranks of the smallest and the largest, and the most channels. It uses no more
// channels than give each a single bundle.
func SizePAT(hosts, fewest, most, channels int) PATSizes {
	s, widest := PATSizes{Inside: 1, Share: ceilDiv(most, fewest)}, min(patBundle, max(1, MaxOperands/(2*most)))
	s.Hosts = ceilDiv(hosts, min(channels, ceilDiv(hosts*s.Share, widest)))
	s.Channels = ceilDiv(hosts, s.Hosts)
	if s.Between = min(patBundle, min(s.Hosts, hosts/2)*s.Share); most > 1 {
		s.Inside = min(widest, s.Parts())
	}
	return s
}

// Parts returns the most parts that a channel has on one rail.
func (s PATSizes) Parts() int { return s.Hosts * s.Share }

// Bundle returns the most chunks in any message.
func (s PATSizes) Bundle() int { return max(s.Inside, s.Between) }

func perPATChannel(spec Spec, rank int, build func(p *pat)) *Program {
	l := spec.hostLayout(rank, 0)
	sizes := SizePAT(len(l.hosts), l.rails, l.largest(), spec.Channels)
	program := &Program{ChunksPerPart: 1, Bundle: sizes.Bundle(), Channels: make([]Channel, sizes.Channels)}
	if spec.Collective.Reduces() {
		program.Scratch = sizes.Parts()
	}
	for channel := range program.Channels {
		p := pat{layout: l, PATSizes: sizes, first: channel * sizes.Hosts, end: (channel + 1) * sizes.Hosts}
		build(&p)
		program.Channels[channel] = p.steps
	}
	return program
}

func (p *pat) has(host int) bool { return p.first <= host && host < p.end }

func (p *pat) step(moves []Move) {
	if len(moves) > 0 {
		p.steps = append(p.steps, step(0, moves...))
	}
}

// parts lists the channel's parts of a rail on count hosts, from the first onwards in the given direction.
func (p *pat) parts(rail, first, count, direction int) (parts []int) {
	for i := range count {
		host := p.around(first + direction*i)
		for j := rail; p.has(host) && j < len(p.hosts[host]); j += p.rails {
			parts = append(parts, p.hosts[host][j])
		}
	}
	return parts
}

// exchange makes the moves in bundles. As many leave as a link buffers, before any is waited for.
func (p *pat) exchange(sends, receives []Move) {
	for first := 0; first < max(len(sends), len(receives)); first += Depth * p.Between {
		for _, moves := range [][]Move{sends, receives} {
			for i := range Depth {
				p.step(batch(moves, first+i*p.Between, p.Between))
			}
		}
	}
}

// insideHost is exchange with all the ranks of the host. It visits every rail's parts for the moves that send, and
// then for those that receive.
func (p *pat) insideHost(send, receive func(moves []Move, rail, part int) []Move) {
	byRail := make([][]int, p.rails)
	for rail := range byRail {
		byRail[rail] = p.parts(rail, p.first, p.Hosts, 1)
	}
	for first := 0; first < len(byRail[0]); first += Depth * p.Inside { // no rail has more parts than the first
		for _, visit := range []func([]Move, int, int) []Move{send, receive} {
			for i := range Depth {
				var moves []Move
				for rail, parts := range byRail {
					for _, part := range batch(parts, first+i*p.Inside, p.Inside) {
						moves = visit(moves, rail, part)
					}
				}
				p.step(moves)
			}
		}
	}
}

func patAllGather(spec Spec, rank int) *Program { return perPATChannel(spec, rank, (*pat).allGather) }

func patReduceScatter(spec Spec, rank int) *Program {
	return perPATChannel(spec, rank, (*pat).reduceScatter)
}

func (p *pat) allGather() {
	hosts, rank, seat := len(p.hosts), p.rank, p.seat()
	switch {
	case !p.has(p.home):
	case seat >= p.rails:
		p.step([]Move{copyTo(in(0), wire(p.owner(p.home, seat%p.rails)), out(rank))})
	default:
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
		p.exchange(sends, receives)
	}
	p.insideHost(func(moves []Move, rail, part int) []Move {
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
}

// reduceScatter runs the all-gather backwards, with the partial sums in scratch.
func (p *pat) reduceScatter() {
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
	p.insideHost(func(moves []Move, rail, part int) []Move {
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
	if seat >= p.rails && p.has(p.home) {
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
		p.exchange(sends, receives)
	}
}

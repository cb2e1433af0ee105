package plan

// In the rail algorithm's all-to-all, gather and scatter, a part changes rails inside a host. The rank that it passes
// through only forwards it, from one link to another, so all parts must have the same length.

// RelayedHosts is how many hosts one channel of these plans serves. More would cut slices shorter, and fewer would
// need more channels.
const RelayedHosts = 4

// RelayBundle returns the most chunks in a message of these plans. It takes the number of hosts, and the ranks of the
// smallest and the largest.
func RelayBundle(c Collective, hosts, fewest, most int) int {
	inside := min(hosts, RelayedHosts) * ceilDiv(most, fewest)
	if c == AllToAll {
		return max(inside, most)
	}
	return inside
}

// relayOn returns the rank of a host that is on the rail of another host's rank in that seat.
func (l layout) relayOn(host, seat int) int { return l.hosts[host][seat%len(l.hosts[host])] }

// perHosts gives each channel a few turns, of which there is one for each host. A stage's number is its lag.
func perHosts(spec Spec, rank int, take func(l layout, s *stages, turn int)) *Program {
	l := spec.hostLayout(rank, 0)
	p := &Program{ChunksPerPart: 1, Bundle: RelayBundle(spec.Collective, len(l.hosts), l.rails, l.largest())}
	for first := 0; first < len(l.hosts); first += RelayedHosts {
		var s stages
		for turn := first; turn < min(first+RelayedHosts, len(l.hosts)); turn++ {
			take(l, &s, turn)
		}
		p.Channels = append(p.Channels, s.steps())
	}
	return p
}

// source returns where a part of the input comes from, if that rank has it.
func (l layout) source(rank, part int) Ref {
	if rank == l.rank {
		return in(part)
	}
	return wire(rank)
}

// railAllToAll pairs the hosts anew in each turn. So the channel that writes a part of the output has read the same
// part of the input, as a call in place needs.
func railAllToAll(spec Spec, rank int) *Program {
	return perHosts(spec, rank, func(l layout, s *stages, turn int) {
		host := l.around(turn - l.home)
		if host == l.home {
			for _, peer := range l.neighbours() {
				s.add(0, 0, copyTo(in(peer), wire(peer)))
				s.add(1, 1, copyTo(wire(peer), out(peer)))
			}
			s.add(0, 0, copyTo(in(rank), out(rank)))
			return
		}
		from := wire(l.relayOn(host, l.seat()))
		for seat, peer := range l.hosts[host] {
			if relay := l.relayOn(l.home, seat); relay != rank {
				s.add(0, 0, copyTo(in(peer), wire(relay)))
			} else {
				for _, sender := range l.hosts[l.home] {
					s.add(1, 1, copyTo(l.source(sender, peer), wire(peer)))
				}
			}
			s.add(2, 2, copyTo(from, out(peer)))
		}
	})
}

// eachWay visits, for each rank of a host, the ranks on its way to the root: itself, its relay and the root, less any
// that repeat. The relays are on the root's host, so that all of its adapters work.
func eachWay(spec Spec, rank int, visit func(s *stages, part int, way []int)) *Program {
	top := -1
	return perHosts(spec, rank, func(l layout, s *stages, host int) {
		if top < 0 {
			top = l.hostOf(spec.Root)
		}
		for seat, part := range l.hosts[host] {
			way := []int{part}
			for _, next := range [...]int{l.relayOn(top, seat), spec.Root} {
				if next != way[len(way)-1] {
					way = append(way, next)
				}
			}
			visit(s, part, way)
		}
	})
}

func railGather(spec Spec, rank int) *Program {
	return eachWay(spec, rank, func(s *stages, part int, way []int) { passAlong(s, rank, way, in(0), out(part)) })
}

func railScatter(spec Spec, rank int) *Program {
	return eachWay(spec, rank, func(s *stages, part int, way []int) {
		way[0], way[len(way)-1] = way[len(way)-1], way[0]
		passAlong(s, rank, way, in(part), out(0))
	})
}

// passAlong adds the rank's move, if it is on the way from the first rank's chunk to the last one's.
func passAlong(s *stages, rank int, way []int, from, to Ref) {
	for i, at := range way {
		if at != rank {
			continue
		}
		if i > 0 {
			from = wire(way[i-1])
		}
		if i < len(way)-1 {
			to = wire(way[i+1])
		}
		s.add(0, 0, copyTo(from, to))
	}
}

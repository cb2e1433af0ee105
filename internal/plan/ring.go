package plan

// A ring passes each chunk from host to host. The traffic inside a host, for the hop before and the hop
// after, overlaps with the hop itself.
type ring struct {
	layout
	stages
	// apart gives that traffic steps of its own. A step's messages leave together, once it has all that it
	// waits for, so in one step the network and the host's links would take turns.
	apart bool
}

// across adds a move to the step that makes a hop.
func (r *ring) across(hop int, move Move) { r.add(2*hop, 0, move) }

// inside adds a move that only sends inside the host, while that hop is under way.
func (r *ring) inside(hop int, move Move) {
	if r.apart {
		r.add(2*hop+1, 0, move)
	} else {
		r.across(hop, move)
	}
}

// keep returns the targets that get a chunk to all ranks of the host at a hop, or to the step that follows it.
func (r *ring) keep(hop, chunk int) []Ref {
	if neighbours := r.neighbours(); !r.apart || len(neighbours) == 0 {
		return keepAndSend(out(chunk), neighbours)
	}
	r.inside(hop, copyTo(out(chunk), wires(r.neighbours())...))
	return refs(out(chunk))
}

func perChannel(spec Spec, rank int, build func(r *ring) (chunksPerPart int)) *Program {
	p := &Program{Channels: make([]Channel, spec.Channels)}
	for channel := range p.Channels {
		r := ring{layout: spec.layout(rank, channel, channel), apart: spec.spansHosts()}
		p.ChunksPerPart = spec.Channels * build(&r)
		p.Channels[channel] = r.steps()
	}
	return p
}

// hopsFrom returns how many hops lead from a host to the rank's own.
func (r *ring) hopsFrom(host int) int { return r.around(r.home - host) }

func (r *ring) prev(rail int) Ref { return wire(r.owner(r.around(r.home-1), rail)) }
func (r *ring) next(rail int) Ref { return wire(r.owner(r.around(r.home+1), rail)) }

// sumAround adds up a chunk along a rail, from stage start on. The rail's owner on the last host
// completes the sum at stage start+hosts, and delivers it to targets().
func (r *ring) sumAround(start, chunk, rail, last int, targets func() []Ref) {
	hop := r.hopsFrom(last + 1)
	if owner := r.owner(r.home, rail); owner != r.rank {
		r.inside(start+hop, copyTo(in(chunk), wire(owner)))
		return
	}
	sum := Move{From: r.hostSources(chunk), To: refs(r.next(rail))}
	if hop > 0 {
		sum.From = append(refs(r.prev(rail)), sum.From...)
	}
	if r.home == last {
		sum.To, sum.Final = targets(), true
	}
	r.across(start+hop+1, sum)
}

// passAround spreads a chunk that the rail's owner on the first host sends out at stage start.
func (r *ring) passAround(start, chunk, rail, first int) {
	hop := r.hopsFrom(first)
	if owner := r.owner(r.home, rail); owner != r.rank {
		r.across(start+hop+1, copyTo(wire(owner), out(chunk)))
	} else if hop > 0 {
		to := r.keep(start+hop, chunk)
		if hop < len(r.hosts)-1 {
			to = append(to, r.next(rail))
		}
		r.across(start+hop, copyTo(r.prev(rail), to...))
	}
}

func ringAllReduce(spec Spec, rank int) *Program {
	return perChannel(spec, rank, func(r *ring) int {
		hosts := len(r.hosts)
		for host := range hosts {
			for rail := range r.rails {
				chunk := (r.channel*hosts+host)*r.rails + rail
				r.sumAround(0, chunk, rail, host, func() []Ref {
					return append(r.keep(hosts, chunk), r.next(rail))
				})
				r.passAround(hosts, chunk, rail, host)
			}
		}
		return hosts * r.rails
	})
}

func ringAllGather(spec Spec, rank int) *Program {
	return perChannel(spec, rank, func(r *ring) int {
		r.eachPart(len(r.hosts)+1, func(start, part, rail, host int) {
			chunk := part*spec.Channels + r.channel
			if host != r.home {
				r.passAround(start+1, chunk, rail, host)
				return
			}
			stage, move := start+1, copyTo(wire(part), out(chunk))
			if part == rank {
				stage, move = start, copyTo(in(r.channel), keepAndSend(out(chunk), r.neighbours())...)
			}
			if r.owner(host, rail) == rank {
				move.To = append(move.To, r.next(rail))
			}
			r.across(stage, move)
		})
		return 1
	})
}

func ringReduceScatter(spec Spec, rank int) *Program {
	return perChannel(spec, rank, func(r *ring) int {
		r.eachPart(len(r.hosts)+1, func(start, part, rail, host int) {
			r.sumAround(start, part*spec.Channels+r.channel, rail, host, func() []Ref {
				return refs(r.deliver(part, r.channel))
			})
			if owner := r.owner(host, rail); part == rank && owner != rank {
				r.across(start+len(r.hosts)+1, copyTo(wire(owner), out(r.channel)))
			}
		})
		return 1
	})
}

func ringBroadcast(spec Spec, rank int) *Program {
	return perTree(spec, rank, spec.Channels, chain, (*tree).broadcast)
}

func ringReduce(spec Spec, rank int) *Program {
	return perTree(spec, rank, spec.Channels, chain, (*tree).reduce)
}

// chain cuts the channel's ring before the root's host, which leaves a tree with one child per host.
func chain(spec Spec, rank, channel int) tree {
	l := spec.layout(rank, channel, channel)
	hosts, top := len(l.hosts), l.hostOf(spec.Root)
	node := treeNode{parent: noParent}
	if l.home != top {
		node.parent = (l.home + hosts - 1) % hosts
	}
	if next := (l.home + 1) % hosts; next != top {
		node.children = []int{next}
	}
	return tree{layout: l, node: node}
}

package plan

// The rail algorithm is direct in two tiers: inside each host, and between the ranks of a rail. This file has the
// collectives that add up or gather, in which data crosses the network once in each direction. So they are the plans
// whose wires between hosts can be compressed, at one rounding for each crossing.
type rail struct {
	layout
	stages
}

func perRailChannel(spec Spec, rank int, build func(r *rail) (chunksPerPart int)) *Program {
	p := &Program{Channels: make([]Channel, spec.Channels)}
	for channel := range p.Channels {
		r := rail{layout: spec.hostLayout(rank, channel)}
		p.ChunksPerPart = spec.Channels * build(&r)
		p.Channels[channel], p.Host = r.steps(), r.hosts[r.home]
	}
	return p
}

// remoteOwners lists the links to a rail's owners on all other hosts.
func (r *rail) remoteOwners(rail int) (links []Ref) {
	for _, host := range others(len(r.hosts), r.home) {
		links = append(links, wire(r.owner(host, rail)))
	}
	return links
}

// sumAt adds up a chunk in each host, and then at the rail's owner on one. That delivers it to targets(), at stage
// start+hosts.
func (r *rail) sumAt(start, chunk, rail, host int, targets func() []Ref) {
	turn := r.around(host - r.home - 1) // the rank's own host comes last, which gives the others' sums time to arrive
	switch owner := r.owner(r.home, rail); {
	case owner != r.rank:
		r.add(start+turn, 0, copyTo(in(chunk), wire(owner)))
	case host != r.home:
		r.add(start+turn+1, 0, Move{From: r.hostSources(chunk), To: refs(wire(r.owner(host, rail)))})
	default:
		sum := Move{To: targets(), Final: true}
		for other := range r.hosts {
			if other == r.home {
				sum.From = append(sum.From, r.hostSources(chunk)...)
			} else {
				sum.From = append(sum.From, wire(r.owner(other, rail)))
			}
		}
		r.add(start+turn+1, 0, sum)
	}
}

// spreadFrom hands out a chunk that the rail's owner on one host has stored, and sent to the others, at stage start.
// It takes 2*hosts more stages.
func (r *rail) spreadFrom(start, chunk, rail, host int) {
	stage := start + 2*r.around(r.home-host)
	if owner := r.owner(r.home, rail); owner != r.rank {
		r.add(stage+2, 0, copyTo(wire(owner), out(chunk)))
		return
	}
	if host != r.home {
		r.add(stage, 0, copyTo(wire(r.owner(host, rail)), out(chunk)))
	}
	if neighbours := r.neighbours(); len(neighbours) > 0 {
		r.add(stage+1, 0, copyTo(out(chunk), wires(neighbours)...))
	}
}

func railAllReduce(spec Spec, rank int) *Program {
	return perRailChannel(spec, rank, func(r *rail) int {
		hosts := len(r.hosts)
		for host := range hosts {
			for rail := range r.rails {
				chunk := (r.channel*hosts+host)*r.rails + rail
				r.sumAt(0, chunk, rail, host, func() []Ref { return append(r.remoteOwners(rail), out(chunk)) })
				r.spreadFrom(hosts, chunk, rail, host)
			}
		}
		return hosts * r.rails
	})
}

func railAllGather(spec Spec, rank int) *Program {
	return perRailChannel(spec, rank, func(r *rail) int {
		r.eachPart(2*len(r.hosts)+2, func(start, part, rail, host int) {
			chunk, owner := part*spec.Channels+r.channel, r.owner(host, rail)
			switch {
			case owner == rank && part == rank:
				r.add(start+1, 0, copyTo(in(r.channel), append(r.remoteOwners(rail), out(chunk))...))
			case owner == rank:
				r.add(start+1, 0, copyTo(wire(part), append(r.remoteOwners(rail), out(chunk))...))
			case part == rank:
				r.add(start, 0, copyTo(in(r.channel), wire(owner)))
			}
			r.spreadFrom(start+1, chunk, rail, host)
		})
		return 1
	})
}

func railReduceScatter(spec Spec, rank int) *Program {
	return perRailChannel(spec, rank, func(r *rail) int {
		r.eachPart(len(r.hosts)+1, func(start, part, rail, host int) {
			r.sumAt(start, part*spec.Channels+r.channel, rail, host, func() []Ref { return refs(r.deliver(part, r.channel)) })
			if owner := r.owner(host, rail); part == rank && owner != rank {
				r.add(start+len(r.hosts)+1, 0, copyTo(wire(owner), out(r.channel)))
			}
		})
		return 1
	})
}

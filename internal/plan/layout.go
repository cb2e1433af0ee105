package plan

import "slices"

// A layout is one rank's view of the hosts that a ring or a tree joins, on one channel.
//
// The channel's data is split among rails. Each rail has one owner on every host, and only owners talk
// between hosts; the other ranks of a host reach a rail through its owner, by direct access. On a
// single host every rank counts as a host of its own, which gives the plain ring and tree. Where a
// Placement has groups, each of those counts as a host.
type layout struct {
	hosts   [][]int // the ranks of each host
	rank    int
	home    int // the rank's host
	rails   int // the size of the smallest host, so that no rank owns two rails
	channel int
}

// spansHosts reports whether the ranks are on more than one host.
func (s Spec) spansHosts() bool {
	return slices.ContainsFunc(s.Hosts, func(host int) bool { return host != s.Hosts[0] })
}

// layout takes the groups or else the hosts. On a single host it takes the ranks singly, in the given ring's order.
func (s Spec) layout(rank, channel, ring int) layout {
	switch groups := s.groups(); {
	case groups != nil:
		return newLayout(groupOrder(groups, ring), rank, channel)
	case s.spansHosts():
		return newLayout(groupBy(inOrder(s.Ranks), s.Hosts), rank, channel)
	default:
		return newLayout(slices.Collect(slices.Chunk(s.singleOrder(ring), 1)), rank, channel)
	}
}

// hostLayout takes the hosts whatever the placement, or else the ranks singly.
func (s Spec) hostLayout(rank, channel int) layout {
	s.Placement = nil
	return s.layout(rank, channel, 0)
}

func newLayout(hosts [][]int, rank, channel int) layout {
	l := layout{hosts: hosts, rank: rank, channel: channel, rails: len(hosts[0])}
	for _, members := range hosts {
		l.rails = min(l.rails, len(members))
	}
	l.home = l.hostOf(rank)
	return l
}

func (l layout) hostOf(rank int) int {
	return slices.IndexFunc(l.hosts, func(members []int) bool { return slices.Contains(members, rank) })
}

// around returns the host with that number, counting round in a circle.
func (l layout) around(host int) int { return (host%len(l.hosts) + len(l.hosts)) % len(l.hosts) }

// seat returns the rank's place among those of its host.
func (l layout) seat() int { return slices.Index(l.hosts[l.home], l.rank) }

func (l layout) largest() int {
	return len(slices.MaxFunc(l.hosts, func(a, b []int) int { return len(a) - len(b) }))
}

// eachPart calls visit for each rank's part. A host's parts take one rail each; where they
// outnumber the rails, the rest go in later rounds of so many stages.
func (l layout) eachPart(round int, visit func(start, part, rail, host int)) {
	for host, members := range l.hosts {
		for i, part := range members {
			visit(i/l.rails*round, part, i%l.rails, host)
		}
	}
}

// owner returns the rank that serves a rail on a host. On a host with more ranks than there are
// rails, successive channels give the work to different ranks.
func (l layout) owner(host, rail int) int {
	members := l.hosts[host]
	return members[(l.channel*l.rails+rail)%len(members)]
}

// neighbours lists the other ranks of the rank's host.
func (l layout) neighbours() []int {
	members := l.hosts[l.home]
	peers := others(len(members), l.seat())
	for i, member := range peers {
		peers[i] = members[member]
	}
	return peers
}

// hostSources returns the contribution of each rank of the host to a chunk, in rank order.
func (l layout) hostSources(chunk int) []Ref { return l.sources(l.hosts[l.home], chunk) }

func (l layout) sources(members []int, chunk int) []Ref {
	sources := wires(members)
	sources[slices.Index(members, l.rank)] = in(chunk)
	return sources
}

// deliver returns the target that gets a result to a rank: the output chunk, or else the link.
func (l layout) deliver(rank, chunk int) Ref {
	if rank == l.rank {
		return out(chunk)
	}
	return wire(rank)
}

// stages collects a channel's moves by the stage of the algorithm at which they happen.
type stages []Step

func (s *stages) add(stage, lag int, move Move) {
	for len(*s) <= stage {
		*s = append(*s, Step{})
	}
	(*s)[stage] = step(lag, append((*s)[stage].Moves, move)...)
}

// steps leaves out the stages in which the rank has nothing to do.
func (s stages) steps() Channel {
	return Channel(slices.DeleteFunc(s, func(step Step) bool { return len(step.Moves) == 0 }))
}

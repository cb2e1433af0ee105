package plan

import "slices"

// Where hosts have groups, a tree adds up in tiers: inside a die, inside the group, at one group of the host,
// and then up a binary tree of hosts. Each channel gives the third tier to another group, so that together they
// load all the links between groups alike.

// maxTierChannels is as many blocks as the GPU engine is sure to run side by side.
const maxTierChannels = 8

func tierChannels(hosts [][][]int) int {
	most := 0
	for _, groups := range hosts {
		most = max(most, len(groups))
	}
	return min(max(most, treeChannels), maxTierChannels)
}

// tiered is the treeShape of an all-reduce among groups.
func tiered(spec Spec, rank, channel int) tree {
	hosts := spec.groups()
	l := newLayout(slices.Concat(hosts...), rank, channel)
	leaders, first, home := make([]int, len(hosts)), 0, 0
	var siblings []int
	for host, groups := range hosts {
		leaders[host] = first + channel%len(groups)
		if first <= l.home && l.home < first+len(groups) {
			home, siblings = host, inOrder(first + len(groups))[first:]
		}
		first += len(groups)
	}
	node := binaryTree(len(hosts), channel%treeChannels, home).renamed(func(host int) int { return leaders[host] })
	if leader := leaders[home]; l.home != leader {
		node = treeNode{parent: leader, depth: node.depth + 1}
	} else {
		node.children = append(slices.DeleteFunc(siblings, func(group int) bool { return group == leader }), node.children...)
	}
	return tree{layout: l, node: node}
}

// A relay speaks for its die on a rail that another die of the group owns. A die's ranks take such rails in
// turn, so the link between two of them carries one message in each round.
type relay struct {
	die         []int
	rank, round int
}

// findRelays prepares a tree to add up inside each die first.
func (t *tree) findRelays(spec Spec) {
	if spec.groups() == nil || spec.Placement.Dies == nil {
		return
	}
	t.relays = make([][]relay, t.rails)
	for _, die := range groupBy(t.hosts[t.home], spec.Placement.Dies) {
		turn := 0
		for rail := range t.rails {
			if !slices.Contains(die, t.owner(t.home, rail)) {
				t.relays[rail] = append(t.relays[rail], relay{die, die[turn%len(die)], turn / len(die)})
				t.rounds = max(t.rounds, turn/len(die)+1)
				turn++
			}
		}
	}
	// The link inside a die carries too many messages in a pass to buffer a whole pass more.
	t.hostLag = 0
}

// relayOf returns the relay through which a rank reaches a rail's owner, if it needs one.
func (t *tree) relayOf(rank, rail int) (relay, bool) {
	if t.relays != nil {
		for _, r := range t.relays[rail] {
			if slices.Contains(r.die, rank) {
				return r, true
			}
		}
	}
	return relay{}, false
}

// relayed reports whether a link is with a rank that a rail's owner hears of only through another.
func (t *tree) relayed(rail int) func(Ref) bool {
	return func(ref Ref) bool {
		r, found := t.relayOf(ref.Index, rail)
		return ref.Place == Wire && found && r.rank != ref.Index
	}
}

// toOwner contributes a chunk to the rail's owner, which is another rank.
func (t *tree) toOwner(chunk, rail int) {
	owner := wire(t.owner(t.home, rail))
	switch r, found := t.relayOf(t.rank, rail); {
	case !found:
		t.add(t.rounds+toOwners, 0, copyTo(in(chunk), owner))
	case r.rank != t.rank:
		t.add(r.round, 0, copyTo(in(chunk), wire(r.rank)))
	default:
		t.add(r.round+1, 0, Move{From: t.sources(r.die, chunk), To: refs(owner)})
	}
}

// fromOwner receives a result from the rail's owner, which is another rank.
func (t *tree) fromOwner(chunk, rail, lag int) {
	owner, stage := wire(t.owner(t.home, rail)), t.rounds+fromOwners
	switch r, found := t.relayOf(t.rank, rail); {
	case !found:
		t.add(stage, lag, copyTo(owner, out(chunk)))
	case r.rank != t.rank:
		t.add(stage+r.round+1, lag, copyTo(wire(r.rank), out(chunk)))
	default:
		mates := slices.DeleteFunc(slices.Clone(r.die), func(rank int) bool { return rank == t.rank })
		t.add(stage+r.round, lag, copyTo(owner, keepAndSend(out(chunk), mates)...))
	}
}

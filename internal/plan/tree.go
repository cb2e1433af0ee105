package plan

import "slices"

// The tree algorithm sends half of the buffer through each of two binary trees. A host that has
// children in one is a leaf of the other, so all hosts carry about the same load.
const treeChannels = 2

// The stages of a tree, which lags overlap.
const (
	toOwners = iota
	climb
	descend
	fromOwners
)

// A tree moves each rail's chunk along the edges of a tree of hosts.
type tree struct {
	layout
	stages
	node treeNode
	root int
	// hostLag is the lag of a hop inside a host, or 0 where no host has two ranks.
	hostLag int
	// relays lists those of each rail, and rounds the stages that they need before the others.
	relays [][]relay
	rounds int
}

type treeShape func(spec Spec, rank, channel int) tree

func unrooted(spec Spec, rank, channel int) tree {
	l := spec.layout(rank, channel, 0)
	if spec.SingleTree {
		channel = 0
	}
	return tree{layout: l, node: binaryTree(len(l.hosts), channel, l.home)}
}

func rooted(spec Spec, rank, channel int) tree {
	l := spec.layout(rank, channel, 0)
	if spec.SingleTree {
		channel = 0
	}
	return tree{layout: l, node: rootedTree(len(l.hosts), channel, l.hostOf(spec.Root), l.home)}
}

func treeAllReduce(spec Spec, rank int) *Program {
	if groups := spec.groups(); groups != nil {
		return perTree(spec, rank, tierChannels(groups), tiered, (*tree).allReduce)
	}
	return perTree(spec, rank, treeChannels, unrooted, (*tree).allReduce)
}

func treeBroadcast(spec Spec, rank int) *Program {
	return perTree(spec, rank, treeChannels, rooted, (*tree).broadcast)
}

func treeReduce(spec Spec, rank int) *Program {
	return perTree(spec, rank, treeChannels, rooted, (*tree).reduce)
}

func perTree(spec Spec, rank, channels int, shape treeShape, moveChunk func(t *tree, chunk, rail int)) *Program {
	p := &Program{Channels: make([]Channel, channels)}
	for channel := range p.Channels {
		t := shape(spec, rank, channel)
		t.root = spec.Root
		if len(t.hosts) < spec.Ranks {
			t.hostLag = 1
		}
		if spec.Collective.Reduces() {
			t.findRelays(spec)
		}
		for rail := range t.rails {
			moveChunk(&t, channel*t.rails+rail, rail)
		}
		p.ChunksPerPart, p.Channels[channel] = channels*t.rails, t.steps()
	}
	return p
}

func (t *tree) atTop() bool         { return t.node.parent == noParent }
func (t *tree) parent(rail int) Ref { return wire(t.owner(t.node.parent, rail)) }

func (t *tree) children(rail int) []Ref {
	links := make([]Ref, len(t.node.children))
	for i, child := range t.node.children {
		links[i] = wire(t.owner(child, rail))
	}
	return links
}

// sumUp adds the host's contributions to the children's sums, for the parent or else for targets.
func (t *tree) sumUp(chunk, rail int, targets []Ref) {
	local := slices.DeleteFunc(t.hostSources(chunk), t.relayed(rail))
	sum := Move{From: append(t.children(rail), local...), To: targets, Final: true}
	if !t.atTop() {
		sum.To, sum.Final = refs(t.parent(rail)), false
	}
	t.add(t.rounds+climb, t.hostLag, sum)
}

// allReduce delays the way down by the hops of a round trip to the top, so that later slices go on
// climbing while a host's first sum is still away.
func (t *tree) allReduce(chunk, rail int) {
	returned := t.hostLag + 2*t.node.depth
	if t.owner(t.home, rail) != t.rank {
		t.toOwner(chunk, rail)
		t.fromOwner(chunk, rail, returned+t.hostLag)
		return
	}
	down := append(t.children(rail), slices.DeleteFunc(keepAndSend(out(chunk), t.neighbours()), t.relayed(rail))...)
	t.sumUp(chunk, rail, down)
	if !t.atTop() {
		t.add(t.rounds+descend, returned, copyTo(t.parent(rail), down...))
	}
}

func (t *tree) reduce(chunk, rail int) {
	owner := t.owner(t.home, rail)
	if owner == t.rank {
		t.sumUp(chunk, rail, refs(t.deliver(t.root, chunk)))
		return
	}
	t.toOwner(chunk, rail)
	if t.rank == t.root {
		t.add(t.rounds+fromOwners, 2*t.hostLag, copyTo(wire(owner), out(chunk)))
	}
}

func (t *tree) broadcast(chunk, rail int) {
	if owner := t.owner(t.home, rail); owner != t.rank {
		if t.rank == t.root {
			t.add(toOwners, 0, copyTo(in(chunk), wire(owner), out(chunk)))
		} else {
			t.add(fromOwners, 2*t.hostLag, copyTo(wire(owner), out(chunk)))
		}
		return
	}
	from := wire(t.root)
	if t.rank == t.root {
		from = in(chunk)
	} else if !t.atTop() {
		from = t.parent(rail)
	}
	waiting := slices.DeleteFunc(t.neighbours(), func(peer int) bool { return peer == t.root })
	t.add(descend, t.hostLag, copyTo(from, append(t.children(rail), keepAndSend(out(chunk), waiting)...)...))
}

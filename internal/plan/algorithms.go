package plan

// Algorithm is a family of plans. Programs and peers see these numbers: append only.
type Algorithm uint8

// The algorithms. AnyAlgorithm leaves the choice open, and MSCCL stands for a plan read from a file.
const (
	AnyAlgorithm Algorithm = iota
	DDAFlat                // the one-shot algorithm
	DDATree                // the two-shot algorithm
	Ring
	Tree
	MSCCL
	PAT  // parallel aggregated trees
	Rail // direct inside each host, and along each rail
	NumAlgorithms
)

// A builder returns one rank's share of a plan among two or more ranks.
type builder func(spec Spec, rank int) *Program

type builders [NumCollectives]builder

var algorithms = [NumAlgorithms]struct {
	name  string
	plans builders
}{
	AnyAlgorithm: {name: "auto"},
	DDAFlat: {"dda-flat", builders{
		AllReduce: oneShotAllReduce, AllGather: oneShotAllGather, ReduceScatter: oneShotReduceScatter,
		Broadcast: oneShotBroadcast, Reduce: oneShotReduce, AllToAll: oneShotAllToAll,
		Gather: oneShotGather, Scatter: oneShotScatter,
	}},
	DDATree: {"dda-tree", builders{AllReduce: twoShotAllReduce, Broadcast: twoShotBroadcast, Reduce: twoShotReduce}},
	Ring: {"ring", builders{
		AllReduce: ringAllReduce, AllGather: ringAllGather, ReduceScatter: ringReduceScatter,
		Broadcast: ringBroadcast, Reduce: ringReduce,
	}},
	Tree:  {"tree", builders{AllReduce: treeAllReduce, Broadcast: treeBroadcast, Reduce: treeReduce}},
	MSCCL: {name: "msccl"},
	PAT:   {"pat", builders{AllGather: patAllGather, ReduceScatter: patReduceScatter}},
	Rail: {"rail", builders{
		AllReduce: railAllReduce, AllGather: railAllGather, ReduceScatter: railReduceScatter,
		AllToAll: railAllToAll, Gather: railGather, Scatter: railScatter,
	}},
}

func listAlgorithms() (names []string) {
	for _, a := range &algorithms {
		names = append(names, a.name)
	}
	return names
}

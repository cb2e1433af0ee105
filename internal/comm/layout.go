package comm

import (
	"math"
	"slices"
	"sort"

	"github.com/shoal/shoal/internal/engine/gpu"
	"github.com/shoal/shoal/internal/engine/host"
	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/transport/shm"
)

// A rank holds at most 64 MiB. With a GPU, most of that is on the device.
const (
	hostBudget       = 60 << 20
	hostBudgetByAGPU = 5 << 20
)

const (
	// With its header a frame then fits eight of the kernel's largest packets. Longer ones measured no faster.
	maxFrameBytes = 511 << 10
	frameGrain    = 256
)

// layout decides how the host engines are linked. It is the same on every rank.
type layout struct {
	// islands numbers each rank's island: the ranks that it reaches through shared memory, all of which
	// are on its Host. The network links the islands.
	islands []int
	// budget is the most memory for one rank's links, and maxPieceBytes the most data in a message.
	budget, maxPieceBytes int
}

func (r *Rank) chooseLayout(all []introduction) layout {
	l := layout{budget: hostBudget, maxPieceBytes: math.MaxInt}
	for rank, peer := range r.Group.Peers() {
		l.islands = append(l.islands, peer.Host)
		if all[rank].Device != nil {
			l.budget = hostBudgetByAGPU
		}
		if all[rank].Device != nil && r.mixed { // its proxy is all that the host engines meet
			l.islands[rank], l.maxPieceBytes = len(all)+rank, gpu.PortablePieceBytes(len(all))
		}
	}
	return l
}

// hosts returns what plans take as Spec.Hosts.
func (l layout) hosts() []int {
	if slices.Min(l.islands) == slices.Max(l.islands) {
		return nil
	}
	return l.islands
}

// sizes returns the number of ranks on each island.
func (l layout) sizes() map[int]int {
	sizes := map[int]int{}
	for _, island := range l.islands {
		sizes[island]++
	}
	return sizes
}

// geometry gives shared memory half of the budget at most, if the network needs some too.
func (l layout) geometry(ranks int) shm.Geometry {
	if ranks == len(l.islands) {
		geometry := shm.NewGeometry(ranks, host.Channels, l.budget)
		return geometry.Deepened(l.budget)
	}
	return shm.NewGeometry(ranks, host.Channels, l.budget/2)
}

// scratchBytes returns what a rank on an island of the given size holds once it has used every link.
func (l layout) scratchBytes(ranks, frameBytes int) int {
	geometry := l.geometry(ranks)
	return geometry.RankBytes() + (len(l.islands)-ranks)*host.Channels*net.LinkBytes(frameBytes)
}

// pieceBytes returns the largest pieces that fit every island's slots and every rank's budget.
func (l layout) pieceBytes() (pieces [plan.NumProtocols]int) {
	most, largest := min(l.maxPieceBytes, maxFrameBytes), 0
	for _, ranks := range l.sizes() {
		largest = max(largest, ranks)
		if ranks < len(l.islands) {
			tooLarge := func(grains int) bool { return l.scratchBytes(ranks, (grains+2)*frameGrain) > l.budget }
			most = min(most, (1+sort.Search(most/frameGrain, tooLarge))*frameGrain)
		}
	}
	geometry := l.geometry(largest)
	for protocol := plan.LL; protocol <= plan.Simple; protocol++ {
		pieces[protocol] = min(most, geometry.Capacity(protocol))
	}
	if largest == 1 && len(l.islands) > 1 {
		pieces[plan.Simple] = most
	}
	return pieces
}

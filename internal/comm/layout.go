package comm

import (
	"math"
	"slices"
	"sort"

	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/engine/host"
	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/transport/shm"
)

// The host engine's shared memory holds at most 64 MiB a rank, and much less beside a GPU.
const (
	hostBudget       = 60 << 20
	hostBudgetByAGPU = 5 << 20
)

const (
	// With its header, a frame of this length fits eight of Linux's largest TCP packets. Longer ones measured no faster.
	maxFrameBytes = 511 << 10
	// Shorter frames than usualFrameBytes do not fill an adapter. Only the links in use hold memory for them.
	usualFrameBytes = 128 << 10
	frameGrain      = 256
)

// layout decides how the host engines are linked. It is the same on every rank.
type layout struct {
	// domains numbers each rank's domain: the ranks that it reaches through shared memory, all of which
	// are on its Host. The network links the domains.
	domains []int
	// budget is the most shared memory for one rank, and maxSliceBytes the most data in a message.
	budget, maxSliceBytes int
}

func (r *Rank) chooseLayout(all []introduction) layout {
	l := layout{budget: hostBudget, maxSliceBytes: math.MaxInt}
	for rank, peer := range r.Group.Peers() {
		l.domains = append(l.domains, peer.Host)
		if all[rank].Device != nil {
			l.budget = hostBudgetByAGPU
		}
		if all[rank].Device != nil && r.mixed { // its proxy is all that the host engines meet
			l.domains[rank], l.maxSliceBytes = len(all)+rank, conn.MaxSlotBytes
		}
	}
	return l
}

// hosts returns what plans take as Spec.Hosts.
func (l layout) hosts() []int {
	if slices.Min(l.domains) == slices.Max(l.domains) {
		return nil
	}
	return l.domains
}

// sizes returns the number of ranks in each domain.
func (l layout) sizes() map[int]int {
	sizes := map[int]int{}
	for _, domain := range l.domains {
		sizes[domain]++
	}
	return sizes
}

// geometry has longer slots where there is a network, because a slice has one length on all links.
func (l layout) geometry(ranks int) shm.Geometry {
	if ranks == len(l.domains) {
		return shm.NewOneHostGeometry(ranks, host.Channels, l.budget)
	}
	return shm.NewGeometry(ranks, host.Channels, usualFrameBytes, l.budget)
}

// scratchBytes returns what a rank in a domain of the given size holds once it has used every link.
func (l layout) scratchBytes(ranks, frameBytes int) int {
	geometry := l.geometry(ranks)
	return geometry.RankBytes() + (len(l.domains)-ranks)*host.Channels*net.LinkBytes(frameBytes)
}

// sliceBytes returns the largest slices that fit every domain's slots. They are longer than usual only if the budget
// would hold all of a rank's links.
func (l layout) sliceBytes() (bytes [plan.NumProtocols]int) {
	most, largest := min(l.maxSliceBytes, maxFrameBytes), 0
	for _, ranks := range l.sizes() {
		largest = max(largest, ranks)
		if ranks < len(l.domains) {
			tooLarge := func(grains int) bool { return l.scratchBytes(ranks, (grains+2)*frameGrain) > l.budget }
			most = min(most, max(usualFrameBytes, (1+sort.Search(most/frameGrain, tooLarge))*frameGrain))
		}
	}
	geometry := l.geometry(largest)
	for protocol := plan.LL; protocol <= plan.Simple; protocol++ {
		bytes[protocol] = min(most, geometry.Capacity(protocol))
	}
	if largest == 1 && len(l.domains) > 1 {
		bytes[plan.Simple] = most
	}
	return bytes
}

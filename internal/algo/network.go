package algo

import (
	"cmp"

	"github.com/shoal/shoal/internal/net/adapter"
)

// Adapters is what all ranks have agreed of their network. The zero value stands for TCP of an unknown speed.
type Adapters struct {
	// GBps is the rate of the slowest adapter in use, in one direction, or zero if it is not known.
	GBps float64
	// Latency is in microseconds, or zero if it is not known.
	Latency float64
	// PerHost is how many adapters the ranks of a host use, on the host that has fewest. Zero counts as one.
	PerHost int
	// RDMA says that the adapters move the data, and not the kernel's TCP.
	RDMA bool
}

// AdaptersOf takes the host and the adapter of every rank, as the ranks have exchanged them. Over TCP an adapter is a
// network interface. One without a name is not known, and counts for nothing.
func AdaptersOf(hostOf []int, byRank []adapter.Properties, rdma bool) Adapters {
	type port struct {
		host   int
		name   string
		number int
	}
	a, seen, perHost := Adapters{RDMA: rdma}, map[port]bool{}, map[int]int{}
	for rank, p := range byRank {
		if used := (port{hostOf[rank], p.Name, p.Port}); p.Name != "" && !seen[used] {
			seen[used] = true
			perHost[used.host]++
			a.GBps, a.Latency = least(a.GBps, p.GBps), max(a.Latency, p.Latency)
		}
	}
	for _, count := range perHost {
		a.PerHost = least(a.PerHost, count)
	}
	return a
}

// least returns the lower of two figures, where zero is unknown.
func least[T int | float64](a, b T) T { return min(cmp.Or(a, b), cmp.Or(b, a)) }

// These were measured with TCP between two ranks.
var overTCP = Link{Hop: 10, Message: 3, Rate: 2.5 * gbps}

// These are planning figures for RDMA, in microseconds. None has been measured.
const (
	typicalLatency = 2
	// rdmaMessage is what posting a message and reaping it cost a thread.
	rdmaMessage = 0.5
	// proxyHop is a kernel's step, and its flags' ways to and from the proxies at the two ends.
	proxyHop = 8
	// typicalRDMAGBps is a port of 100 Gb/s.
	typicalRDMAGBps = 12.5
)

// networkLink prices a host's adapters. A load's Peers are the ranks that send it, each through one adapter.
func (m *Machine) networkLink() Link {
	a, link := m.Adapters, overTCP
	link.PairRate = slower(a.GBps*gbps, link.Rate)
	if a.RDMA {
		link = Link{Hop: cmp.Or(a.Latency, typicalLatency), Message: rdmaMessage, PairRate: cmp.Or(a.GBps, typicalRDMAGBps) * gbps}
		if m.GPUs != nil {
			link.Hop += proxyHop
		}
	}
	link.Rate = link.PairRate * float64(max(1, a.PerHost))
	return link
}

// OnRails reports whether a rank should talk across the network only to the ranks in its own place on other hosts.
// Those have their adapters on one switch. A host of GPUs is taken to have an adapter for each.
func (m *Machine) OnRails() bool {
	even := m.Hosts.Several() && m.Hosts.Most > 1 && m.Hosts.Most == m.Hosts.Fewest
	return even && (m.Adapters.PerHost > 1 || m.GPUs != nil)
}

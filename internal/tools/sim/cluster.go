// Package sim predicts how long a plan takes on a cluster, from its messages and the links that they share.
package sim

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/topo"
)

// MaxRanks bounds a cluster, because every rank's share of a plan is built.
const MaxRanks = 4096

// socketGBps is assumed for the link between two NUMA nodes, of which topologies say nothing.
const socketGBps = 32

// Hardware is one host, and what its topology does not say.
type Hardware struct {
	Machine *topo.Machine
	// NICGBps, unless zero, replaces the machine's NICs with one of this speed on each package.
	NICGBps float64
	// RankGBps, unless zero, is the most that one rank can send.
	RankGBps float64
}

// Cluster is equal hosts on a network whose switches are never the limit. Each host's ranks take its first GPUs.
type Cluster struct {
	Hosts, PerHost int
	hardware       Hardware
	sizes          conn.Sizes
	transports     conn.Transports

	// links holds those of one host, and the routes index them.
	links   []link
	numbers map[string]int32
	inside  [][]route // from one GPU to another
	leaving []route   // from a GPU to the network
	arrival []route
	// adapters has the adapter of each GPU of one host.
	adapters []adapter.Properties
}

// A link carries data in one direction, for all the messages whose routes have it.
type link struct {
	name string
	gbps float64
	tier tier
}

// A tier says which figures apply to a link.
type tier int

const (
	insideHost tier = iota
	betweenHosts
	inRank
	tiers
)

type route []int32

// NewCluster works out every route.
func NewCluster(h Hardware, hosts, perHost int) (*Cluster, error) {
	switch gpus := len(h.Machine.GPUs); {
	case gpus == 0:
		return nil, errors.New("the topology shows no GPU: try a built-in machine, as with --machine mi300x, or give another with --file or --sysfs")
	case !(h.NICGBps >= 0 && h.RankGBps >= 0) || math.IsInf(h.NICGBps+h.RankGBps, 1):
		return nil, errors.New("a speed must be a number of gigabytes a second above zero, such as 50")
	case perHost < 1 || perHost > gpus:
		return nil, fmt.Errorf("a host cannot have %d ranks: the topology has GPUs for 1 to %d", perHost, gpus)
	case hosts < 1 || hosts > MaxRanks/perHost:
		return nil, fmt.Errorf("%d hosts of %d ranks cannot be simulated: use 1 to %d", hosts, perHost, MaxRanks/perHost)
	}
	c := &Cluster{Hosts: hosts, PerHost: perHost, hardware: h, numbers: map[string]int32{}}
	ways, nics := h.Machine.Connections(), h.Machine.AssignNICs(nil)
	for from := range perHost {
		c.inside = append(c.inside, make([]route, perHost))
		for to := range perHost {
			if from != to {
				c.inside[from][to] = append(c.sending(from), c.between(from, to, ways[from][to])...)
			}
		}
		if hosts > 1 && h.NICGBps == 0 && nics[from] < 0 {
			return nil, errors.New("the topology shows no NIC that is up: give each GPU one with --nic-gbps")
		} else if hosts > 1 {
			c.addNetworkRoutes(from, nics[from])
		}
	}
	c.describeEngine(ways)
	return c, nil
}

// Ranks returns the number of ranks on all hosts.
func (c *Cluster) Ranks() int { return c.Hosts * c.PerHost }

func (c *Cluster) together(rank, peer int) bool { return rank/c.PerHost == peer/c.PerHost }

// Spec names the plan that Shoal would build on the cluster, with rank 0 as the root.
func (c *Cluster) Spec(collective plan.Collective, algorithm plan.Algorithm, channels int) plan.Spec {
	spec := plan.Spec{Collective: collective, Algorithm: algorithm, Ranks: c.Ranks(), Channels: channels}
	ranks := make([][]int, c.Hosts)
	for rank := range spec.Ranks {
		ranks[rank/c.PerHost], spec.Hosts = append(ranks[rank/c.PerHost], rank), append(spec.Hosts, rank/c.PerHost)
	}
	spec.Placement = topo.Join(spec.Ranks, ranks, slices.Repeat([]*plan.Placement{c.hardware.Machine.Place(ranks[0])}, c.Hosts))
	return spec
}

// use returns the number of the link with that name, which it adds if it is new.
func (c *Cluster) use(t tier, gbps float64, format string, args ...any) int32 {
	name := fmt.Sprintf(format, args...)
	if _, known := c.numbers[name]; !known {
		c.numbers[name], c.links = int32(len(c.links)), append(c.links, link{name, gbps, t})
	}
	return c.numbers[name]
}

func (c *Cluster) sending(gpu int) route {
	if c.hardware.RankGBps == 0 {
		return nil
	}
	return route{c.use(inRank, c.hardware.RankGBps, "the rank on GPU %d", gpu)}
}

func (c *Cluster) between(from, to int, way topo.Connection) route {
	m := c.hardware.Machine
	a, b := m.GPUs[from], m.GPUs[to]
	switch {
	case way.InPackage || way.Switched:
		return route{c.use(insideHost, way.GBps, "%s out of GPU %d", way.Kind, from), c.use(insideHost, way.GBps, "%s into GPU %d", way.Kind, to)}
	case way.Kind != topo.PCIe:
		return route{c.use(insideHost, way.GBps, "%s from package %d to %d", way.Kind, a.Package, b.Package)}
	default:
		return c.overPCIe(insideHost, m.Route(a.BusID, b.BusID))
	}
}

func (c *Cluster) overPCIe(t tier, way topo.Route) (r route) {
	m := c.hardware.Machine
	add := func(devices []topo.Device, direction string) {
		for _, d := range devices {
			if gpu := m.GPUAt(d.BusID); gpu >= 0 && m.GPUs[gpu].Partition > 0 {
				d.BusID = topo.FunctionZero(d.BusID)
			}
			if d.BusID != "" {
				r = append(r, c.use(t, d.GBps(), "pcie %s %s", direction, d.BusID))
			}
		}
	}
	add(way.Up, "out of")
	add(way.Down, "into")
	if way.Distance == topo.TwoNodes {
		r = append(r, c.use(t, socketGBps, "NUMA node %d to %d", way.Up[0].NUMA, way.Down[0].NUMA))
	}
	return r
}

// addNetworkRoutes lets a GPU use all the ports of its adapter as one.
func (c *Cluster) addNetworkRoutes(gpu, nic int) {
	m, gbps := c.hardware.Machine, c.hardware.NICGBps
	name, leaving, arrival := fmt.Sprint("of package ", m.GPUs[gpu].Package), c.sending(gpu), route(nil)
	if gbps == 0 {
		card := m.NICs[nic]
		for i, port := range m.NICs {
			if i == nic || port.BusID == card.BusID && port.BusID != "" && !port.Down {
				gbps += m.NICGBps(port)
			}
		}
		way := m.RouteToNIC(m.GPUs[gpu].BusID, card)
		name, leaving = "at "+card.BusID, append(leaving, c.overPCIe(betweenHosts, way)...)
		if way.Up, way.Down = way.Down, way.Up; card.BusID == "" {
			name = card.Name
		}
		arrival = c.overPCIe(betweenHosts, way)
	}
	c.adapters = append(c.adapters, adapter.Properties{Name: name, GBps: gbps})
	c.leaving = append(c.leaving, append(leaving, c.use(betweenHosts, gbps, "out of the NIC %s", name)))
	c.arrival = append(c.arrival, append(arrival, c.use(betweenHosts, gbps, "into the NIC %s", name)))
}

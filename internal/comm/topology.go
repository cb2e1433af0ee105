package comm

import (
	"context"
	"net/netip"
	"slices"
	"sync"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/net/verbs"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/topo"
)

// A process discovers its machine once. NVML takes long to start, so it is asked only when links matter.
var (
	discoverWithoutNVML = sync.OnceValues(func() (*topo.Machine, error) { return topo.Discover(topo.SysfsRoot, "") })
	discoverWithNVML    = sync.OnceValues(func() (*topo.Machine, error) { return topo.Discover(topo.SysfsRoot, topo.NVMLLibrary) })
)

// topology is what a rank knows of its machine.
type topology struct {
	file *topo.Machine // nil if there is none
	// ports names the RDMA ports nearest the rank's GPU.
	ports []string
	// affinities has the processors that each rank of the machine may run on, up to and including this one.
	affinities [][]int
	// processors is the rank's share of its own.
	processors int
}

func (t *topology) statesLinks() bool { return t.file != nil && len(t.file.Links) > 0 }

// loadTopology involves no other rank, and discovers nothing unless this rank is to dump it.
func (r *Rank) loadTopology(device *driver.Info) (err error) {
	dumps := r.config.TopoDumpFile != "" && r.config.TopoDumpRank == r.Group.Rank()
	if device == nil && !dumps {
		return nil
	}
	r.topology.file, err = topo.Configured(r.config)
	if err = r.config.Excuse(err, "SHOAL_TOPO_FILE"); err != nil || !dumps {
		return err
	}
	if err := topo.Save(r.config.TopoDumpFile, r.machine(true).XML(), r.config.TopoFile); err != nil {
		r.config.Logger().Warn("cannot write "+r.config.Spelling("SHOAL_TOPO_DUMP_FILE"), "error", err)
	}
	return nil
}

// machine returns the topology. It never fails, because plans are still right, if slower, on an unknown machine.
func (r *Rank) machine(withNVML bool) *topo.Machine {
	discover := discoverWithoutNVML
	if withNVML {
		discover = discoverWithNVML
	}
	found, err := discover()
	if err != nil {
		r.config.Logger().Info("the topology is incomplete", "error", err)
	}
	return r.topology.file.Over(found)
}

// survey is what the first rank with a GPU finds out for those of its host. The lists are in their order.
type survey struct {
	Placement *plan.Placement
	Addresses []netip.Addr
	Ports     [][]string
}

// followTopology is collective, and lays out rings and trees along the hosts' links. It costs nothing on one host with few
// GPUs.
func (r *Rank) followTopology(ctx context.Context, all devices) error {
	hosts, peers := r.gpuRanksByHost(all), r.Group.Peers()
	networked := len(r.hostRanks()) < len(peers)
	if len(hosts) == 0 || !networked && !orderMatters(all, hosts[0]) {
		return nil
	}
	var mine survey
	if i := slices.IndexFunc(hosts, func(ranks []int) bool { return ranks[0] == r.Group.Rank() }); i >= 0 {
		mine = r.survey(all, hosts[i], networked)
	}
	surveys, err := agree.Exchange(ctx, r.Group, mine, nil)
	if err != nil {
		return err
	}
	placements, addresses := make([]*plan.Placement, len(hosts)), make([]netip.Addr, len(peers))
	for host, ranks := range hosts {
		s := surveys[ranks[0]]
		placements[host] = s.Placement
		for i, address := range s.Addresses {
			addresses[ranks[i]] = address
		}
		if i := slices.Index(ranks, r.Group.Rank()); i >= 0 && s.Ports != nil {
			r.topology.ports = s.Ports[i]
		}
	}
	r.placement = topo.Join(len(peers), hosts, placements)
	r.Group.Prefer(addresses)
	return nil
}

func (r *Rank) gpuRanksByHost(all devices) (hosts [][]int) {
	numbers := map[int]int{}
	for rank, peer := range r.Group.Peers() {
		if all[rank] == nil {
			continue
		}
		if _, known := numbers[peer.Host]; !known {
			numbers[peer.Host], hosts = len(hosts), append(hosts, nil)
		}
		hosts[numbers[peer.Host]] = append(hosts[numbers[peer.Host]], rank)
	}
	return hosts
}

// orderMatters reports whether the order of a host's ranks in a ring or a tree can affect speed. That takes enough GPUs,
// which are not all partitions of one.
func orderMatters(all devices, ranks []int) bool {
	gpus, packages := map[string]bool{}, map[string]bool{}
	for _, rank := range ranks {
		gpus[all[rank].BusID], packages[topo.FunctionZero(all[rank].BusID)] = true, true
	}
	return len(gpus) >= topo.FewestToPlace && len(packages) > 1
}

func (r *Rank) survey(all devices, ranks []int, networked bool) (s survey) {
	m := r.machine(orderMatters(all, ranks) && !r.topology.statesLinks() && !topo.HasNVSwitch(topo.SysfsRoot))
	gpus := make([]int, len(ranks))
	for i, rank := range ranks {
		busID, _ := topo.ParseBusID(all[rank].BusID)
		if gpus[i] = m.GPUAt(busID); gpus[i] < 0 {
			r.config.Logger().Info("the topology lacks a GPU, so plans do not follow it", "rank", rank, "busid", all[rank].BusID)
			return s
		}
	}
	if s.Placement = m.Place(gpus); networked {
		s.Addresses, s.Ports = nearestAddresses(m, gpus, r.config), nearestPorts(m, gpus, verbs.Ports(r.config))
	}
	return s
}

package comm

import (
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/verbs"
	"github.com/shoal/shoal/internal/topo"
)

// nearestAddresses returns an address for each GPU, or none where every allowed interface is as good as another.
func nearestAddresses(m *topo.Machine, gpus []int, cfg *config.Config) []netip.Addr {
	present := socket.ByInterface(cfg)
	addressOf := func(nic topo.NIC) netip.Addr {
		if address, named := present[nic.Interface]; named {
			return address
		}
		return present[nic.Name] // as NCCL's files name an interface
	}
	assigned := m.AssignNICs(func(nic topo.NIC) bool { return addressOf(nic).IsValid() })
	if len(present) < 2 || slices.Contains(assigned, -1) {
		return nil
	}
	addresses := make([]netip.Addr, len(gpus))
	for i, gpu := range gpus {
		addresses[i] = addressOf(m.NICs[assigned[gpu]])
	}
	return addresses
}

// locateProcessors works out this rank's share of its processors. It counts the ranks that may run on the first of them as
// sharing them all.
func (r *Rank) locateProcessors(all []introduction) {
	rank, peers, rivals := r.Group.Rank(), r.Group.Peers(), 0
	mine := all[rank].Processors
	for other, peer := range peers {
		if peer.Hostname != peers[rank].Hostname {
			continue
		}
		if len(mine) > 0 && slices.Contains(all[other].Processors, mine[0]) {
			rivals++
		}
		if other <= rank && peer.Machine == peers[rank].Machine {
			r.topology.affinities = append(r.topology.affinities, all[other].Processors)
		}
	}
	r.topology.processors = min(len(mine), runtime.GOMAXPROCS(0)) / max(rivals, 1) // GOMAXPROCS follows a container's quota
}

// chooseAdapter picks this rank's adapter. It serves as net.Options.Choose.
func (r *Rank) chooseAdapter(network adapter.Network) (index int, distance topo.Distance) {
	device := r.devices[r.Group.Rank()]
	if device == nil && len(network.Adapters()) == 1 {
		return 0, topo.OneNode
	}
	return nearestAdapter(net.WithAdapters(r.machine(false), network, r.config), device, r.topology.affinities)
}

// nearestAdapter returns the adapter for a GPU, or for the process if the device is nil. A GPU that is not in the topology
// is assumed to reach every adapter through a CPU.
func nearestAdapter(m *topo.Machine, device *driver.Info, affinities [][]int) (index int, distance topo.Distance) {
	if device != nil {
		busID, _ := topo.ParseBusID(device.BusID)
		if gpu := m.GPUAt(busID); gpu >= 0 {
			index = m.AssignNICs(nil)[gpu]
			return index, m.RouteToNIC(busID, m.NICs[index]).Distance
		}
	}
	return m.NICForProcess(affinities), topo.OneNode
}

// nearestPorts returns the nearest of the allowed RDMA ports for each GPU. UCX spreads over several by itself.
func nearestPorts(m *topo.Machine, gpus []int, allowed []string) [][]string {
	ports := make([][]string, len(gpus))
	name := func(nic topo.NIC) string { return fmt.Sprintf("%s:%d", nic.Name, nic.Port) }
	for i, gpu := range gpus {
		for _, nic := range m.NearestNICs(gpu, func(nic topo.NIC) bool { return slices.Contains(allowed, name(nic)) }) {
			ports[i] = append(ports[i], name(m.NICs[nic]))
		}
	}
	return ports
}

// gpuNetworkConfig narrows UCX's ports to those nearest the GPU, unless this rank's own settings rule them out.
func (r *Rank) gpuNetworkConfig() *config.Config {
	if r.config.Net != config.UCX {
		return r.config
	}
	allowed := verbs.Ports(r.config)
	ports := slices.DeleteFunc(slices.Clone(r.topology.ports), func(port string) bool { return !slices.Contains(allowed, port) })
	if len(ports) == 0 {
		return r.config
	}
	narrowed := *r.config
	narrowed.IBHCA = "=" + strings.Join(ports, ",")
	return &narrowed
}

package comm

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/net/ucx"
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

// gpuNetworkConfig narrows the RDMA ports to those nearest the GPU, unless this rank's own settings rule them out.
func (r *Rank) gpuNetworkConfig() *config.Config {
	allowed := ucx.Ports(r.config)
	ports := slices.DeleteFunc(slices.Clone(r.topology.ports), func(port string) bool { return !slices.Contains(allowed, port) })
	if len(ports) == 0 {
		return r.config
	}
	narrowed := *r.config
	narrowed.IBHCA = "=" + strings.Join(ports, ",")
	return &narrowed
}

package conn

import (
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/topo"
)

// Transports is what joins each pair of ranks. It is the same on every rank, and in both directions.
type Transports [][]algo.Transport

// merge takes each rank's own view, and gives every pair the farther of its two.
func merge(rows [][]algo.Transport) Transports {
	all := make(Transports, len(rows))
	for a := range rows {
		all[a] = make([]algo.Transport, len(rows))
		for b := range rows {
			all[a][b] = max(rows[a][b], rows[b][a])
		}
	}
	return all
}

// Used says which transports join some pair of ranks.
func (t Transports) Used() (used [algo.NumTransports]bool) {
	for a := range t {
		for _, transport := range t[a][:a] {
			used[transport] = true
		}
	}
	return used
}

// Peers lists the other ranks that one of the transports joins to a rank.
func (t Transports) Peers(rank int, among ...algo.Transport) (peers []int) {
	for peer, transport := range t[rank] {
		if peer != rank && slices.Contains(among, transport) {
			peers = append(peers, peer)
		}
	}
	return peers
}

// Domains numbers the sets of ranks in which no pair needs the network. It returns nil if there is one.
func (t Transports) Domains() []int {
	domains, count := make([]int, len(t)), 0
	for rank := range t {
		closed := make([]bool, count+1)
		for earlier, transport := range t[rank][:rank] {
			closed[domains[earlier]] = closed[domains[earlier]] || transport == algo.Network
		}
		domains[rank] = slices.Index(closed, false)
		count = max(count, domains[rank]+1)
	}
	if count == 1 {
		return nil
	}
	return domains
}

// propose returns the nearest transport to each rank that this rank's driver, machine and settings allow.
func (t *Table) propose() ([]algo.Transport, error) {
	row := make([]algo.Transport, t.size)
	for peer := range row {
		var err error
		if row[peer], err = t.nearest(peer); err != nil {
			return nil, err
		}
	}
	return row, nil
}

func (t *Table) nearest(peer int) (algo.Transport, error) {
	mine, theirs, where := t.Devices[t.rank], t.Devices[peer], t.Group.Peers()
	switch {
	case peer == t.rank:
		return algo.Fabric, nil
	case mine == nil || theirs == nil || mine.Vendor != theirs.Vendor:
		return t.withoutPeerMemory(peer), nil
	case where[peer].Machine != where[t.rank].Machine || t.Config.P2PDisable:
		return t.withoutPeerMemory(peer), nil
	}
	link, err := t.Heap.Device.LinkTo(theirs.UUID)
	if err != nil || !link.Reachable {
		return t.withoutPeerMemory(peer), err
	}
	if link.WholeLines {
		return algo.Fabric, nil
	}
	// The driver says nothing of a GPU that is hidden from this process, so the machine's links must.
	machine := t.Machine(!link.Known)
	way := connection(machine, mine, theirs)
	switch {
	case way.Kind != topo.PCIe && !link.Known:
		return algo.Fabric, nil
	case way.Kind != topo.PCIe || way.Distance <= farthestForPeerMemory(t.Config.P2PLevel, machine, t.gpusOnMachine()):
		return algo.PCIe, nil
	}
	return t.withoutPeerMemory(peer), nil
}

// withoutPeerMemory returns the next best transport. Kernels share host memory only with kernels that lay it out alike,
// and host engines only with each other.
func (t *Table) withoutPeerMemory(peer int) algo.Transport {
	mine, theirs, where := t.Devices[t.rank], t.Devices[peer], t.Group.Peers()
	alike := mine == nil && theirs == nil || mine != nil && theirs != nil && mine.Vendor == theirs.Vendor
	if alike && where[peer].Host == where[t.rank].Host {
		return algo.SharedHost
	}
	return algo.Network
}

func (t *Table) gpusOnMachine() int {
	gpus, where := map[driver.UUID]bool{}, t.Group.Peers()
	for rank, device := range t.Devices {
		if device != nil && where[rank].Machine == where[t.rank].Machine {
			gpus[device.UUID] = true
		}
	}
	return len(gpus)
}

// connection takes GPUs that the machine lacks to be joined through a CPU, as NCCL does.
func connection(machine *topo.Machine, from, to *driver.Info) topo.Connection {
	at := func(device *driver.Info) int {
		busID, _ := topo.ParseBusID(device.BusID)
		return machine.GPUAt(busID)
	}
	if at(from) < 0 || at(to) < 0 || at(from) == at(to) {
		return topo.Connection{Kind: topo.PCIe, Distance: topo.OneNode}
	}
	return machine.Connections()[at(from)][at(to)]
}

// farthestForPeerMemory applies NCCL_P2P_LEVEL to PCIe. Most CPUs forward peer writes slowly, so by default peer memory
// stops at the switches, except for a pair of GPUs under AMD's CPUs.
func farthestForPeerMemory(level string, machine *topo.Machine, gpus int) topo.Distance {
	switch {
	case level != "":
		return topo.Farthest(level)
	case gpus <= 2 && len(machine.CPUs) > 0 && machine.CPUs[0].Vendor == "AuthenticAMD":
		return topo.TwoNodes
	}
	return topo.Switches
}

var transportNames = [algo.NumTransports]string{
	algo.Fabric: "fabric", algo.PCIe: "pcie", algo.SharedHost: "shared-host", algo.Network: "network",
}

// descriptions names every set of transports, so that Describe allocates nothing.
var descriptions = func() (all [1 << algo.NumTransports]string) {
	for set := range all {
		var names []string
		for transport := range Peers(set).All() {
			names = append(names, transportNames[transport])
		}
		all[set] = strings.Join(names, "+")
	}
	return all
}()

// Describe names the transports to some peers.
func (t *Table) Describe(peers Peers) string {
	set := 0
	for peer := range peers.All() {
		set |= 1 << t.To(peer)
	}
	return descriptions[set]
}

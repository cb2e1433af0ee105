package conn

import (
	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/topo"
)

// propose returns the nearest transport to each rank of the machine that this rank's driver, topology and settings allow.
func (t *Table) propose() ([]algo.Transport, error) {
	row := make([]algo.Transport, len(t.machine))
	for seat, peer := range t.machine {
		var err error
		if row[seat], err = t.nearest(peer); err != nil {
			return nil, err
		}
	}
	return row, nil
}

func (t *Table) nearest(peer int) (algo.Transport, error) {
	mine, theirs := t.Devices[t.rank], t.Devices[peer]
	switch {
	case peer == t.rank:
		return algo.Fabric, nil
	case mine == nil || theirs == nil || mine.Vendor != theirs.Vendor || t.Config.P2PDisable:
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
	gpus := map[driver.UUID]bool{}
	for _, rank := range t.machine {
		if device := t.Devices[rank]; device != nil {
			gpus[device.UUID] = true
		}
	}
	return len(gpus)
}

// connection returns the link between two GPUs. As in NCCL, one that is not in the topology counts as reached through a CPU.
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

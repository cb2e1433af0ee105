package topo

import (
	"cmp"
	"slices"
	"strings"
)

// tidy derives what follows from the rest, and puts everything in order. Every reader ends with it.
func (m *Machine) tidy() *Machine {
	slices.SortFunc(m.Devices, func(a, b Device) int { return cmp.Compare(a.BusID, b.BusID) })
	m.inheritNodes()
	m.listClasses()
	m.listCPUs()
	m.findPackages()
	slices.SortStableFunc(m.NICs, func(a, b NIC) int {
		return cmp.Or(cmp.Compare(a.BusID, b.BusID), cmp.Compare(a.NUMA, b.NUMA), a.Port-b.Port, cmp.Compare(a.Name, b.Name))
	})
	m.bundleLinks()
	if m.Version == 0 {
		m.Version = ncclVersion
		if m.Vendor() == AMD {
			m.Version = rcclVersion
		}
	}
	return m
}

// inheritNodes puts all that is below one switch on one NUMA node.
func (m *Machine) inheritNodes() {
	for i, device := range m.Devices {
		path := m.ancestry(device.BusID)
		m.Devices[i].NUMA = path[len(path)-1].NUMA
	}
	for i, nic := range m.NICs {
		if device, found := m.Device(nic.BusID); found {
			m.NICs[i].NUMA = device.NUMA
		}
	}
}

// listClasses lists the GPUs and NICs that are known only by their PCI class.
func (m *Machine) listClasses() {
	for _, d := range m.Devices {
		switch {
		case isGPUClass(d.Class) && m.GPUAt(d.BusID) < 0:
			m.GPUs = append(m.GPUs, GPU{BusID: d.BusID})
		case isNICClass(d.Class) && !slices.ContainsFunc(m.NICs, func(n NIC) bool { return n.BusID == d.BusID }):
			m.NICs = append(m.NICs, NIC{BusID: d.BusID, NUMA: d.NUMA})
		}
	}
}

func (m *Machine) listCPUs() {
	for _, d := range m.Devices {
		m.addCPU(CPU{NUMA: d.NUMA})
	}
	for _, nic := range m.NICs {
		m.addCPU(CPU{NUMA: nic.NUMA})
	}
	slices.SortFunc(m.CPUs, func(a, b CPU) int { return a.NUMA - b.NUMA })
}

// addCPU only fills in the blanks of a node that is listed already.
func (m *Machine) addCPU(cpu CPU) {
	i := slices.IndexFunc(m.CPUs, func(c CPU) bool { return c.NUMA == cpu.NUMA })
	if i < 0 {
		m.CPUs = append(m.CPUs, cpu)
		return
	}
	c := m.CPUs[i]
	m.CPUs[i] = CPU{
		c.NUMA, cmp.Or(c.Affinity, cpu.Affinity), cmp.Or(c.Arch, cpu.Arch), cmp.Or(c.Vendor, cpu.Vendor),
		cmp.Or(c.Family, cpu.Family), cmp.Or(c.Model, cpu.Model),
	}
}

func (m *Machine) findPackages() {
	numbers, partitions := map[string]int{}, map[int]int{}
	for i := range m.GPUs {
		g := &m.GPUs[i]
		slot := g.BusID
		if g.Partition = 0; partitionable(g.Arch) {
			slot, g.Partition = splitFunction(g.BusID)
		}
		if _, known := numbers[slot]; !known {
			numbers[slot] = len(numbers)
		}
		g.Package = numbers[slot]
		partitions[g.Package] = max(partitions[g.Package], g.Partition+1)
	}
	for i, g := range m.GPUs {
		if g.ComputeMode == "" && partitionable(g.Arch) {
			m.GPUs[i].ComputeMode = modeOf(partitions[g.Package], g.Units)
		}
	}
}

func partitionable(arch string) bool {
	return strings.HasPrefix(arch, "gfx94") || strings.HasPrefix(arch, "gfx95")
}

// mostUnitsPerDie is the most compute units of a CPX partition, which identifies one even where a container hides the
// others.
const mostUnitsPerDie = 38

func modeOf(partitions, units int) string {
	modes := []string{"SPX", "DPX", "TPX", "QPX"}
	if partitions > len(modes) || units > 0 && units <= mostUnitsPerDie {
		return CPX
	}
	return modes[partitions-1]
}

// bundleLinks counts parallel links as one. It drops those from a GPU to itself, which virtual machines report.
func (m *Machine) bundleLinks() {
	slices.SortFunc(m.Links, compareEnds)
	var bundles []Link
	for _, link := range m.Links {
		switch last := len(bundles) - 1; {
		case link.From == link.To || link.Count == 0:
		case last >= 0 && compareEnds(bundles[last], link) == 0:
			bundles[last].Count = min(bundles[last].Count+link.Count, maxLinkCount)
			bundles[last].ToSwitch = bundles[last].ToSwitch || link.ToSwitch
		default:
			bundles = append(bundles, link)
		}
	}
	m.Links = bundles
}

func compareEnds(a, b Link) int {
	return cmp.Or(cmp.Compare(a.From, b.From), cmp.Compare(a.To, b.To), cmp.Compare(a.Kind, b.Kind))
}

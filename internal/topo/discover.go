package topo

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
)

// SysfsRoot is where Linux shows the machine.
const SysfsRoot = "/sys"

// Discover reads sysfs under root, and asks the NVML library too unless that is "". It always returns a
// machine: an error says what is missing from it.
func Discover(root, nvmlLibrary string) (*Machine, error) {
	var gpus *Machine
	var failure error
	if nvmlLibrary != "" {
		if gpus, failure = readNVML(nvmlLibrary); failure != nil {
			failure = fmt.Errorf("NVML does not work, so NVLinks are unknown: %w", failure)
		}
	}
	m, err := sysfsAt(root).read(gpus)
	if err != nil {
		m = new(Machine).tidy()
	}
	return m, errors.Join(failure, err)
}

// HasNVSwitch reports whether sysfs shows a switch, behind which all GPUs are equally near without asking NVML.
func HasNVSwitch(root string) bool {
	return slices.ContainsFunc(sysfsAt(root).names("bus/pci/drivers/nvidia-nvswitch"), func(name string) bool {
		_, isDevice := ParseBusID(name)
		return isDevice
	})
}

// Strangers lists the GPUs and NICs of a file that the machine lacks. Switches do not count: clouds invent them.
func (m *Machine) Strangers(found *Machine) (busIDs []string) {
	for _, d := range m.Devices {
		leaf := !slices.ContainsFunc(m.Devices, func(child Device) bool { return child.Parent == d.BusID })
		if _, exists := found.Device(d.BusID); leaf && !exists {
			busIDs = append(busIDs, d.BusID)
		}
	}
	return busIDs
}

// Over returns the discovered machine, corrected by this one from a file, which may be nil. Devices are matched by bus id.
// The file says where its devices are and how its GPUs are linked; discovery fills in the rest, and names the NICs.
func (m *Machine) Over(found *Machine) *Machine {
	if m == nil {
		return found
	}
	both := &Machine{CPUs: slices.Clone(m.CPUs), Devices: slices.Clone(m.Devices), Links: slices.Clone(m.Links)}
	for _, cpu := range found.CPUs {
		if cpu.NUMA != NoNUMA {
			both.addCPU(cpu)
		}
	}
	for i, d := range both.Devices {
		if discovered, exists := found.Device(d.BusID); exists {
			both.Devices[i].fillFrom(discovered)
		}
	}
	for _, g := range found.GPUs {
		if whole, listed := m.Device(FunctionZero(g.BusID)); listed && g.Partition > 0 {
			whole.BusID = g.BusID
			both.adopt(whole)
		}
		both.adopt(found.ancestry(g.BusID)...)
		if i := m.GPUAt(g.BusID); i >= 0 {
			g.Arch, g.Units = cmp.Or(g.Arch, m.GPUs[i].Arch), cmp.Or(g.Units, m.GPUs[i].Units)
		}
		both.GPUs = append(both.GPUs, g)
	}
	for _, g := range m.GPUs {
		if found.GPUAt(g.BusID) < 0 {
			both.GPUs = append(both.GPUs, g)
		}
	}
	stated := map[string]bool{}
	for _, link := range m.Links {
		stated[link.From] = true
	}
	both.Links = append(both.Links, slices.DeleteFunc(slices.Clone(found.Links), func(l Link) bool { return stated[l.From] })...)

	for _, nic := range found.NICs {
		both.adopt(found.ancestry(nic.BusID)...)
	}
	both.NICs = append(slices.Clone(found.NICs), slices.DeleteFunc(slices.Clone(m.NICs), func(nic NIC) bool {
		return slices.ContainsFunc(found.NICs, func(named NIC) bool {
			return named.BusID == nic.BusID && nic.BusID != "" || named.Name == nic.Name
		})
	})...)
	if both.tidy().Vendor() == 0 {
		both.Version = m.Version
	}
	return both
}

// adopt adds devices, each the child of the next, up to the first that is listed already.
func (m *Machine) adopt(path ...Device) {
	for _, d := range path {
		if d.BusID == "" || slices.ContainsFunc(m.Devices, func(known Device) bool { return known.BusID == d.BusID }) {
			return
		}
		m.Devices = append(m.Devices, d)
	}
}

// fillFrom copies the ids and the link speed that the device lacks, but not the other's place in the tree.
func (d *Device) fillFrom(other Device) {
	d.Class, d.Vendor, d.Product = cmp.Or(d.Class, other.Class), cmp.Or(d.Vendor, other.Vendor), cmp.Or(d.Product, other.Product)
	d.GTs, d.Width = cmp.Or(d.GTs, other.GTs), cmp.Or(d.Width, other.Width)
}

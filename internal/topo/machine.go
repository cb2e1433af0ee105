// Package topo describes one machine: its GPUs and NICs, the PCIe tree that holds them, and their own links.
package topo

import (
	"cmp"
	"slices"
	"strings"
)

// NoNUMA is the NUMA node of a device whose node is not known.
const NoNUMA = -1

// The PCI vendors of GPUs.
const (
	AMD    = 0x1002
	NVIDIA = 0x10de
)

// Machine is plain data in a fixed order, so equal machines are deeply equal. Zero values mean unknown.
type Machine struct {
	// Version is that of the XML format: 1 for NCCL, 2 for RCCL.
	Version int
	CPUs    []CPU    // by NUMA node
	Devices []Device // by bus id; GPUs and NICs too
	GPUs    []GPU    // in the order of their driver or file
	NICs    []NIC    // by bus id
	Links   []Link
}

// CPU is a NUMA node.
type CPU struct {
	NUMA int
	// These are kept as a topology file spells them.
	Affinity, Arch, Vendor, Family, Model string
}

// Device is a place in the PCIe tree. A switch counts once, by its upstream port.
type Device struct {
	BusID  string
	Parent string // a switch, or "" below a CPU
	NUMA   int

	Class, Vendor, Product int
	// GTs and Width are the speed in GT/s and the lanes of the link to the parent.
	GTs   float64
	Width int
}

// GPU is a device that a rank can use: a whole GPU, or one partition of it.
type GPU struct {
	// BusID has a partition's number in place of the function.
	BusID string
	// Package is the same for the partitions of one PCI device, and counts from 0.
	Package, Partition int

	Name  string
	Arch  string // such as gfx942 or sm_90
	Units int    // compute units, on AMD
	// ComputeMode is SPX, DPX, TPX, QPX or CPX, and MemoryMode such as NPS1 or NPS4.
	ComputeMode, MemoryMode string
}

// NIC is one port of a network adapter.
type NIC struct {
	Name  string // such as mlx5_0 or eth0; "" in a partial file
	BusID string // "" if it is not on PCI
	NUMA  int
	Port  int // from 1 on an RDMA adapter; else 0
	Mbps  int
	// Interface is the name that sockets know it by.
	Interface string
	Down      bool
}

// Kind is a type of link.
type Kind string

// The kinds of link.
const (
	XGMI   Kind = "xgmi"
	NVLink Kind = "nvlink"
	PCIe   Kind = "pcie"
)

// Link is a bundle of xGMI links or NVLinks, in one direction.
type Link struct {
	Kind     Kind
	From, To string // bus ids
	Count    int
	// ToSwitch says that To is an NVSwitch, which need not be among the devices.
	ToSwitch bool
}

// CPX is the mode in which each compute die is a GPU of its own.
const CPX = "CPX"

// partitionsPerDie is an assumption: sysfs does not show I/O dies.
const partitionsPerDie = 2

// Die returns which I/O die of its package a CPX partition is assumed to be on. It is 0 in other modes.
func (g GPU) Die() int {
	if g.ComputeMode != CPX {
		return 0
	}
	return g.Partition / partitionsPerDie
}

// Device finds a device. One that the machine lacks has no parent and no NUMA node.
func (m *Machine) Device(busID string) (Device, bool) {
	i, found := slices.BinarySearchFunc(m.Devices, busID, func(d Device, id string) int { return cmp.Compare(d.BusID, id) })
	if !found {
		return Device{BusID: busID, NUMA: NoNUMA}, false
	}
	return m.Devices[i], true
}

// GPUAt returns the index of the GPU with that bus id, or -1.
func (m *Machine) GPUAt(busID string) int {
	return slices.IndexFunc(m.GPUs, func(g GPU) bool { return g.BusID == busID })
}

// Packages returns the number of packages.
func (m *Machine) Packages() (count int) {
	for _, g := range m.GPUs {
		count = max(count, g.Package+1)
	}
	return count
}

// Vendor returns the maker of the GPUs: AMD, NVIDIA, or 0 if nothing says.
func (m *Machine) Vendor() int {
	for _, g := range m.GPUs {
		switch device, _ := m.Device(g.BusID); {
		case strings.HasPrefix(g.Arch, "gfx") || device.Vendor == AMD:
			return AMD
		case strings.HasPrefix(g.Arch, "sm_") || device.Vendor == NVIDIA:
			return NVIDIA
		}
	}
	return 0
}

// ComputeMode returns the mode of the GPUs, or "" if they have none or differ.
func (m *Machine) ComputeMode() string {
	if len(m.GPUs) == 0 || slices.ContainsFunc(m.GPUs, func(g GPU) bool { return g.ComputeMode != m.GPUs[0].ComputeMode }) {
		return ""
	}
	return m.GPUs[0].ComputeMode
}

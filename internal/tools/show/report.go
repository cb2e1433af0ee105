// Package show describes a machine for people: as a matrix of links, as JSON, and as a drawing.
package show

import (
	"fmt"
	"slices"

	"github.com/shoal/shoal/internal/topo"
)

// Report is a machine in the form that --json prints.
type Report struct {
	Source   string   `json:"source"`
	GPUs     []GPU    `json:"gpus"`
	NICs     []NIC    `json:"nics"`
	Switches []Place  `json:"switches"`
	Unknown  []Place  `json:"unknown_devices"`
	Links    []Link   `json:"links"`
	Notes    []string `json:"notes"`

	machine *topo.Machine
	ways    [][]topo.Connection
	// packages lists the indices of each package's GPUs.
	packages [][]int
}

// Place is where a device is.
type Place struct {
	BusID string `json:"bus_id"`
	NUMA  int    `json:"numa"` // -1 if unknown
}

// GPU is a whole GPU or a partition.
type GPU struct {
	Index int `json:"index"`
	Place
	Name        string `json:"name,omitempty"`
	Arch        string `json:"arch,omitempty"`
	Units       int    `json:"compute_units,omitempty"`
	Package     int    `json:"package"`
	Partition   int    `json:"partition"`
	Die         *int   `json:"assumed_io_die,omitempty"`
	ComputeMode string `json:"compute_mode,omitempty"`
	MemoryMode  string `json:"memory_mode,omitempty"`
	NIC         *int   `json:"nic,omitempty"` // the index of the nearest
}

// NIC is one port.
type NIC struct {
	Index int `json:"index"`
	Place
	Name      string  `json:"name,omitempty"`
	Port      int     `json:"port,omitempty"`
	Interface string  `json:"interface,omitempty"`
	GBps      float64 `json:"gb_per_s"`
	Down      bool    `json:"down,omitempty"`
}

// Link is an xGMI or NVLink bundle in one direction, or the PCIe link from a device to its switch or CPU.
type Link struct {
	Kind      topo.Kind `json:"kind"`
	From      string    `json:"from"`
	To        string    `json:"to"`
	Count     int       `json:"count,omitempty"`
	GBps      float64   `json:"gb_per_s"`
	InPackage bool      `json:"in_package,omitempty"`
	ToSwitch  bool      `json:"to_nvswitch,omitempty"`
}

// New describes a machine. The source says where it was read.
func New(m *topo.Machine, source string) *Report {
	r := &Report{
		Source: source, GPUs: []GPU{}, NICs: []NIC{}, Switches: []Place{}, Unknown: []Place{}, Links: []Link{}, Notes: []string{},
		machine: m, ways: m.Connections(), packages: make([][]int, m.Packages()),
	}
	for i, nic := range m.AssignNICs(nil) {
		r.addGPU(i, nic)
	}
	for i, nic := range m.NICs {
		r.NICs = append(r.NICs, NIC{i, Place{nic.BusID, nic.NUMA}, nic.Name, nic.Port, nic.Interface, m.NICGBps(nic), nic.Down})
	}
	for _, link := range m.Links {
		from, to := m.GPUs[m.GPUAt(link.From)], m.GPUAt(link.To)
		l := Link{link.Kind, link.From, link.To, link.Count, float64(link.Count) * from.LinkGBps(link.Kind), false, link.ToSwitch}
		if to >= 0 && m.GPUs[to].Package == from.Package {
			l.InPackage, l.GBps = true, r.ways[m.GPUAt(link.From)][to].GBps
		}
		r.Links = append(r.Links, l)
	}
	for _, d := range m.Devices {
		r.addDevice(d)
	}
	r.addNotes()
	return r
}

func (r *Report) addGPU(index, nic int) {
	g := r.machine.GPUs[index]
	device, _ := r.machine.Device(g.BusID)
	gpu := GPU{index, Place{g.BusID, device.NUMA}, g.Name, g.Arch, g.Units, g.Package, g.Partition, nil, g.ComputeMode, g.MemoryMode, nil}
	if g.ComputeMode == topo.CPX {
		gpu.Die = new(g.Die())
	}
	if nic >= 0 {
		gpu.NIC = &nic
	}
	r.GPUs, r.packages[g.Package] = append(r.GPUs, gpu), append(r.packages[g.Package], index)
}

func (r *Report) addDevice(d topo.Device) {
	m, parent := r.machine, d.Parent
	if parent == "" {
		parent = fmt.Sprint("numa", d.NUMA)
	}
	r.Links = append(r.Links, Link{Kind: topo.PCIe, From: d.BusID, To: parent, GBps: d.GBps()})
	switch {
	case m.GPUAt(d.BusID) >= 0 || slices.ContainsFunc(m.NICs, func(nic topo.NIC) bool { return nic.BusID == d.BusID }):
	case d.Class != 0 || slices.ContainsFunc(m.Devices, func(child topo.Device) bool { return child.Parent == d.BusID }):
		r.Switches = append(r.Switches, Place{d.BusID, d.NUMA})
	default:
		r.Unknown = append(r.Unknown, Place{d.BusID, d.NUMA})
	}
}

func (r *Report) addNotes() {
	note := func(applies bool, format string, args ...any) {
		if applies {
			r.Notes = append(r.Notes, fmt.Sprintf(format, args...))
		}
	}
	anyGPU := func(has func(GPU) bool) bool { return slices.ContainsFunc(r.GPUs, has) }
	note(anyGPU(func(g GPU) bool { return g.Die != nil }),
		"I/O dies are assumed: sysfs does not show them, so each is taken to hold two consecutive partitions.")
	note(len(r.packages) < len(r.GPUs), "All partitions of two packages share the one xGMI link between them.")
	most := 0
	for _, gpus := range r.packages {
		most = max(most, len(gpus))
	}
	for number, gpus := range r.packages {
		note(len(gpus) < most, "Package %d shows %d partitions where others show %d.", number, len(gpus), most)
	}
	note(anyGPU(func(g GPU) bool { return g.Arch == "" }),
		"Some GPUs are known only by their place on PCIe. They may have xGMI or NVLink too: their driver would tell.")
	note(len(r.Unknown) > 0, "%d devices have no class, so only discovery on their machine can tell GPUs from NICs.", len(r.Unknown))
	for i, nic := range r.machine.NICs {
		note(float64(nic.Mbps)/8000 > 2*r.NICs[i].GBps, "%s claims %d Mbit/s, far more than its PCIe link carries.", r.NICs[i].label(), nic.Mbps)
	}
}

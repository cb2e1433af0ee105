package topo

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/shoal/shoal/internal/textfile"
)

// maxAttributeBytes is the largest page of memory, which is all that the kernel gives an attribute.
const maxAttributeBytes = 64 << 10

// ReadAttribute returns the text of a file of sysfs, or of a copy of it.
func ReadAttribute(path string) (string, error) { return textfile.Read(path, maxAttributeBytes) }

// sysfs is the root of a tree like /sys. What it lacks reads as empty.
type sysfs struct {
	root      string
	oversized error // names the first file that was too large to be an attribute
}

func sysfsAt(root string) *sysfs { return &sysfs{root: root} }

func (s *sysfs) path(parts ...string) string { return filepath.Join(s.root, filepath.Join(parts...)) }

// names lists a folder.
func (s *sysfs) names(parts ...string) (names []string) {
	entries, _ := os.ReadDir(s.path(parts...))
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

func (s *sysfs) text(parts ...string) string {
	text, err := ReadAttribute(s.path(parts...))
	if s.oversized == nil && errors.Is(err, textfile.ErrTooLarge) {
		s.oversized = err
	}
	return strings.TrimSpace(text)
}

const pciFolder = "bus/pci/devices"

func (s *sysfs) pciHex(busID, file string) int {
	value, _ := parseHex(s.text(pciFolder, busID, file))
	return value
}

// busIDs returns the PCI devices on the way to the folder that a link names, from the root port down.
func (s *sysfs) busIDs(parts ...string) (busIDs []string) {
	target, _ := filepath.EvalSymlinks(s.path(parts...))
	for name := range strings.SplitSeq(target, "/") {
		if busID, valid := ParseBusID(name); valid {
			busIDs = append(busIDs, busID)
		} else if strings.HasPrefix(name, "pci") { // a domain inside another
			busIDs = nil
		}
	}
	return busIDs
}

// ReadSysfs reads a root such as /sys. NVLinks are not there, and an NVIDIA GPU is only a place in the tree.
func ReadSysfs(root string) (*Machine, error) { return sysfsAt(root).read(nil) }

// read takes the GPUs from gpus if that has any, because a container's sysfs shows those of others too.
func (s *sysfs) read(gpus *Machine) (m *Machine, err error) {
	switch {
	case gpus != nil && len(gpus.GPUs) > 0:
		m = gpus
	case len(s.names(kfdFolder, "nodes")) > 0:
		if m, err = readKFD(s.path(kfdFolder)); err != nil {
			return nil, err
		}
	default:
		m = &Machine{}
	}
	if len(m.GPUs) == 0 {
		m = s.plainGPUs()
	}
	reported := m.Devices
	m.Devices = nil
	for i, device := range reported {
		s.addDevice(m, device)
		if g := &m.GPUs[i]; partitionable(g.Arch) {
			folder := filepath.Join(pciFolder, FunctionZero(g.BusID))
			g.ComputeMode = cmp.Or(strings.ToUpper(s.text(folder, "current_compute_partition")), g.ComputeMode)
			g.MemoryMode = strings.ToUpper(s.text(folder, "current_memory_partition"))
		}
	}
	s.addNICs(m)
	s.addCPUs(m)
	if s.oversized != nil {
		return nil, s.oversized
	}
	return m.tidy(), nil
}

// plainGPUs finds GPUs without their driver's help. The vendor rules out a server's console adapter.
func (s *sysfs) plainGPUs() *Machine {
	m := &Machine{}
	for _, name := range s.names(pciFolder) {
		busID, valid := ParseBusID(name)
		if valid && isGPUClass(s.pciHex(busID, "class")) && slices.Contains([]int{AMD, NVIDIA}, s.pciHex(busID, "vendor")) {
			m.GPUs, m.Devices = append(m.GPUs, GPU{BusID: busID}), append(m.Devices, Device{BusID: busID, NUMA: NoNUMA})
		}
	}
	return m
}

// addDevice adds a device and the switches above it. What sysfs says replaces what a driver reported.
func (s *sysfs) addDevice(m *Machine, reported Device) {
	chain := s.busIDs(pciFolder, reported.BusID)
	if chain == nil {
		chain = s.busIDs(pciFolder, FunctionZero(reported.BusID))
	}
	if chain == nil {
		chain = []string{reported.BusID}
	}
	numa := reported.NUMA
	if node, err := strconv.Atoi(s.text(pciFolder, chain[len(chain)-1], "numa_node")); err == nil && node >= 0 {
		numa = node
	}
	// Above each device is the port that it is plugged into, and above that the switch.
	for at := len(chain) - 1; at >= 0; at -= 2 {
		d := s.device(chain[at], chain[max(at-1, 0)])
		if d.NUMA = numa; at >= 2 {
			d.Parent = chain[at-2]
		}
		if at == len(chain)-1 {
			d.BusID = reported.BusID
			d.fillFrom(reported)
		}
		m.adopt(d)
	}
}

// device reads a PCI device. Its link gets the highest speed that both ends support, because an idle link reports a lower
// one.
func (s *sysfs) device(busID, port string) Device {
	d := Device{BusID: busID, Class: s.pciHex(busID, "class"), Vendor: s.pciHex(busID, "vendor"), Product: s.pciHex(busID, "device")}
	for _, end := range []string{busID, port} {
		if speed, _ := parseGTs(s.text(pciFolder, end, "max_link_speed")); speed > 0 {
			d.GTs = min(speed, cmp.Or(d.GTs, speed))
		}
		if width, _ := strconv.Atoi(s.text(pciFolder, end, "max_link_width")); width > 0 && width <= 32 {
			d.Width = min(width, cmp.Or(d.Width, width))
		}
	}
	return d
}

func (s *sysfs) addNICs(m *Machine) {
	add := func(nic NIC, class string) {
		if chain := s.busIDs(class, nic.Name, "device"); chain != nil {
			nic.BusID = chain[len(chain)-1]
			s.addDevice(m, Device{BusID: nic.BusID, NUMA: NoNUMA})
		}
		nic.NUMA = NoNUMA
		m.NICs = append(m.NICs, nic)
	}
	const rdma, sockets = "class/infiniband", "class/net"
	for _, name := range s.names(rdma) {
		interfaces := s.names(rdma, name, "device/net")
		for i, port := range s.names(rdma, name, "ports") {
			nic := NIC{Name: name}
			nic.Port, _ = strconv.Atoi(port)
			rate, _, _ := strings.Cut(s.text(rdma, name, "ports", port, "rate"), " ")
			gbps, _ := strconv.ParseFloat(rate, 64)
			state := s.text(rdma, name, "ports", port, "state")
			nic.Mbps, nic.Down = int(gbps*1000), state != "" && !strings.Contains(state, "ACTIVE")
			if i < len(interfaces) {
				nic.Interface = interfaces[i]
			}
			add(nic, rdma)
		}
	}
	for _, name := range s.names(sockets) {
		virtual := s.names(sockets, name, "device") == nil
		if !virtual && !slices.ContainsFunc(m.NICs, func(nic NIC) bool { return nic.Interface == name }) {
			mbps, _ := strconv.Atoi(s.text(sockets, name, "speed"))
			add(NIC{Name: name, Interface: name, Mbps: max(0, mbps), Down: s.text(sockets, name, "operstate") == "down"}, sockets)
		}
	}
}

func (s *sysfs) addCPUs(m *Machine) {
	const nodes = "devices/system/node"
	for _, name := range s.names(nodes) {
		number, err := strconv.Atoi(strings.TrimPrefix(name, "node"))
		// A node with only memory, such as a GPU's own, is no CPU.
		if affinity := s.text(nodes, name, "cpumap"); err == nil && strings.Trim(affinity, "0,") != "" {
			m.addCPU(CPU{NUMA: number, Affinity: affinity})
		}
	}
	if len(m.CPUs) != 1 {
		return
	}
	// With one node, firmware often names none.
	for i := range m.Devices {
		m.Devices[i].NUMA = m.CPUs[0].NUMA
	}
	for i := range m.NICs {
		m.NICs[i].NUMA = m.CPUs[0].NUMA
	}
}

package topo

import (
	"bytes"
	"encoding/xml"
	"fmt"
	"strconv"
	"strings"
)

// XML returns a topology file that reads back equal. What the format has no place for is in attributes that
// NCCL and RCCL ignore: name, compute_partition and memory_partition on a gpu, ifname and down on a net.
func (m *Machine) XML() []byte {
	system := newNode("system", "version", strconv.Itoa(m.Version))
	for _, c := range m.CPUs {
		cpu := system.add(newNode("cpu", "numaid", strconv.Itoa(c.NUMA), "affinity", c.Affinity, "arch", c.Arch,
			"vendor", c.Vendor, "familyid", c.Family, "modelid", c.Model))
		m.addBelow(cpu, "", c.NUMA)
	}
	var text bytes.Buffer
	system.write(&text, "")
	return text.Bytes()
}

// addBelow adds the NICs and devices of a switch or adapter, or with no bus id those of the CPU.
func (m *Machine) addBelow(parent *node, busID string, numa int) {
	adapter := newNode("nic")
	for i, nic := range m.NICs {
		if nic.BusID != busID || nic.NUMA != numa {
			continue
		}
		net := adapter.add(newNode("net", "name", nic.Name, "dev", strconv.Itoa(i), "speed", unlessZero("%d", nic.Mbps),
			"port", strconv.Itoa(nic.Port), "ifname", nic.Interface))
		if nic.Down {
			net.attributes = append(net.attributes, "down", "1")
		}
	}
	if adapter.children != nil {
		parent.add(adapter)
	}
	for _, d := range m.Devices {
		if d.Parent != busID || d.NUMA != numa {
			continue
		}
		pci := parent.add(newNode("pci", "busid", d.BusID, "class", unlessZero("0x%06x", d.Class),
			"vendor", unlessZero("0x%04x", d.Vendor), "device", unlessZero("0x%04x", d.Product),
			"link_speed", speedText(d.GTs), "link_width", unlessZero("%d", d.Width)))
		if i := m.GPUAt(d.BusID); i >= 0 {
			pci.add(m.gpuNode(i))
		}
		m.addBelow(pci, d.BusID, numa)
	}
}

func (m *Machine) gpuNode(index int) *node {
	g := m.GPUs[index]
	sm, gcn := unlessZero("%d", g.Units), g.Arch
	if capability, isNVIDIA := strings.CutPrefix(g.Arch, "sm_"); isNVIDIA {
		sm, gcn = capability, ""
	}
	gpu := newNode("gpu", "dev", strconv.Itoa(index), "sm", sm, "gcn", gcn, "name", g.Name,
		"compute_partition", g.ComputeMode, "memory_partition", g.MemoryMode)
	for _, link := range m.Links {
		if link.From != g.BusID {
			continue
		}
		class := classGPU
		if link.ToSwitch {
			class = classNVSwitch
		}
		gpu.add(newNode(string(link.Kind), "target", link.To, "count", strconv.Itoa(link.Count), "tclass", unlessZero("0x%06x", class)))
	}
	return gpu
}

func unlessZero(format string, value int) string {
	if value == 0 {
		return ""
	}
	return fmt.Sprintf(format, value)
}

// speedText keeps the ".0" of sysfs, because NCCL compares speeds as text.
func speedText(gts float64) string {
	switch gts {
	case 0:
		return ""
	case float64(int(gts)):
		return fmt.Sprintf("%.1f GT/s PCIe", gts)
	}
	return fmt.Sprintf("%g GT/s PCIe", gts)
}

// A node is an element to be written. Attributes are pairs of name and value, and empty ones are left out.
type node struct {
	name       string
	attributes []string
	children   []*node
}

func newNode(name string, attributes ...string) *node {
	return &node{name: name, attributes: attributes}
}

func (n *node) add(child *node) *node {
	n.children = append(n.children, child)
	return child
}

// write closes an empty element in its own tag, as NCCL does and encoding/xml cannot.
func (n *node) write(text *bytes.Buffer, indent string) {
	text.WriteString(indent + "<" + n.name)
	for i := 0; i < len(n.attributes); i += 2 {
		if value := n.attributes[i+1]; value != "" {
			text.WriteString(" " + n.attributes[i] + `="`)
			_ = xml.EscapeText(text, []byte(value)) // a buffer takes all
			text.WriteString(`"`)
		}
	}
	if n.children == nil {
		text.WriteString("/>\n")
		return
	}
	text.WriteString(">\n")
	for _, child := range n.children {
		child.write(text, indent+"  ")
	}
	text.WriteString(indent + "</" + n.name + ">\n")
}

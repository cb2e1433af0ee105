package topo

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/shoal/shoal/internal/textfile"
)

// kfdFolder is where the amdgpu driver describes its GPUs, below the root of sysfs.
const kfdFolder = "class/kfd/kfd/topology"

// KFD's numbers for the types of link.
const (
	kfdXGMI = 11
	// kfdHopWeight is the weight of each hop between whole GPUs. Links of partitions weigh 13 and 41.
	kfdHopWeight = 15
)

type properties map[string]uint64

func (p properties) isGPU() bool { return p["simd_count"] > 0 }

// busID relies on the driver putting a partition's number in the function's bits, or else in the top four.
func (p properties) busID() string {
	at := p["location_id"]
	return fmt.Sprintf("%04x:%02x:%02x.%x", uint32(p["domain"]), at>>8&0xff, at>>3&0x1f, at&7|at>>28&0xf)
}

func (p properties) gpu() GPU {
	version := p["gfx_target_version"]
	g := GPU{BusID: p.busID(), Units: int(p["simd_count"] / max(1, p["simd_per_cu"]) & 0x7fff)}
	if version != 0 {
		g.Arch = fmt.Sprintf("gfx%d%x%x", version/10000, version/100%100, version%100)
	}
	if partitionable(g.Arch) && p["num_xcc"] == 1 {
		g.ComputeMode = CPX
	}
	return g
}

// ReadKFD reads a copy of /sys/class/kfd/kfd/topology. It shows neither PCIe switches, NICs nor the memory mode.
func ReadKFD(dir string) (*Machine, error) {
	m, err := readKFD(dir)
	if err != nil {
		return nil, err
	}
	return m.tidy(), nil
}

// InCPX reports whether all the GPUs under a root such as /sys are in CPX mode. It reads no links, so it is quick.
func InCPX(root string) bool {
	nodes, _ := readNumbered(filepath.Join(root, kfdFolder, "nodes"))
	var m Machine
	for _, node := range nodes {
		if node.isGPU() {
			m.GPUs = append(m.GPUs, node.gpu())
		}
	}
	return m.tidy().ComputeMode() == CPX
}

func readKFD(dir string) (*Machine, error) {
	nodes, err := readNumbered(filepath.Join(dir, "nodes"))
	if err != nil {
		return nil, err
	}
	if len(nodes) == 0 {
		return nil, fmt.Errorf("%s has no nodes/N/properties: give a folder like /sys/%s", dir, kfdFolder)
	}
	m := &Machine{Version: rcclVersion}
	for _, number := range slices.Sorted(maps.Keys(nodes)) {
		node, folder := nodes[number], filepath.Join(dir, "nodes", strconv.FormatUint(number, 10))
		if node["cpu_cores_count"] > 0 {
			m.addCPU(CPU{NUMA: int(number)})
		}
		if !node.isGPU() {
			continue
		}
		if m.GPUAt(node.busID()) >= 0 {
			return nil, fmt.Errorf("%s: an earlier node is at %s too: check its domain and location_id", folder, node.busID())
		}
		links, err := readNumbered(filepath.Join(folder, "io_links"))
		if err != nil {
			return nil, err
		}
		m.addKFDNode(nodes, number, links)
	}
	return m, nil
}

func (m *Machine) addKFDNode(nodes map[uint64]properties, number uint64, links map[uint64]properties) {
	node := nodes[number]
	device := Device{
		BusID: node.busID(), NUMA: NoNUMA, Class: classAccelerator, Vendor: int(uint16(node["vendor_id"])),
		Product: int(uint16(node["device_id"])),
	}
	for _, index := range slices.Sorted(maps.Keys(links)) {
		link := links[index]
		peer, weight := nodes[link["node_to"]], link["weight"]
		switch relayed := weight > kfdHopWeight && weight%kfdHopWeight == 0; {
		case peer["cpu_cores_count"] > 0 && !peer.isGPU() && device.NUMA == NoNUMA:
			device.NUMA = int(link["node_to"])
			if link["type"] != kfdXGMI { // the driver states the product of speed and lanes, in MB/s
				device.GTs = float64(min(link["max_bandwidth"]/2000, 1024))
			}
		case peer.isGPU() && link["type"] == kfdXGMI && !relayed:
			count := uint64(1)
			if each := link["min_bandwidth"]; each > 0 {
				count = min(max(1, link["max_bandwidth"]/each), maxLinkCount)
			}
			m.Links = append(m.Links, Link{Kind: XGMI, From: device.BusID, To: peer.busID(), Count: int(count)})
		}
	}
	m.Devices, m.GPUs = append(m.Devices, device), append(m.GPUs, node.gpu())
}

// readNumbered reads dir/N/properties for every N. It passes over what is missing, or hidden from a container.
func readNumbered(dir string) (map[uint64]properties, error) {
	absent := func(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) }
	entries, err := os.ReadDir(dir)
	if err != nil && !absent(err) {
		return nil, err
	}
	all := map[uint64]properties{}
	for _, entry := range entries {
		number, err := strconv.ParseUint(entry.Name(), 10, 15)
		if err != nil {
			continue
		}
		path := filepath.Join(dir, entry.Name(), "properties")
		text, err := ReadAttribute(path)
		if absent(err) {
			continue
		} else if err != nil {
			return nil, err
		}
		if all[number], err = parseProperties(text, path); err != nil {
			return nil, err
		}
	}
	return all, nil
}

func parseProperties(text, path string) (properties, error) {
	p := properties{}
	for number, line := range textfile.Lines(text) {
		fields := strings.Fields(strings.Trim(line, "\x00"))
		if len(fields) == 0 {
			continue
		}
		value, err := strconv.ParseUint(fields[len(fields)-1], 10, 64)
		if len(fields) != 2 || err != nil {
			return nil, textfile.Errorf(path, number, "%.60q is not a name and a whole number: copy the file again", line)
		}
		p[strings.ToLower(fields[0])] = value
	}
	return p, nil
}

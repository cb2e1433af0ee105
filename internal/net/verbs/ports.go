package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/shoal/shoal/internal/config"
)

const adapterDir = "class/infiniband"

// Sysfs is where Linux describes this host's adapters.
var Sysfs = os.DirFS("/sys")

// ErrNoAdapter is in the error of a host that has no RDMA adapter at all, where TCP is no surprise.
var ErrNoAdapter = errors.New("this host has no RDMA adapter")

// Port is one port of an adapter, as Linux describes it.
type Port struct {
	Adapter string
	Number  int
	// State is such as ACTIVE or DOWN. Link is InfiniBand, Ethernet for RoCE, or another for adapters such as EFA and
	// iWARP, whose queue pairs verbs cannot connect.
	State, Link string

	sysfs fs.FS
}

// The values of Port.Link that verbs can use.
const (
	InfiniBand = "InfiniBand"
	Ethernet   = "Ethernet"
)

// String returns a name such as mlx5_0:1.
func (p Port) String() string { return p.Adapter + ":" + strconv.Itoa(p.Number) }

// Active reports whether the port can carry data.
func (p Port) Active() bool { return p.State == "ACTIVE" || p.State == "ACTIVE_DEFER" }

// read returns a file of the port's folder, or "" if it cannot be read.
func (p Port) read(name string) string {
	content, _ := fs.ReadFile(p.sysfs, path.Join(adapterDir, p.Adapter, "ports", strconv.Itoa(p.Number), name))
	return strings.TrimSpace(string(content))
}

// refreshed returns the port with its present state.
func (p Port) refreshed() Port {
	_, state, _ := strings.Cut(p.read("state"), ": ")
	p.State = cmp.Or(state, "gone")
	return p
}

// gbps returns the rate in bytes, from a text such as "400 Gb/sec (4X NDR)".
func (p Port) gbps() float64 {
	number, _, _ := strings.Cut(p.read("rate"), " ")
	gigabits, _ := strconv.ParseFloat(number, 64) // zero is unknown
	return gigabits / 8
}

func (p Port) busID() string {
	for line := range strings.Lines(p.read("../../device/uevent")) {
		if id, ok := strings.CutPrefix(line, "PCI_SLOT_NAME="); ok {
			return strings.TrimSpace(id)
		}
	}
	return ""
}

// listPorts returns all ports, in the order of their places on PCI.
func listPorts(sysfs fs.FS) (ports []Port) {
	folders, _ := fs.Glob(sysfs, adapterDir+"/*/ports/*") // the pattern is well formed
	busIDs := map[string]string{}
	for _, folder := range folders {
		number, _ := strconv.Atoi(path.Base(folder))
		p := Port{Adapter: path.Base(path.Join(folder, "../..")), Number: number, sysfs: sysfs}.refreshed()
		if p.Link = p.read("link_layer"); strings.HasSuffix(p.read("../../node_type"), "RNIC") {
			p.Link = "iWARP"
		}
		ports, busIDs[p.Adapter] = append(ports, p), p.busID()
	}
	slices.SortStableFunc(ports, func(a, b Port) int { return cmp.Compare(busIDs[a.Adapter], busIDs[b.Adapter]) })
	return ports
}

// AllowedPorts returns the active ports that the settings allow, or an error that says why there is none.
func AllowedPorts(cfg *config.Config, sysfs fs.FS) ([]Port, error) {
	all := listPorts(sysfs)
	if len(all) == 0 {
		return nil, fmt.Errorf("%w: /sys/%s is empty", ErrNoAdapter, adapterDir)
	}
	named := slices.DeleteFunc(slices.Clone(all), func(p Port) bool { return cfg.IBHCA != "" && !selects(cfg.IBHCA, p.String()) })
	if len(named) == 0 {
		return nil, fmt.Errorf("%s=%q leaves none of this host's RDMA ports %v; change or unset it", cfg.Spelling("SHOAL_IB_HCA"), cfg.IBHCA, all)
	}
	var active []Port
	var states []string
	for _, p := range named {
		if states = append(states, fmt.Sprintf("%v is %s", p, p.State)); p.Active() {
			active = append(active, p)
		}
	}
	if active == nil {
		return nil, fmt.Errorf("no RDMA port is active: %s; %s", strings.Join(states, ", "), checkPort)
	}
	return active, nil
}

// LinkOf returns the link of an adapter's first port, or "" if Linux has no RDMA adapter of that name.
func LinkOf(name string) string {
	return Port{Adapter: name, Number: 1, sysfs: Sysfs}.read("link_layer")
}

// mainLink returns the kind of port to use, since the two cannot connect. Ethernet ports beside InfiniBand are mostly
// for storage and management, and often carry no RoCE at all, so they need more than twice its rate.
func mainLink(ports []Port) string {
	rates := map[string]float64{}
	for _, p := range ports {
		rates[p.Link] += p.gbps()
	}
	if rate, present := rates[InfiniBand]; present && 2*rate >= rates[Ethernet] {
		return InfiniBand
	}
	return Ethernet
}

// ActivePorts returns the names of all of this host's active RDMA ports, whatever the settings. It loads no library.
func ActivePorts() []string {
	return Names(slices.DeleteFunc(listPorts(Sysfs), func(p Port) bool { return !p.Active() }))
}

// Ports returns the names of this host's active RDMA ports that the settings allow.
func Ports(cfg *config.Config) []string {
	ports, _ := AllowedPorts(cfg, Sysfs) // it fails only for want of any
	return Names(ports)
}

// Names returns the ports' names.
func Names(ports []Port) (names []string) {
	for _, p := range ports {
		names = append(names, p.String())
	}
	return names
}

// ChoosePorts filters names such as mlx5_0:1 by NCCL's [^][=]adapter[:port],... in which an adapter is a
// prefix unless there is the =.
func ChoosePorts(filter string, ports []string) []string {
	return slices.DeleteFunc(slices.Clone(ports), func(name string) bool { return !selects(filter, name) })
}

func selects(filter, name string) bool {
	filter, exclude := strings.CutPrefix(filter, "^")
	filter, exact := strings.CutPrefix(filter, "=")
	adapter, port, _ := strings.Cut(name, ":")
	return exclude != slices.ContainsFunc(strings.Split(filter, ","), func(entry string) bool {
		fields := strings.Split(strings.TrimSpace(entry), ":")
		named := adapter == fields[0] || !exact && fields[0] != "" && strings.HasPrefix(adapter, fields[0])
		return named && (len(fields) == 1 || fields[1] == "" || fields[1] == port)
	})
}

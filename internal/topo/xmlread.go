package topo

import (
	"cmp"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/shoal/shoal/internal/textfile"
)

// The versions of the XML format.
const (
	ncclVersion = 1
	rcclVersion = 2
)

// The limits of a file.
const (
	maxFileBytes = 8 << 20
	maxDepth     = 64
	maxHosts     = 1024
	maxDevices   = 1024
	maxLinkCount = 1024
)

// parents says where each element belongs. Other elements are skipped with all that they hold.
var parents = map[string][]string{
	"system": {""}, "cpu": {"system"}, "pci": {"cpu", "pci"}, "gpu": {"pci"}, "nic": {"pci", "cpu"}, "net": {"nic"},
	string(XGMI): {"gpu"}, string(NVLink): {"gpu"},
}

// marks are attributes that belong to one element. On an unknown element they show a misspelling.
var marks = [][2]string{{"numaid", "cpu"}, {"busid", "pci"}, {"sm", "gpu"}, {"gcn", "gpu"}}

// Host is one of those in a file. Its name says where it was read.
type Host struct {
	Name string
	*Machine
}

// ReadHosts reads a topology file of NCCL or RCCL. NCCL dumps all hosts that NVLink joins into one.
func ReadHosts(path string) ([]Host, error) {
	text, err := textfile.Read(path, maxFileBytes)
	if err != nil {
		return nil, err
	}
	return parseHosts(text, path)
}

// ReadFile returns the first host of a file. Those of one dump are built alike.
func ReadFile(path string) (*Machine, error) { return first(ReadHosts(path)) }

// ParseXML is ReadFile for decoded text. Errors begin with the name and the line.
func ParseXML(text, name string) (*Machine, error) { return first(parseHosts(text, name)) }

func first(hosts []Host, err error) (*Machine, error) {
	if err != nil {
		return nil, err
	}
	return hosts[0].Machine, nil
}

func parseHosts(text, name string) (hosts []Host, err error) {
	decoder := xml.NewDecoder(strings.NewReader(text))
	// Everything that matters is ASCII, so a declared encoding changes nothing.
	decoder.CharsetReader = func(_ string, decoded io.Reader) (io.Reader, error) { return decoded, nil }
	x := xmlReader{open: []scope{{}}}
	x.addHost()
	if err := x.read(decoder); err != nil {
		return nil, textfile.Errorf(name, x.line, "%v", err)
	}
	for number, h := range x.hosts {
		slices.SortStableFunc(h.GPUs, func(a, b GPU) int { return cmp.Compare(h.ordinals[a.BusID], h.ordinals[b.BusID]) })
		h.Version = x.version
		if hosts = append(hosts, Host{name, h.tidy()}); len(x.hosts) > 1 {
			hosts[number].Name = fmt.Sprintf("host %d (%#x) of %s", number, h.hash, name)
		}
	}
	return hosts, nil
}

type xmlReader struct {
	*xmlHost // the one being read
	hosts    []*xmlHost
	version  int
	open     []scope
	line     int
}

type xmlHost struct {
	Machine
	hash     uint64
	lines    map[string]int // of each device
	ordinals map[string]int // of each GPU
}

func (x *xmlReader) addHost() {
	x.xmlHost = &xmlHost{lines: map[string]int{}, ordinals: map[string]int{}}
	x.hosts = append(x.hosts, x.xmlHost)
}

// selectHost takes a <cpu>. One that names no host belongs to the host before it.
func (x *xmlReader) selectHost(e *element) {
	text := e.text("host_hash")
	hash, err := strconv.ParseUint(strings.TrimPrefix(strings.ToLower(text), "0x"), 16, 64)
	switch i := slices.IndexFunc(x.hosts, func(h *xmlHost) bool { return h.hash == hash }); {
	case text != "" && err != nil:
		e.failf("host_hash=%.40q must be a hexadecimal number such as 0x1f", text)
	case hash == 0:
	case i >= 0:
		x.xmlHost = x.hosts[i]
	case len(x.hosts) == maxHosts:
		e.failf("there are more hosts than the limit of %d", maxHosts)
	default:
		if x.hash != 0 {
			x.addHost()
		}
		x.hash = hash
	}
}

// scope is an open element, with the place that it and its parents state.
type scope struct {
	element, busID string
	numa           int
}

func (x *xmlReader) read(decoder *xml.Decoder) error {
	for {
		x.line, _ = decoder.InputPos()
		token, err := decoder.Token()
		switch token := token.(type) {
		case xml.StartElement:
			e := &element{name: strings.ToLower(token.Name.Local), attributes: token.Attr}
			if parents[e.name] == nil && len(x.open) > 1 {
				for _, mark := range marks {
					if e.text(mark[0]) != "" {
						return fmt.Errorf("<%.40s> is unknown, but has %s: write <%s>", e.name, mark[0], mark[1])
					}
				}
				err = decoder.Skip()
			} else if x.enter(e); e.err != nil {
				return e.err
			}
		case xml.EndElement:
			x.open = x.open[:len(x.open)-1]
		}
		if syntax, ok := errors.AsType[*xml.SyntaxError](err); ok {
			x.line = syntax.Line
			return fmt.Errorf("this is not well-formed XML: %s", syntax.Msg)
		}
		switch {
		case errors.Is(err, io.EOF) && x.version == 0:
			return errors.New("there is no <system>: give a topology file of NCCL or RCCL")
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		}
	}
}

func (x *xmlReader) enter(e *element) {
	outer := x.open[len(x.open)-1]
	at := scope{e.name, outer.busID, outer.numa}
	switch {
	case outer.element == "" && (e.name != "system" || x.version != 0):
		e.failf("found <%s>, but a topology file holds a single <system>", e.name)
	case !slices.Contains(parents[e.name], outer.element):
		e.failf("<%s> cannot be inside <%s>: move it", e.name, outer.element)
	case len(x.open) > maxDepth:
		e.failf("elements are nested deeper than the limit of %d", maxDepth)
	case max(len(x.Devices), len(x.NICs), len(x.CPUs)) > maxDevices:
		e.failf("there are more devices than the limit of %d", maxDevices)
	case e.name == "system":
		e.require("version")
		x.version = e.number("version", ncclVersion, rcclVersion)
	case e.name == "cpu":
		x.selectHost(e)
		e.require("numaid")
		at.numa = e.number("numaid", NoNUMA, math.MaxInt16)
		x.addCPU(CPU{at.numa, e.text("affinity"), e.text("arch"), e.text("vendor"), e.text("familyid"), e.text("modelid")})
	case e.name == "pci":
		at.busID = x.device(e, outer)
	case e.name == "gpu":
		x.gpu(e, at)
	case e.name == "net":
		x.NICs = append(x.NICs, NIC{
			Name: e.text("name"), BusID: at.busID, NUMA: at.numa, Port: e.number("port", 0, math.MaxInt16),
			Mbps: max(0, e.number("speed", -1, math.MaxInt32)), Interface: e.text("ifname"), Down: e.number("down", 0, 1) == 1,
		})
	case e.name != "nic":
		x.link(e, at)
	}
	x.open = append(x.open, at)
}

func (x *xmlReader) device(e *element, outer scope) (busID string) {
	d := Device{
		BusID: e.busID("busid"), Parent: outer.busID, NUMA: outer.numa, Class: e.hex("class"), Vendor: e.hex("vendor"),
		Product: e.hex("device"), Width: e.number("link_width", 0, math.MaxUint8),
	}
	var valid bool
	if d.GTs, valid = parseGTs(e.text("link_speed")); !valid {
		e.failf("link_speed=%.40q is no speed: write it as \"32.0 GT/s PCIe\"", e.text("link_speed"))
	}
	if first, repeated := x.lines[d.BusID]; repeated {
		e.failf("%s is on line %d too: keep one", d.BusID, first)
	}
	x.lines[d.BusID], x.Devices = x.line, append(x.Devices, d)
	return d.BusID
}

func (x *xmlReader) gpu(e *element, at scope) {
	if _, repeated := x.ordinals[at.busID]; repeated {
		e.failf("%s has a second <gpu>: keep one", at.busID)
	}
	x.ordinals[at.busID] = math.MaxInt
	if e.text("dev") != "" {
		x.ordinals[at.busID] = e.number("dev", -1, math.MaxInt32)
	}
	g := GPU{
		BusID: at.busID, Name: e.text("name"), Arch: gfxName(e.text("gcn")),
		ComputeMode: strings.ToUpper(e.text("compute_partition")), MemoryMode: strings.ToUpper(e.text("memory_partition")),
	}
	if sm := e.number("sm", 0, math.MaxInt16); g.Arch != "" || x.version == rcclVersion {
		g.Units = sm
	} else if sm > 0 {
		g.Arch = "sm_" + strconv.Itoa(sm)
	}
	x.GPUs = append(x.GPUs, g)
}

// gfxName reads gcn, which is a number in older files and may carry features after a colon.
func gfxName(gcn string) string {
	gcn, _, _ = strings.Cut(strings.ToLower(gcn), ":")
	switch gcn = strings.TrimSpace(gcn); {
	case gcn == "910":
		return "gfx90a"
	case gcn == "" || strings.HasPrefix(gcn, "gfx"):
		return gcn
	default:
		return "gfx" + gcn
	}
}

// anySwitch is the target that NCCL writes for an NVSwitch whose address is hidden.
const anySwitch = "fffffff:ffff:ff"

func (x *xmlReader) link(e *element, at scope) {
	e.require("count")
	class := e.hex("tclass")
	link := Link{Kind: Kind(e.name), From: at.busID, To: anySwitch, Count: e.number("count", 0, maxLinkCount), ToSwitch: true}
	if !strings.EqualFold(e.text("target"), anySwitch) {
		link.To, link.ToSwitch = e.busID("target"), class == classNVSwitch
	}
	if class != classCPU {
		x.Links = append(x.Links, link)
	}
}

package topo

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// PCI classes.
const (
	classGPU         = 0x030200
	classAccelerator = 0x120000
	classNVSwitch    = 0x068000
	classCPU         = 0x068001
)

func isGPUClass(class int) bool { return class>>16 == classGPU>>16 || class == classAccelerator }
func isNICClass(class int) bool { return class>>16 == 0x02 }

var busIDPattern = regexp.MustCompile(`^(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-9a-f])$`)

// ParseBusID returns the spelling that sysfs uses, such as 0000:1b:00.0.
func ParseBusID(text string) (string, bool) {
	parts := busIDPattern.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text)))
	if parts == nil {
		return "", false
	}
	domain, _ := strconv.ParseUint(parts[1], 16, 32) // 0 if it is left out
	return fmt.Sprintf("%04x:%s", domain, parts[2]), true
}

func splitFunction(busID string) (slot string, function int) {
	slot, digit, _ := strings.Cut(busID, ".")
	number, _ := strconv.ParseUint(digit, 16, 4)
	return slot, int(number)
}

// FunctionZero returns the PCI device that a partition belongs to.
func FunctionZero(busID string) string {
	slot, _ := splitFunction(busID)
	return slot + ".0"
}

// parseGTs reads "32.0 GT/s PCIe" and "8 GT/s". Empty and "Unknown" give 0.
func parseGTs(text string) (float64, bool) {
	text = strings.ToLower(strings.TrimSpace(text))
	if text == "" || strings.HasPrefix(text, "unknown") {
		return 0, true
	}
	number, _, found := strings.Cut(text, "gt/s")
	speed, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if !found || err != nil || !(speed >= 1 && speed <= 1024) {
		return 0, false
	}
	return speed, true
}

// GBps returns what the link to the parent carries each way. An unknown link counts as 8 GT/s and 16 lanes.
func (d Device) GBps() float64 {
	speed, dataPerGT := cmp.Or(d.GTs, 8), 0.75/8
	if speed < 8 { // 8b/10b coding
		dataPerGT = 0.6 / 8
	}
	return speed * float64(cmp.Or(d.Width, 16)) * dataPerGT
}

// ancestry returns a device, then the switches above it.
func (m *Machine) ancestry(busID string) []Device {
	device, _ := m.Device(busID)
	path := []Device{device}
	for device.Parent != "" && len(path) <= maxDepth {
		device, _ = m.Device(device.Parent)
		path = append(path, device)
	}
	return path
}

// Distance is how much of the PCIe tree lies between two devices. Less is nearer.
type Distance int

// The distances.
const (
	OneSwitch Distance = iota
	Switches
	OneNode // through a CPU
	TwoNodes
)

// String uses the names that NCCL and nvidia-smi use.
func (d Distance) String() string { return [...]string{"PIX", "PXB", "PHB", "SYS"}[d] }

// Farthest returns the distance that one of NCCL's levels allows.
func Farthest(level string) Distance {
	switch level {
	case "PIX":
		return OneSwitch
	case "PXB", "P2C", "PXN":
		return Switches
	case "PHB":
		return OneNode
	case "SYS":
		return TwoNodes
	}
	return OneSwitch - 1 // the levels of fabrics
}

// Route is a way through the PCIe tree.
type Route struct {
	Distance Distance
	// Up and Down hold the devices whose links to their parents it takes.
	Up, Down []Device
}

// GBps returns what the narrowest link carries.
func (r Route) GBps() (least float64) {
	for _, device := range slices.Concat(r.Up, r.Down) {
		least = min(cmp.Or(least, device.GBps()), device.GBps())
	}
	return least
}

// Route finds the way between two devices.
func (m *Machine) Route(from, to string) Route { return routeBetween(m.ancestry(from), m.ancestry(to)) }

// RouteToNIC finds the way from a device to a NIC, which may be on no bus.
func (m *Machine) RouteToNIC(from string, nic NIC) Route {
	if nic.BusID == "" {
		return routeBetween(m.ancestry(from), []Device{{NUMA: nic.NUMA}})
	}
	return m.Route(from, nic.BusID)
}

func routeBetween(up, down []Device) Route {
	route := Route{Distance: OneNode}
	if a, b := up[0].NUMA, down[0].NUMA; a != b && a != NoNUMA && b != NoNUMA {
		route.Distance = TwoNodes
	}
	for len(up) > 0 && len(down) > 0 && up[len(up)-1].BusID == down[len(down)-1].BusID {
		up, down, route.Distance = up[:len(up)-1], down[:len(down)-1], Switches
	}
	if route.Distance == Switches && len(up)+len(down) <= 2 {
		route.Distance = OneSwitch
	}
	route.Up, route.Down = up, down
	return route
}

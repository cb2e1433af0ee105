package topo

import (
	"fmt"
	"slices"
	"strings"
)

// model is a host of 8 GPUs on two sockets, each GPU with an RDMA adapter under its PCIe switch.
type model struct {
	name string
	gpu  GPU
	// links is the number of links from a GPU to each other one, or to the NVSwitches.
	links   int
	gts     float64
	nicGbps int
	cpx     bool
}

var (
	mi300x = GPU{Name: "AMD Instinct MI300X", Arch: "gfx942", Units: 304}
	models = []model{
		{"mi300x", mi300x, 1, 32, 400, false},
		{"mi300x-cpx", mi300x, 1, 32, 400, true},
		{"mi355x", GPU{Name: "AMD Instinct MI355X", Arch: "gfx950", Units: 256}, 1, 32, 400, false},
		{"a100", GPU{Name: "NVIDIA A100", Arch: "sm_80"}, 12, 16, 200, false},
		{"h100", GPU{Name: "NVIDIA H100", Arch: "sm_90"}, 18, 32, 400, false},
		{"b200", GPU{Name: "NVIDIA B200", Arch: "sm_100"}, 18, 32, 400, false},
		{"l40s", GPU{Name: "NVIDIA L40S", Arch: "sm_89"}, 0, 16, 200, false},
	}
)

// BuiltInNames lists the machines that BuiltIn knows.
func BuiltInNames() string {
	var names []string
	for _, m := range models {
		names = append(names, m.name)
	}
	return strings.Join(names, ", ")
}

// BuiltIn returns a usual host of 8 GPUs of one kind. Its bus ids are made up.
func BuiltIn(name string) (*Machine, error) {
	i := slices.IndexFunc(models, func(m model) bool { return strings.EqualFold(m.name, name) })
	if i < 0 {
		return nil, fmt.Errorf("there is no built-in machine %.40q: name one of %s", name, BuiltInNames())
	}
	if models[i].cpx {
		return models[i].build().AsCPX()
	}
	return models[i].build(), nil
}

func (d model) build() *Machine {
	const gpus, classBridge, classInfiniBand = 8, 0x060400, 0x020700
	busID := func(gpu, place int) string { return fmt.Sprintf("0000:%x%x:00.0", gpu+1, place) }
	m := &Machine{}
	for i := range gpus {
		bridge, gpu, nic := busID(i, 0), d.gpu, NIC{Name: fmt.Sprint("mlx5_", i), BusID: busID(i, 2), Port: 1, Mbps: 1000 * d.nicGbps}
		gpu.BusID = busID(i, 1)
		numa := 2 * i / gpus
		m.Devices = append(m.Devices, Device{BusID: bridge, NUMA: numa, Class: classBridge, GTs: d.gts, Width: 16},
			Device{BusID: gpu.BusID, Parent: bridge, Class: classGPU, GTs: d.gts, Width: 16},
			Device{BusID: nic.BusID, Parent: bridge, Class: classInfiniBand, GTs: d.gts, Width: 16})
		m.GPUs, m.NICs = append(m.GPUs, gpu), append(m.NICs, nic)
		if !partitionable(gpu.Arch) {
			m.Links = append(m.Links, Link{Kind: NVLink, From: gpu.BusID, To: anySwitch, Count: d.links, ToSwitch: true})
			continue
		}
		for peer := range gpus {
			m.Links = append(m.Links, Link{Kind: XGMI, From: gpu.BusID, To: busID(peer, 1), Count: d.links})
		}
	}
	return m.tidy()
}

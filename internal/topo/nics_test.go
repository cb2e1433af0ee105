package topo

import (
	"slices"
	"testing"
)

func TestProcessesSpreadOverTheNICsOfTheirNode(t *testing.T) {
	m := (&Machine{
		CPUs: []CPU{{NUMA: 0, Affinity: "00000000,0000000f"}, {NUMA: 1, Affinity: "00000001,000000f0"}, {NUMA: 2, Affinity: "f00"}},
		Devices: []Device{
			{BusID: "0000:01:00.0", NUMA: 0}, {BusID: "0000:02:00.0", NUMA: 0}, {BusID: "0000:81:00.0", NUMA: 1}, {BusID: "0000:82:00.0", NUMA: 1},
		},
	}).WithNICs([]NIC{
		{Name: "a", BusID: "0000:01:00.0", Mbps: 100_000}, {Name: "management", BusID: "0000:02:00.0", Mbps: 10_000},
		{Name: "b", BusID: "0000:81:00.0", Mbps: 100_000}, {Name: "c", BusID: "0000:82:00.0", Mbps: 100_000},
	})
	for name, c := range map[string]struct {
		affinities [][]int
		want       []int
	}{
		"bound":                {[][]int{{0}, {1, 2}, {4}, {32}, {5}}, []int{0, 0, 2, 3, 2}},
		"unbound":              {slices.Repeat([][]int{{0, 4}}, 4), []int{0, 2, 3, 0}},
		"a node without a NIC": {[][]int{{0}, {8}, {9}}, []int{0, 2, 3}},
	} {
		var got []int
		for rank := range c.affinities {
			got = append(got, m.NICForProcess(c.affinities[:rank+1]))
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestSlowerNICsAreLeftToStorageAndManagement(t *testing.T) {
	m := (&Machine{
		GPUs:    []GPU{{BusID: "0000:80:00.0"}},
		Devices: []Device{{BusID: "0000:01:00.0", GTs: 32}, {BusID: "0000:80:00.0", NUMA: 1}, {BusID: "0000:81:00.0", NUMA: 1}},
	}).WithNICs([]NIC{
		{Name: "management", BusID: "0000:81:00.0", Mbps: 100_000}, {Name: "storage", Mbps: 200_000}, {Name: "fast", BusID: "0000:01:00.0", Mbps: 400_000},
	})
	for ranks := 1; ranks <= 3; ranks++ {
		if got := m.NICs[m.NICForProcess(make([][]int, ranks))].Name; got != "fast" {
			t.Errorf("process %d has the NIC for %s", ranks, got)
		}
	}
	if got := m.NICs[m.AssignNICs(func(nic NIC) bool { return nic.Name != "storage" })[0]].Name; got != "fast" {
		t.Errorf("the GPU has the NIC for %s", got)
	}
}

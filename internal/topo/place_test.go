package topo_test

import (
	"reflect"
	"slices"
	"testing"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/topo"
	"github.com/shoal/shoal/internal/topo/topotest"
)

func TestPlacementsOfRealMachines(t *testing.T) {
	place := func(name string, gpus ...int) (*topo.Machine, *plan.Placement) {
		m, err := topo.ReadFile(topotest.Shared(t, "topology/"+name+".xml"))
		if err != nil {
			t.Fatal(err)
		}
		return m, m.Place(gpus)
	}
	eight := []int{0, 1, 2, 3, 4, 5, 6, 7}
	for _, even := range []string{"mi300x-8gpu-8nic", "h100-oci-full"} {
		if _, p := place(even, eight...); p != nil {
			t.Errorf("%s: got %+v", even, p)
		}
	}
	if _, p := place("mi300x-16gpu-two-meshes", 0, 8, 1, 9); p == nil || !slices.Equal(p.Groups, []int{0, 1, 0, 1}) || p.Dies != nil {
		t.Errorf("two meshes: got %+v", p)
	}
	// Over PCIe alone, a ring finishes a switch before it leaves it, and a node too.
	gpus := []int{0, 4, 2, 6, 1, 5, 3, 7}
	m, p := place("a100-aws-p4d-partial", gpus...)
	for _, ring := range p.Rings {
		var hops [topo.TwoNodes + 1]int
		for i, rank := range ring {
			hops[m.Connections()[gpus[rank]][gpus[ring[(i+1)%len(ring)]]].Distance]++
		}
		if hops != [...]int{topo.OneSwitch: 4, topo.OneNode: 2, topo.TwoNodes: 2} {
			t.Errorf("the ring %v has these hops by distance: %v", ring, hops)
		}
	}
}

func TestPartitionsAreGroupedByPackageAndDie(t *testing.T) {
	whole, err := topo.ParseXML(topotest.MI300X(2, 1), "made up")
	if err != nil {
		t.Fatal(err)
	}
	m, err := whole.AsCPX()
	if err != nil {
		t.Fatal(err)
	}
	readBack(t, m)
	want := &plan.Placement{Groups: []int{0, 0, 0, 1, 1}, Dies: []int{0, 0, 1, 0, 3}, GBps: 48}
	if got := m.Place([]int{0, 1, 2, 9, 15}); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v", got)
	}
	if got := m.Place([]int{0, 1, 2, 3}); got != nil {
		t.Errorf("one package gave %+v", got)
	}
	joined := topo.Join(7, [][]int{{0}, {1, 2, 3, 5, 6}}, []*plan.Placement{nil, want})
	if !slices.Equal(joined.Groups, []int{0, 0, 0, 0, 0, 1, 1}) || !slices.Equal(joined.Dies, []int{0, 0, 0, 1, 0, 0, 3}) {
		t.Errorf("on two hosts: %+v", joined)
	}
}

package topo_test

import (
	"reflect"
	"slices"
	"testing"

	"github.com/shoal/shoal/internal/topo"
	"github.com/shoal/shoal/internal/topo/topotest"
)

func readBack(t *testing.T, m *topo.Machine) {
	t.Helper()
	again, err := topo.ParseXML(string(m.XML()), "dump")
	if err != nil {
		t.Fatalf("%v in\n%s", err, m.XML())
	}
	if !reflect.DeepEqual(m, again) {
		t.Fatalf("dumped\n%+v\nread back\n%+v", m, again)
	}
}

type summary struct {
	gpus, packages, nics, nodes, links int
	arch, mode                         string
	// The way from the first GPU to the second and to the last.
	second, last topo.Kind
}

func summarize(m *topo.Machine) summary {
	s := summary{gpus: len(m.GPUs), packages: m.Packages(), nics: len(m.NICs), nodes: len(m.CPUs), links: len(m.Links), mode: m.ComputeMode()}
	if ways := m.Connections(); len(ways) > 1 {
		s.arch, s.second, s.last = m.GPUs[0].Arch, ways[0][1].Kind, ways[0][len(ways)-1].Kind
	}
	return s
}

func TestRealFiles(t *testing.T) {
	for name, want := range map[string]summary{
		"a100-aws-p4d-partial":    {8, 8, 4, 2, 0, "", "", topo.PCIe, topo.PCIe},
		"a100-azure-ncv4":         {4, 4, 1, 4, 0, "sm_80", "", topo.PCIe, topo.PCIe},
		"aws-g5-busid-only":       {nodes: 2},
		"h100-azure-ndv5-partial": {8, 8, 8, 2, 0, "", "", topo.PCIe, topo.PCIe},
		"h100-oci-full":           {8, 8, 16, 2, 32, "sm_90", "", topo.NVLink, topo.NVLink},
		"mi250x-8gcd-4nic":        {8, 8, 4, 4, 24, "gfx90a", "", topo.XGMI, topo.PCIe},
		"mi300a-4gpu-4nic":        {4, 4, 4, 4, 12, "gfx942", "SPX", topo.XGMI, topo.XGMI},
		"mi300x-16gpu-two-meshes": {16, 16, 1, 2, 112, "gfx942", "SPX", topo.XGMI, topo.PCIe},
		"mi300x-8gpu-8nic":        {8, 8, 8, 2, 56, "gfx942", "SPX", topo.XGMI, topo.XGMI},
		"mi350-8gpu-8nic":         {8, 8, 8, 2, 56, "gfx950", "SPX", topo.XGMI, topo.XGMI},
	} {
		t.Run(name, func(t *testing.T) {
			m, err := topo.ReadFile(topotest.Shared(t, "topology/"+name+".xml"))
			if err != nil {
				t.Fatal(err)
			}
			if got := summarize(m); got != want {
				t.Errorf("got %+v, want %+v", got, want)
			}
			readBack(t, m)
		})
	}
}

func TestRealKFD(t *testing.T) {
	for name, want := range map[string]summary{
		"kfd-mi300x-cpx":      {63, 8, 0, 2, 3906, "gfx942", topo.CPX, topo.XGMI, topo.XGMI},
		"kfd-mi210-two-hives": {8, 8, 0, 2, 24, "gfx90a", "", topo.XGMI, topo.PCIe},
	} {
		t.Run(name, func(t *testing.T) {
			tree := topotest.NewTree(t)
			tree.Unpack(name)
			m, err := topo.ReadKFD(tree.KFD())
			if err != nil {
				t.Fatal(err)
			}
			if got := summarize(m); got != want {
				t.Errorf("got %+v, want %+v", got, want)
			}
			if got := topo.InCPX(tree.Root); got != (want.mode == topo.CPX) {
				t.Errorf("InCPX gives %v", got)
			}
			readBack(t, m)
		})
	}
}

func TestEachGPUGetsTheNICBesideIt(t *testing.T) {
	for name, want := range map[string][]int{
		"a100-aws-p4d-partial":    {0, 0, 1, 1, 2, 2, 3, 3},
		"h100-azure-ndv5-partial": {0, 1, 2, 3, 4, 5, 6, 7},
		"h100-oci-full":           {0, 2, 4, 6, 8, 10, 12, 14},
		"mi250x-8gcd-4nic":        {0, 0, 1, 1, 2, 2, 3, 3},
		"mi300a-4gpu-4nic":        {2, 3, 0, 1},
		"mi300x-8gpu-8nic":        {0, 1, 2, 3, 4, 5, 6, 7},
	} {
		m, err := topo.ReadFile(topotest.Shared(t, "topology/"+name+".xml"))
		if err != nil {
			t.Fatal(err)
		}
		if got := m.AssignNICs(nil); !slices.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", name, got, want)
		}
	}
}

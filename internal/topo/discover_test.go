package topo_test

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/topo"
	"github.com/shoal/shoal/internal/topo/topotest"
)

// twoSwitches is made up. On node 0 a switch holds a GPU and a NIC; on node 1 both are plugged into the CPU.
func twoSwitches(t *testing.T, gpuClass, vendor int) topotest.Tree {
	tree := topotest.NewTree(t)
	const upstream = "0000:00:01.0/0000:10:00.0/"
	tree.PCI(upstream+"0000:11:00.0/0000:1a:00.0", gpuClass, vendor, 0)
	tree.PCI(upstream+"0000:11:01.0/0000:1b:00.0", 0x020700, 0x15b3, 0)
	tree.PCI("0000:00:02.0/0000:2a:00.0", gpuClass, vendor, 1)
	tree.PCI("0000:00:03.0/0000:2b:00.0", 0x020700, 0x15b3, 1)
	tree.PCI("0000:00:04.0/0000:40:00.0", 0x020000, 0x8086, 1)
	tree.PCI("0000:00:05.0/0000:50:00.0", 0x030000, 0x1a03, 0) // the console
	tree.NIC("0000:1b:00.0", "ib0", "mlx5_0", 400)
	tree.NIC("0000:2b:00.0", "ib1", "mlx5_1", 400)
	tree.NIC("0000:40:00.0", "eno1", "", 1)
	tree.Write("class/net/lo", "operstate", "unknown")
	tree.Write("bus/pci/devices/0000:00:02.0", "max_link_width", "8")
	return tree
}

func TestSysfsShowsSwitchesNodesAndNICs(t *testing.T) {
	tree := twoSwitches(t, 0x030200, topo.NVIDIA)
	m, err := topo.ReadSysfs(tree.Root)
	if err != nil {
		t.Fatal(err)
	}
	wantNICs := []topo.NIC{
		{Name: "mlx5_0", BusID: "0000:1b:00.0", Port: 1, Mbps: 400_000, Interface: "ib0"},
		{Name: "mlx5_1", BusID: "0000:2b:00.0", NUMA: 1, Port: 1, Mbps: 400_000, Interface: "ib1"},
		{Name: "eno1", BusID: "0000:40:00.0", NUMA: 1, Mbps: 1000, Interface: "eno1"},
	}
	if len(m.GPUs) != 2 || !slices.Equal(m.NICs, wantNICs) || !slices.Equal(m.AssignNICs(nil), []int{0, 1}) {
		t.Fatalf("got %+v", m)
	}
	if way := m.Connections()[0][1]; way != (topo.Connection{Kind: topo.PCIe, GBps: 24, Distance: topo.TwoNodes}) {
		t.Errorf("between the GPUs: %+v", way)
	}
	for gpu, want := range []topo.Distance{topo.OneSwitch, topo.OneNode} {
		if got := m.RouteToNIC(m.GPUs[gpu].BusID, m.NICs[gpu]).Distance; got != want {
			t.Errorf("GPU %d is %v from its NIC, want %v", gpu, got, want)
		}
	}
	readBack(t, m)

	tree.Write("class/infiniband/mlx5_1/ports/1", "state", "1: DOWN")
	if m, _ = topo.ReadSysfs(tree.Root); !slices.Equal(m.AssignNICs(nil), []int{0, 0}) {
		t.Errorf("with its own port down, a GPU should take a far one before the management port: %v", m.AssignNICs(nil))
	}
	readBack(t, m)
}

// addKFD gives the GPUs of twoSwitches so many partitions each.
func addKFD(tree topotest.Tree, partitions int) {
	for gpu := range 2 * partitions {
		node := fmt.Sprint("class/kfd/kfd/topology/nodes/", gpu+1)
		tree.Write(node, "properties", fmt.Sprintf("simd_count %d\nsimd_per_cu 4\ngfx_target_version 90402\nvendor_id 4098\nlocation_id %d\nnum_xcc %d",
			4*304/partitions, (0x1a+0x10*(gpu/partitions))<<8|gpu%partitions, 8/partitions))
		for peer := range 2 * partitions {
			tree.Write(node, fmt.Sprintf("io_links/%d/properties", peer), fmt.Sprintf("type 11\nnode_to %d\nweight 15", peer+1))
		}
	}
}

func TestSysfsShowsPartitionModes(t *testing.T) {
	for partitions, mode := range map[int]string{1: "SPX", 2: "DPX", 8: "CPX"} {
		tree := twoSwitches(t, 0x120000, topo.AMD)
		addKFD(tree, partitions)
		tree.Write("bus/pci/devices/0000:2a:00.0", "current_memory_partition", "NPS4")
		m, err := topo.ReadCopy(tree.Root)
		if err != nil {
			t.Fatal(err)
		}
		last := m.GPUs[len(m.GPUs)-1]
		if m.ComputeMode() != mode || m.Packages() != 2 || last.MemoryMode != "NPS4" || last.Partition != partitions-1 ||
			m.AssignNICs(nil)[partitions-1] != 0 || m.Connections()[0][partitions].Kind != topo.XGMI || topo.InCPX(tree.Root) != (mode == "CPX") {
			t.Errorf("%s: got %+v", mode, m.GPUs)
		}
		readBack(t, m)
	}
}

func TestAnOversizedAttributeIsRefusedByName(t *testing.T) {
	tree := twoSwitches(t, 0x030200, topo.NVIDIA)
	tree.Write("bus/pci/devices/0000:1a:00.0", "class", strings.Repeat("0", 1<<17))
	if _, err := topo.ReadCopy(tree.Root); err == nil || !strings.Contains(err.Error(), "0000:1a:00.0/class: it is larger than the limit of 64 KiB") {
		t.Errorf("got %v", err)
	}
}

func TestAnUnreadableMachineIsEmpty(t *testing.T) {
	tree := topotest.NewTree(t)
	if m, err := topo.Discover(tree.Root, "libabsent.so"); err != nil || len(m.GPUs) != 0 {
		t.Errorf("got %+v and %v", m, err)
	}
	tree.Write("class/kfd/kfd/topology/nodes/0", "properties", "simd_count 4\nlocation_id twelve")
	if m, err := topo.Discover(tree.Root, ""); m == nil || err == nil || !strings.Contains(err.Error(), "nodes/0/properties:2:") {
		t.Errorf("got %+v and %v", m, err)
	}
}

func TestNVML(t *testing.T) {
	library := filepath.Join(t.TempDir(), "nvml.so")
	if _, err := exec.LookPath("cc"); err != nil {
		t.Skip("needs a C compiler")
	}
	if output, err := exec.Command("cc", "-shared", "-fPIC", "-o", library, "testdata/nvml.c").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	tree := twoSwitches(t, 0x030200, topo.NVIDIA)
	m, err := topo.Discover(tree.Root, library)
	if err != nil || len(m.GPUs) != 3 {
		t.Fatalf("got %+v and %v", m, err)
	}
	wantLinks := []topo.Link{
		{Kind: topo.NVLink, From: "0000:1a:00.0", To: "0000:2a:00.0", Count: 2},
		{Kind: topo.NVLink, From: "0000:2a:00.0", To: "0000:1a:00.0", Count: 2},
		{Kind: topo.NVLink, From: "0000:3a:00.0", To: "fffffff:ffff:ff", Count: 3, ToSwitch: true},
	}
	hidden, _ := m.Device("0000:3a:00.0")
	if !slices.Equal(m.Links, wantLinks) || m.GPUs[0].Name != "Fake H100" || m.GPUs[0].Arch != "sm_90" || hidden.GBps() != 48 || hidden.Product != 0x2330 {
		t.Errorf("got %+v", m)
	}
	readBack(t, m)
}

func TestAPartialFileIsLaidOverDiscovery(t *testing.T) {
	tree := twoSwitches(t, 0x120000, topo.AMD)
	addKFD(tree, 2)
	found, err := topo.ReadSysfs(tree.Root)
	if err != nil {
		t.Fatal(err)
	}
	// As a cloud would, the file invents a switch. It says that the first GPU is really beside the second NIC.
	file, err := topo.ParseXML(`<system version="2"><cpu numaid="1"><pci busid="ffff:ff:01.0" class="0x060400">
		<pci busid="0000:1a:00.0"/><pci busid="0000:2b:00.0" class="0x020700"/></pci><pci busid="0000:77:00.0"/></cpu></system>`, "cloud")
	if err != nil {
		t.Fatal(err)
	}
	m := file.Over(found)
	if !reflect.DeepEqual(m.GPUs, found.GPUs) || !slices.Equal(m.Links, found.Links) || !slices.Equal(m.NICs, found.NICs) ||
		!slices.Equal(m.AssignNICs(nil)[:2], []int{1, 1}) {
		t.Errorf("got %+v", m)
	}
	if got := file.Strangers(found); !slices.Equal(got, []string{"0000:77:00.0"}) {
		t.Errorf("strangers: %v", got)
	}
	readBack(t, m)
}

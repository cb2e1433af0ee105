package comm

import (
	"fmt"
	"reflect"
	"testing"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/topo"
	"github.com/shoal/shoal/internal/topo/topotest"
)

func TestAGPUTakesTheNearestPortThatIsAllowed(t *testing.T) {
	m, err := topo.ParseXML(topotest.MI300X(4, 1), "made up")
	if err != nil {
		t.Fatal(err)
	}
	// GPU 1 may not use its own, and GPU 0's is on its NUMA node.
	got := nearestPorts(m, []int{3, 1}, []string{"mlx5_0:1", "mlx5_2:1", "mlx5_3:1"})
	if want := [][]string{{"mlx5_3:1"}, {"mlx5_0:1"}}; !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestAGPUTakesItsNearestAdapter(t *testing.T) {
	m, err := topo.ParseXML(topotest.MI300X(4, 1), "made up")
	if err != nil {
		t.Fatal(err)
	}
	// The network lists them in its own order, and lacks that of the second GPU.
	m = m.WithNICs([]topo.NIC{{BusID: "0000:42:00.0"}, {BusID: "0000:12:00.0"}, {BusID: "0000:32:00.0"}})
	for busID, want := range map[string]string{
		"0000:11:00.0": "1 PIX", "0000:21:00.0": "1 PHB", "0000:31:00.0": "2 PIX", "00000000:41:00.0": "0 PIX",
		"0000:99:00.0": "1 PHB", // as the second process of the machine
	} {
		if index, distance := nearestAdapter(m, &driver.Info{BusID: busID}, make([][]int, 2)); fmt.Sprint(index, " ", distance) != want {
			t.Errorf("the GPU at %s has adapter %d at %v, want %s", busID, index, distance, want)
		}
	}
}

package comm

import (
	"reflect"
	"testing"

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

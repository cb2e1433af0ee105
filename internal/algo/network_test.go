package algo

import (
	"testing"

	"github.com/shoal/shoal/internal/net/adapter"
)

func TestTheWorstAdapterCounts(t *testing.T) {
	port := func(name string, number int, gbps, latency float64) adapter.Properties {
		return adapter.Properties{Name: name, Port: number, GBps: gbps, Latency: latency}
	}
	// The second host's ranks share two ports, the speed of one of which is unknown. The third's adapter is unknown.
	got := AdaptersOf([]int{0, 0, 0, 7, 7, 7, 9}, []adapter.Properties{
		port("mlx5_0", 1, 50, 0), port("mlx5_1", 1, 25, 3), port("mlx5_2", 1, 50, 1),
		port("mlx5_0", 1, 50, 0), port("mlx5_0", 1, 50, 0), port("mlx5_0", 2, 0, 0), {},
	}, true)
	if want := (Adapters{GBps: 25, Latency: 3, PerHost: 2, RDMA: true}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

package rails

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/tools/doctor"
)

// fabric says what a transfer reaches. Zero is a failure.
type fabric func(from, to Adapter, hostMemory bool) float64

func is(a Adapter, host, rail int) bool { return a.Host == host && a.Rail == rail }

// slowWhere reaches 48 GB/s elsewhere.
func slowWhere(gbps float64, slow func(from, to Adapter) bool) fabric {
	return func(from, to Adapter, _ bool) float64 {
		if slow(from, to) {
			return gbps
		}
		return 48
	}
}

func touches(host, rail int) func(from, to Adapter) bool {
	return func(from, to Adapter) bool { return is(from, host, rail) || is(to, host, rail) }
}

// examine has hosts of four adapters, and a rank on each.
func examine(t *testing.T, hosts int, f fabric, change func([]offer)) *judge {
	peers, offers := make([]bootstrap.Peer, hosts), make([]offer, hosts)
	for host := range hosts {
		peers[host], offers[host].Network = bootstrap.Peer{Hostname: fmt.Sprint("node", host), Machine: host}, "IB"
		for i := range 4 {
			offers[host].Adapters = append(offers[host].Adapters, Adapter{Name: fmt.Sprintf("mlx5_%d:1", i), GBps: 50, GPU: "some"})
		}
	}
	if change != nil {
		change(offers)
	}
	j := &judge{Result: layOut(peers, offers), report: new(doctor.Report)}
	j.measure = func(routes []Route) (transfers []Transfer, _ error) {
		for _, route := range routes {
			from, to := j.Adapters[route.From], j.Adapters[route.To]
			if from.Host == to.Host {
				t.Errorf("%+v stays on one host", route)
			}
			transfer := Transfer{Route: route, GBps: f(from, to, route.HostMemory)}
			if transfer.GBps == 0 {
				transfer.Error = "no answer"
			}
			transfers = append(transfers, transfer)
		}
		return transfers, nil
	}
	if err := j.run(); err != nil {
		t.Fatal(err)
	}
	return j
}

func TestFindings(t *testing.T) {
	healthy, tries := slowWhere(0, func(_, _ Adapter) bool { return false }), 0
	for name, c := range map[string]struct {
		hosts        int
		fabric       fabric
		change       func([]offer)
		checks, text string
	}{
		"healthy":      {8, healthy, nil, "", "No problem found"},
		"slow adapter": {8, slowWhere(24, touches(5, 2)), nil, "slow-adapter", "adapter mlx5_2:1 of node5 (rank 5, rail 2): sending and receiving reached 24 GB/s"},
		"of two hosts": {2, slowWhere(24, touches(1, 2)), nil, "slow-adapter", "adapter mlx5_2:1 of node1 "},
		"only sending": {3, slowWhere(9, func(from, _ Adapter) bool { return is(from, 0, 1) }), nil, "slow-adapter", "node0 (rank 0, rail 1): sending reached 9 "},
		"half its rate": {
			4, slowWhere(24, touches(1, 0)), func(o []offer) { o[1].Adapters[0].GBps = 25 }, "slow-adapter", "mlx5_0:1 of node1",
		},
		"a rail for storage": {4, slowWhere(12, func(from, _ Adapter) bool { return from.Rail == 3 }), func(offers []offer) {
			for _, o := range offers {
				o.Adapters[3].GBps = 12.5
			}
		}, "", "No problem found"},
		"dead adapter": {4, slowWhere(0, touches(3, 3)), nil, "broken-adapter", "mlx5_3:1 of node3 (rank 3, rail 3): sending and receiving failed (no answer)"},
		"slow rail":    {4, slowWhere(20, func(from, _ Adapter) bool { return from.Rail == 1 }), nil, "slow-rail", "rail 1 (mlx5_1:1) is bad between all 4 hosts"},
		"slow switch": {
			6, slowWhere(20, func(from, to Adapter) bool { return is(from, 2, 0) && is(to, 3, 0) }), nil, "slow-link", "both adapters do well with others",
		},
		"two hosts without routes between rails": {2, func(from, to Adapter, _ bool) float64 {
			if from.Rail != to.Rail {
				return 0
			}
			return slowWhere(24, touches(1, 2))(from, to, false)
		}, nil, "slow-link slow-link", "not known which end"},
		"GPUDirect": {4, func(from, to Adapter, hostMemory bool) float64 {
			return slowWhere(8, func(from, to Adapter) bool { return !hostMemory && touches(2, 0)(from, to) })(from, to, false)
		}, nil, "slow-adapter", "host memory does well"},
		"once":     {4, slowWhere(5, func(_, _ Adapter) bool { tries++; return tries == 1 }), nil, "unsteady-link", "No problem found"},
		"all slow": {4, slowWhere(10, func(_, _ Adapter) bool { return true }), nil, "slow-network", "ports that state 50 GB/s reach 10"},
		"port down": {
			4, slowWhere(0, func(from, to Adapter) bool { return from.Name != to.Name }),
			func(o []offer) { o[2].Adapters = slices.Delete(o[2].Adapters, 1, 2) }, "adapter-missing", "node2 (rank 2) has no active port on rail 1",
		},
		"no network": {4, healthy, func(o []offer) { o[0] = offer{Why: "no driver"} }, "no-adapter", "node0 (rank 0) lacks the network IB"},
	} {
		j := examine(t, c.hosts, c.fabric, c.change)
		var checks []string
		for _, f := range j.report.Findings {
			checks = append(checks, f.Check)
		}
		if text := j.String() + j.report.String(); strings.Join(checks, " ") != c.checks || !strings.Contains(text, c.text) {
			t.Errorf("%s: want %q and %q, got\n%s", name, c.checks, c.text, text)
		}
	}
}

func TestEveryAdapterSendsAndReceivesOnItsRail(t *testing.T) {
	j := examine(t, 200, slowWhere(1, func(from, _ Adapter) bool { return from.Host%5 == 0 }), nil)
	sent, received, retests := map[int]bool{}, map[int]bool{}, 0
	for _, transfer := range j.Transfers {
		if transfer.Retest {
			retests++
		} else if j.Adapters[transfer.From].Rail == j.Adapters[transfer.To].Rail {
			sent[transfer.From], received[transfer.To] = true, true
		}
	}
	if len(sent) != 800 || len(received) != 800 || retests > 4*mostRetested || j.report.Problems() != 160 {
		t.Errorf("%d sent and %d received, with %d retests and %d problems", len(sent), len(received), retests, j.report.Problems())
	}
}

func TestAnAdapterGoesToTheRankThatHasItsGPU(t *testing.T) {
	r := layOut([]bootstrap.Peer{{}, {}}, []offer{
		{Network: "IB", Adapters: []Adapter{{Name: "a", GPU: "0"}, {Name: "b"}}},
		{Network: "IB", Adapters: []Adapter{{Name: "a"}, {Name: "b", GPU: "1"}, {Name: "c"}}},
	})
	if want := []Adapter{{Name: "a", GPU: "0"}, {Name: "b", Rail: 1, Rank: 1, GPU: "1"}, {Name: "c", Rail: 2, Rank: 1}}; !slices.Equal(r.Adapters, want) {
		t.Errorf("got %+v", r.Adapters)
	}
}

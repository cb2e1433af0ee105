package tune

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// cluster has hosts of H100 with so many ranks, and an adapter of 400 Gb/s for each.
func cluster(sizes ...int) (m *algo.Machine, hostOf []int) {
	for host, size := range sizes {
		hostOf = append(hostOf, slices.Repeat([]int{host}, size)...)
	}
	g := gpus(32, 370, 370, 4, algo.Fabric)
	if g.InlineBytes = -1; len(sizes) > 1 {
		g.Uses[algo.Network], g.Domains = true, hostOf
	}
	if len(sizes) > 1 && slices.Min(sizes) == slices.Max(sizes) {
		g.HostRanks = sizes[0]
	}
	m = algo.OnGPUs(len(hostOf), g, nil)
	m.Adapters = algo.Adapters{GBps: 50, PerHost: slices.Min(sizes), RDMA: true}
	return m, hostOf
}

func hostsOfEight(hosts int) (*algo.Machine, []int) {
	return cluster(slices.Repeat([]int{8}, hosts)...)
}

// eachDefault visits the calls that a rank makes without options, once for each plan.
func eachDefault(t *testing.T, m *algo.Machine, rank int, visit func(c *call.Call)) {
	router, seen := NewRouter(Policy{Config: config.Default()}, m, rank), map[*call.Route]bool{}
	for c := range plan.Barrier + 1 {
		for bytes := 4; bytes <= 1<<34; bytes *= 4 {
			request := call.Shape{Collective: c, Type: reduce.Uint8, Count: bytes}
			if c.Rooted() {
				request.Root = int32(m.Ranks - 3)
			} else if c == plan.Barrier {
				request.Count = 0
			}
			if routed := route(t, router, request); !seen[routed.Route] {
				seen[routed.Route] = true
				visit(routed)
			}
		}
	}
}

func TestDefaultPlansStayOnTheirRail(t *testing.T) {
	for _, shape := range [][2]int{{2, 2}, {2, 8}, {3, 4}, {4, 8}, {9, 8}} {
		m, hostOf := cluster(slices.Repeat([]int{shape[1]}, shape[0])...)
		overTCP, onCPUs := *m, onHosts(shape[0], shape[1])
		overTCP.Adapters, onCPUs.Adapters = algo.Adapters{}, m.Adapters
		for _, m := range []*algo.Machine{m, &overTCP, onCPUs} {
			for rank := range m.Ranks {
				eachDefault(t, m, rank, func(c *call.Call) {
					sent, _ := c.Route.Program.Traffic(m.Ranks, nil)
					for peer, chunks := range sent {
						if chunks > 0 && hostOf[peer] != hostOf[rank] && peer%shape[1] != rank%shape[1] {
							t.Fatalf("%d hosts of %d, %v: rank %d sends to rank %d", shape[0], shape[1], c.Shape, rank, peer)
						}
					}
				})
			}
		}
	}
}

// fitsAGPU returns the operands of the whole program.
func fitsAGPU(m *algo.Machine, p *plan.Program) (total int, err error) {
	for _, channel := range p.Channels {
		for _, step := range channel {
			operands := 0
			for _, move := range step.Moves {
				operands += len(move.From) + len(move.To)
			}
			if total += operands; operands > plan.MaxOperands && p.Bundle > 1 {
				return 0, fmt.Errorf("a step with bundles has %d operands", operands)
			}
		}
	}
	if p.MostPeers() > plan.MaxPeers || p.SliceBytes(m.Slots.Bytes) == 0 || p.Scratch*call.ChunkAlignment > m.Slots.ScratchBytes {
		return 0, fmt.Errorf("it has %d peers, bundles of %d and %d chunks of scratch", p.MostPeers(), p.Bundle, p.Scratch)
	}
	return total, nil
}

func TestPlansForSixteenThousandRanks(t *testing.T) {
	m, _ := hostsOfEight(2048)
	for _, rank := range []int{0, 8189, m.Ranks - 3} {
		eachDefault(t, m, rank, func(c *call.Call) {
			operands, err := fitsAGPU(m, c.Route.Program)
			sent, received := c.Route.Program.Traffic(m.Ranks, nil)
			peers := 0
			for peer := range sent {
				peers += min(1, sent[peer]+received[peer])
			}
			t.Logf("rank %d, %v: %d peers, %d operands", rank, c.Shape, peers, operands)
			// Only the plans that move each part to its own rank need a connection to every host.
			if err != nil || operands > 8*m.Ranks || peers > 7+2*11 && (c.Algorithm != plan.Rail || peers > 7+2047) {
				t.Errorf("rank %d, %v: %d peers, %d operands, %v", rank, c.Shape, peers, operands, err)
			}
			if c.Collective == plan.Barrier && operands > 100 {
				t.Errorf("a barrier has %d operands", operands)
			}
		})
	}
}

func TestNoOptionGetsAPlanThatAGPUCannotRun(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		most := rapid.SampledFrom([]int{1, 8, 30, 72}).Draw(t, "most")
		m, _ := cluster(rapid.SliceOfN(rapid.IntRange(1+rapid.IntRange(0, most-1).Draw(t, "fewest"), most), 1, 600/max(most, 6)).Draw(t, "hosts")...)
		rank, cfg := rapid.IntRange(0, m.Ranks-1).Draw(t, "rank"), config.Default()
		cfg.Invariant = rapid.Bool().Draw(t, "invariant")
		router := NewRouter(Policy{Config: cfg}, m, rank)
		for c := range plan.Barrier + 1 {
			for a := range plan.NumAlgorithms {
				for _, form := range []call.Form{0, call.PerRankCounts} {
					routed := call.Call{Shape: call.Shape{Collective: c, Algorithm: a, Form: form, Type: reduce.Uint8, Count: 64}}
					if c.Rooted() {
						routed.Root, routed.Form = int32(rank), 0
					}
					request, err := routed.Shape, router.Route(&routed)
					if err != nil && a != plan.AnyAlgorithm && strings.Contains(err.Error(), "leave the algorithm to Shoal") {
						continue
					} else if err == nil {
						_, err = fitsAGPU(m, routed.Route.Program)
					}
					if err != nil || routed.Form != 0 && routed.Route.Program.Bundle > 0 {
						t.Fatalf("%v as %v: %v", request, routed.Algorithm, err)
					}
				}
			}
		}
	})
}

func TestSettingsOnManyGPUs(t *testing.T) {
	m, _ := hostsOfEight(32)
	for _, c := range []struct {
		setting    string
		collective plan.Collective
		want       string
	}{
		{"SHOAL_DETERMINISTIC=1", plan.AllReduce, "tree"},
		{"SHOAL_DETERMINISTIC=1", plan.Reduce, "tree"},
		{"SHOAL_DETERMINISTIC=1", plan.ReduceScatter, "ring"},
		{"SHOAL_DETERMINISTIC=1", plan.AllGather, "pat"},
		{"SHOAL_DETERMINISTIC=1", plan.Barrier, "tree"},
		{"SHOAL_ALGO=dda-tree", plan.AllReduce, "with SHOAL_ALGO=dda-tree cannot run on these 256 ranks"},
		{"NCCL_ALGO=PAT", plan.ReduceScatter, "pat"},
		{"NCCL_ALGO=PAT", plan.AllReduce, "tree"},
		{"NCCL_ALGO=^PAT", plan.AllGather, "ring"},
		{"NCCL_ALGO=Tree", plan.AllGather, "pat"},
		{"NCCL_ALGO=Ring", plan.AllToAll, "rail"},
	} {
		t.Run(c.setting, func(t *testing.T) {
			name, value, _ := strings.Cut(c.setting, "=")
			t.Setenv(name, value)
			cfg, err := config.Load()
			if err != nil {
				t.Fatal(err)
			}
			s := Selector{Policy{Config: cfg}, m}
			choice, err := s.Choose(&call.Shape{Collective: c.collective, Type: reduce.Uint8, Count: 64})
			if got := choice.Algorithm.String(); got != c.want && (err == nil || !strings.Contains(err.Error(), c.want)) {
				t.Errorf("%v: got %v and %v, want %s", c.collective, got, err, c.want)
			}
		})
	}
}

func TestPricesFollowTheAdapters(t *testing.T) {
	m, _ := hostsOfEight(4)
	price := func(gbps float64, perHost, bytes int) float64 {
		m.Adapters.GBps, m.Adapters.PerHost = gbps, perHost
		return m.Price(call.Shape{Algorithm: plan.Ring, Protocol: plan.Simple, Type: reduce.Uint8, Count: bytes})
	}
	// A host sends 1.5 times the buffer, and all else costs the same.
	const bytes = 1 << 30
	fast, networkTime := price(50, 8, bytes), 1.5*bytes/400e3
	for name, slow := range map[string]float64{"half the rate": price(25, 8, bytes), "half the adapters": price(50, 4, bytes)} {
		if got := (slow - fast) / networkTime; got < 0.99 || got > 1.01 {
			t.Errorf("%s adds %.2f of the network's time", name, got)
		}
	}
	short := price(50, 8, 4)
	if m.Adapters.Latency = 12; price(50, 8, 4) < short+59 {
		t.Errorf("10 us more for each of 6 hops takes a call from %.0f to %.0f us", short, price(50, 8, 4))
	}
}

func TestCompressionPaysOnlyWhereBytesDecide(t *testing.T) {
	for _, c := range []struct {
		hosts, bytes int
		want         bool
	}{{2, 1 << 20, true}, {64, 64 << 10, false}, {64, 64 << 20, true}} {
		s := Selector{Policy{Config: config.Default()}, onHosts(c.hosts, 8)}
		if got := s.PaysToCompress(call.Shape{Type: reduce.Float32, Count: c.bytes / 4}, 1.05); got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}

func TestPinsLeaveOnePlanOnAnyNumberOfHosts(t *testing.T) {
	for _, settings := range [][]string{{"NCCL_ALGO=allreduce:tree"}, {"SHOAL_DETERMINISTIC=1"}, {"NCCL_ALGO=allreduce:tree", "SHOAL_DETERMINISTIC=1"}} {
		t.Run(fmt.Sprint(settings), func(t *testing.T) {
			for _, setting := range settings {
				name, value, _ := strings.Cut(setting, "=")
				t.Setenv(name, value)
			}
			cfg, err := config.Load()
			if err != nil {
				t.Fatal(err)
			}
			for _, hosts := range []int{2, 9, 32, 2048} {
				if cfg.Deterministic && hosts == 2 {
					continue // which add in rank order
				}
				m, _ := hostsOfEight(hosts)
				router := NewRouter(Policy{Config: cfg}, m, 9)
				short := route(t, router, call.Shape{Type: reduce.Uint8, Count: 1})
				first, _ := (&plan.Program{Channels: short.Route.Program.Channels[:1]}).Traffic(m.Ranks, nil)
				second, _ := (&plan.Program{Channels: short.Route.Program.Channels[1:]}).Traffic(m.Ranks, nil)
				if short.Algorithm != plan.Tree || short.Kernel != call.TwoShot || !slices.Equal(first, second) {
					t.Errorf("%d hosts: %v by %v is not one fused tree", hosts, short.Shape, short.Kernel)
				}
				for count := 4; count <= 1<<34; count *= 4 {
					if long := route(t, router, call.Shape{Type: reduce.Uint8, Count: count}); long.Route != short.Route {
						t.Errorf("%d hosts: %v has a plan of its own", hosts, long.Shape)
					}
				}
			}
		})
	}
}

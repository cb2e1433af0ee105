package tune

import (
	"fmt"
	"iter"
	"testing"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// everyRequest yields each collective at several sizes, under every option that a caller can give.
func everyRequest() iter.Seq[call.Shape] {
	return func(yield func(call.Shape) bool) {
		for c := range plan.Barrier + 1 {
			for a := range plan.NumAlgorithms {
				for p := range plan.NumProtocols {
					for bytes := 16; bytes <= 1<<28; bytes *= 16 {
						if !yield(call.Shape{Collective: c, Algorithm: a, Protocol: p, Type: reduce.Uint8, Count: bytes}) {
							return
						}
					}
				}
			}
		}
	}
}

func route(t *testing.T, r *Router, request call.Shape) *call.Call {
	t.Helper()
	routed := &call.Call{Shape: request}
	if err := r.Route(routed); err != nil {
		t.Fatal(err)
	}
	return routed
}

// Each machine must use all that its transports allow, and no option may get it more.
func TestTransportsLimitKernelsAndProtocols(t *testing.T) {
	type features struct{ ll, ll128, inline, twoShot, exchange bool }
	all, pushing := features{true, true, true, true, true}, features{ll: true, inline: true, exchange: true}
	changed := func(change func(*algo.GPUs)) *algo.Machine {
		g := *overNVLink(8).GPUs
		change(&g)
		return algo.OnGPUs(8, g, nil)
	}
	for name, c := range map[string]struct {
		machine *algo.Machine
		want    features
	}{
		"one GPU":                {sharedH200(4, 22), all},
		"NVLink":                 {overNVLink(8), all},
		"xGMI":                   {overXGMI(8), all},
		"PCIe":                   {overPCIe(4), pushing},
		"host memory":            {overSharedHost(4), features{ll: true, inline: true, twoShot: true, exchange: true}},
		"PCIe and host memory":   {twoSockets(8), pushing},
		"NVLink and PCIe":        {changed(func(g *algo.GPUs) { g.Uses[algo.PCIe] = true }), pushing},
		"NVLink and host memory": {changed(func(g *algo.GPUs) { g.Uses[algo.SharedHost] = true }), pushing},
		"a distant peer":         {withDistantPeer(overNVLink(8)), features{}},
		"ranks without a GPU":    {changed(func(g *algo.GPUs) { g.HostPeers = true }), features{}},
		"stream waits":           {changed(func(g *algo.GPUs) { g.StreamWaits = true }), features{}},
	} {
		router := NewRouter(Policy{Config: config.Default()}, c.machine, 0)
		var protocols [plan.NumProtocols]bool
		kernels := map[call.Kernel]bool{}
		for request := range everyRequest() {
			routed := route(t, router, request)
			protocols[routed.Protocol], kernels[routed.Kernel] = true, true
		}
		got := features{
			ll: protocols[plan.LL], ll128: protocols[plan.LL128],
			inline:  kernels[call.InlineOneShot] || kernels[call.InlineTwoShot] || kernels[call.InlineExchange],
			twoShot: kernels[call.TwoShot], exchange: kernels[call.Exchange],
		}
		if got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}

func TestRingsOverPCIeKeepTheArithmeticPromise(t *testing.T) {
	for name, c := range map[string]struct {
		config func(*config.Config)
		want   string // for a large all-reduce, reduce-scatter, reduce and all-gather
	}{
		"default":         {func(*config.Config) {}, "[dda-tree ring ring ring]"},
		"deterministic":   {func(c *config.Config) { c.Deterministic = true }, "[dda-tree dda-flat dda-tree ring]"},
		"batch invariant": {func(c *config.Config) { c.Invariant = true }, "[dda-tree dda-flat dda-tree ring]"},
	} {
		router := NewRouter(Policy{Config: config.Default()}, twoSockets(8), 0)
		c.config(router.Config)
		var got []string
		for _, collective := range []plan.Collective{plan.AllReduce, plan.ReduceScatter, plan.Reduce, plan.AllGather} {
			got = append(got, route(t, router, call.Shape{Collective: collective, Type: reduce.Uint8, Count: 64 << 20}).Algorithm.String())
		}
		if fmt.Sprint(got) != c.want {
			t.Errorf("%s: got %v, want %s", name, got, c.want)
		}
	}
}

func TestAllReducesOverPCIeKeepRankOrder(t *testing.T) {
	for _, machine := range []func(int) *algo.Machine{overPCIe, overSharedHost, twoSockets} {
		for ranks := 2; ranks <= 16; ranks++ {
			for count := 1; count < 1<<34; count *= 8 {
				if got := choose(t, machine(ranks), call.Shape{Collective: plan.AllReduce, Count: count}); got[:3] != "dda" {
					t.Fatalf("%d elements on %d ranks run as %s", count, ranks, got)
				}
			}
		}
	}
}

// The others go on exchanging data among themselves, and the network carries only what the distant rank needs.
func TestADistantPeerRelaysNothing(t *testing.T) {
	const distant = 8
	router := NewRouter(Policy{Config: config.Default()}, withDistantPeer(overNVLink(distant)), distant)
	for c, want := range map[plan.Collective][2]int{
		plan.AllReduce: {1, 1}, plan.AllGather: {1, distant}, plan.ReduceScatter: {distant, 1},
		plan.Broadcast: {0, 1}, plan.Reduce: {1, 0}, plan.AllToAll: {distant, distant},
	} {
		program := route(t, router, call.Shape{Collective: c, Type: reduce.Uint8, Count: 64 << 20}).Route.Program
		sent, received := program.Traffic(distant+1, nil)
		var chunks [2]int
		for peer := range distant {
			chunks[0], chunks[1] = chunks[0]+sent[peer], chunks[1]+received[peer]
		}
		if chunks != [2]int{want[0] * program.ChunksPerPart, want[1] * program.ChunksPerPart} {
			t.Errorf("%v: it sends and receives %v chunks, with %d in a part; want %v parts", c, chunks, program.ChunksPerPart, want)
		}
	}
}

// More shapes than the router holds come again and again.
func TestRememberedRoutesAreThoseOfANewRouter(t *testing.T) {
	newRouter := func() *Router { return NewRouter(Policy{Config: config.Default()}, overNVLink(4), 0) }
	kept := newRouter()
	for i := range 2000 {
		n := i * i % 601
		request := call.Shape{Collective: plan.Collective(n % 3), Type: reduce.Uint8, Count: n << (n % 20)}
		got, want := route(t, kept, request), route(t, newRouter(), request)
		if got.Shape != want.Shape || got.Kernel != want.Kernel {
			t.Fatalf("got %v with %v, want %v with %v", got.Shape, got.Kernel, want.Shape, want.Kernel)
		}
	}
}

package tune

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

func routerWith(t *testing.T, machine *algo.Machine, settings string) *Router {
	cfg, err := config.LoadFrom(func(name string) (string, bool) {
		_, rest, found := strings.Cut(" "+settings, " "+name+"=")
		value, _, _ := strings.Cut(rest, " ")
		return value, found
	})
	if err != nil {
		t.Fatal(err)
	}
	return NewRouter(Policy{Config: cfg}, machine, 0)
}

func TestRCCLsLimitsOnTheDirectAlgorithms(t *testing.T) {
	// The longer buffer of each call has 8 MiB, apart from the first two all-reduces.
	requests := []call.Shape{
		{Count: 1 << 10}, {Count: 1 << 20}, {Count: 8 << 20}, {Collective: plan.AllGather, Count: 1 << 20},
		{Collective: plan.ReduceScatter, Count: 1 << 20}, {Collective: plan.AllToAll, Count: 1 << 20}, {Collective: plan.Broadcast, Count: 8 << 20},
	}
	choices := func(machine *algo.Machine, settings string) (all []string) {
		for _, request := range requests {
			request.Type = reduce.Uint8
			algorithm := route(t, routerWith(t, machine, settings), request).Algorithm.String()
			if algorithm == "ring" || algorithm == "tree" {
				algorithm = "other"
			}
			all = append(all, strings.TrimPrefix(algorithm, "dda-"))
		}
		return all
	}
	const unlimited = "[flat tree tree flat flat flat tree]"
	for settings, want := range map[string]string{
		"":                           unlimited,
		"RCCL_DDA_THRESHOLD=8388608": unlimited,
		"RCCL_DDA_THRESHOLD=-1":      unlimited,
		"RCCL_DDA_THRESHOLD=8388607": "[flat tree other other other flat tree]",
		"RCCL_DDA_THRESHOLD=0":       "[other other other other other flat tree]",
		"RCCL_DDA_ENABLE=0":          "[other other other other other flat tree]",

		"RCCL_DDA_ALL_REDUCE_FLAT_MAX_BYTES=1048576": "[flat flat tree flat flat flat tree]",
		"RCCL_DDA_ALL_REDUCE_FLAT_MAX_BYTES=0":       "[tree tree tree flat flat flat tree]",
		"RCCL_DDA_ALL_REDUCE_TREE_MAX_BYTES=1048576": "[flat tree other flat flat flat tree]",
		"RCCL_DDA_ALL_GATHER_MAX_BYTES=1048576":      "[flat tree tree other flat flat tree]",
		"RCCL_DDA_REDUCE_SCATTER_MAX_BYTES=1048576":  "[flat tree tree flat other flat tree]",

		"RCCL_DDA_ENABLE=0 SHOAL_DETERMINISTIC=1":   "[flat tree tree other flat flat tree]",
		"RCCL_DDA_ENABLE=0 SHOAL_BATCH_INVARIANT=1": unlimited,
		"RCCL_DDA_ENABLE=0 SHOAL_ALGO=dda-flat":     "[flat flat flat flat flat flat flat]",
	} {
		if got := fmt.Sprint(choices(overXGMI(8), settings)); got != want {
			t.Errorf("%s: got %s, want %s", settings, got, want)
		}
	}
	if got, want := choices(overNVLink(8), "RCCL_DDA_ENABLE=0"), choices(overNVLink(8), ""); !slices.Equal(got, want) {
		t.Errorf("NVIDIA's GPUs take %v, want %v", got, want)
	}
}

func TestAMDTakesLL128OnlyOnRequest(t *testing.T) {
	byDefault, asked := routerWith(t, overXGMI(8), ""), routerWith(t, overXGMI(8), "NCCL_PROTO=LL128")
	for request := range everyRequest() {
		if request.Protocol == plan.AnyProtocol && route(t, byDefault, request).Protocol == plan.LL128 {
			t.Errorf("%v takes ll128 unasked", request)
		}
	}
	if got := route(t, asked, call.Shape{Count: 1 << 20}).Protocol; got != plan.LL128 {
		t.Errorf("NCCL_PROTO=LL128 gives %v", got)
	}
}

func TestLongCallsInCPXLoadAllLinksEqually(t *testing.T) {
	const partitions = 8
	router := routerWith(t, inCPX(), "")
	for _, c := range []plan.Collective{plan.AllReduce, plan.AllGather, plan.ReduceScatter, plan.AllToAll} {
		algorithm := route(t, router, call.Shape{Collective: c, Type: reduce.Uint8, Count: 16 << 20}).Algorithm
		chunks := map[[2]int]int{} // from one package to another
		for rank := range router.Ranks {
			program, err := plan.Build(router.Spec(c, algorithm, 0), rank)
			if err != nil {
				t.Fatal(err)
			}
			for _, step := range slices.Concat(program.Channels...) {
				for _, move := range step.Moves {
					for _, to := range move.To {
						if to.Place == plan.Wire && to.Index/partitions != rank/partitions {
							chunks[[2]int{rank / partitions, to.Index / partitions}]++
						}
					}
				}
			}
		}
		if loads := slices.Collect(maps.Values(chunks)); len(loads) != 8*7 || slices.Min(loads) != slices.Max(loads) {
			t.Errorf("%v as %v: the links carry these numbers of chunks: %v", c, algorithm, chunks)
		}
	}
}

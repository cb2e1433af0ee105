package test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/net/plugin/plugintest"
	"github.com/shoal/shoal/internal/net/verbs/softroce"
	"github.com/shoal/shoal/internal/plan"
)

var (
	twoOnHosts  = []engine{onHost, onHost}
	twoOnGPUs   = []engine{onGPU, onGPU}
	threeOnGPUs = []engine{onGPU, onGPU, onGPU}
	someSum     = rdmaStep{Trial: &trial{Collective: plan.AllReduce, Type: shoal.Int32, Count: 50_001}}
)

// everyStep has each collective, short and long, and the sends.
func everyStep() []rdmaStep {
	var steps []rdmaStep
	for i, c := range collectives {
		for _, count := range []int{5, 35_003} {
			tr := &trial{Collective: c, Type: shoal.Int32, Count: count, Seed: uint64(i)}
			if c.Rooted() {
				tr.Root = count % 2
			}
			steps = append(steps, rdmaStep{Trial: tr})
		}
	}
	return append(steps, rdmaStep{})
}

// compileKernels fills the cache that the guest reads, where a compiler would take minutes.
func compileKernels(t *testing.T) {
	j := rdmaSite{engines: threeOnGPUs, variables: "NCCL_NET=Socket"}.join(t)
	for _, step := range append(everyStep(), rdmaStep{Puts: true}) {
		j.tell(step).succeeds()
	}
	j.finish()
}

// crosses wants the data of each step on the cable, from that GID and with that traffic class, and not on TCP.
func (j *rdmaJob) crosses(gid, class int, steps ...rdmaStep) {
	j.Helper()
	for _, step := range steps {
		least, connecting := 2*sentBytes, 128<<10
		if step.Trial != nil {
			least = step.Trial.Count * step.Trial.Type.Size()
		} else if step.Puts { // opening and closing windows takes many steps of the bootstrap
			least, connecting = 2<<20, 512<<10
		}
		read := softroce.Tap(j.T)
		j.tell(step).succeeds()
		seen := read()
		if seen.WantFlows(j.T, gid, [2]int{class, class}); seen.Cable < least || seen.Loopback > connecting {
			j.Errorf("%+v put %d bytes on the cable and %d on loopback", step.Trial, seen.Cable, seen.Loopback)
		}
	}
}

func TestRDMA(t *testing.T) {
	if !softroce.Inside() {
		bootGuest(t)
		return
	}
	t.Run("Collectives", testCollectivesOverRDMA)
	t.Run("Puts", testPutsOverRDMA)
	t.Run("LeaksNothing", TestNetworkLeaksNothing)
	t.Run("Rests", func(t *testing.T) { runIdleJob(t, "verbs", "host", 12) })
	t.Run("Faults", testRDMAFaults)
	t.Run("UCX", testUCXOverRDMA)
}

func testCollectivesOverRDMA(t *testing.T) {
	for name, engines := range map[string][]engine{"host": {onHost, onHost, onHost}, "gpu": threeOnGPUs} {
		t.Run(name, func(t *testing.T) {
			j := rdmaSite{engines: engines}.join(t)
			j.crosses(1, 0, everyStep()...)
			if log := j.finish(); log != "" {
				t.Errorf("the defaults give warnings:\n%s", log)
			}
		})
	}
	t.Run("mixed, with a site's settings", func(t *testing.T) {
		j := rdmaSite{
			engines:   []engine{onGPU, onHost},
			variables: "NCCL_NET=IB NCCL_IB_HCA==$ADAPTER:1 NCCL_IB_GID_INDEX=2 NCCL_IB_TC=106 NCCL_IB_QPS_PER_CONNECTION=2 NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,NET",
		}.join(t)
		j.crosses(2, 106, someSum, rdmaStep{})
		wantMatches(t, linesWith(j.finish(), "NET/"), "connected rxe0:1 at GID 198.51.100.1 to rxe1:1")
	})
	t.Run("GPUDirect", func(t *testing.T) {
		j := rdmaSite{engines: twoOnGPUs, variables: "NCCL_NET_GDR_LEVEL=SYS NCCL_NET_GDR_READ=1 NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,NET"}.join(t)
		j.crosses(1, 0, someSum, rdmaStep{})
		j.tell(rdmaStep{Suspends: true}).succeeds()
		j.tell(someSum).succeeds()
		wantMatches(t, linesWith(j.finish(), "Channel 00"), "receive] via NET/IB/0/GDRDMA", "send] via NET/IB/0/GDRDMA")
	})
}

// An adapter that could not register a window would leave a warning.
func testPutsOverRDMA(t *testing.T) {
	for name, site := range map[string]rdmaSite{
		"host":      {engines: twoOnHosts},
		"GPUDirect": {engines: []engine{onGPU, onHost}, variables: "NCCL_NET_GDR_LEVEL=SYS NCCL_NET_GDR_READ=1 NCCL_IB_QPS_PER_CONNECTION=2"},
	} {
		t.Run(name, func(t *testing.T) {
			j := site.join(t)
			j.crosses(1, 0, rdmaStep{Puts: true})
			if log := j.finish(); log != "" {
				t.Errorf("there are warnings:\n%s", log)
			}
		})
	}
}

func linesWith(log, word string) (found string) {
	for line := range strings.Lines(log) {
		if strings.Contains(line, word) {
			found += line
		}
	}
	return found
}

func testRDMAFaults(t *testing.T) {
	// The host engine's adapters never give up, with Soft-RoCE's defaults. The GPU's do.
	limits := map[string]string{"host": "SHOAL_TIMEOUT=15s", "gpu": "NCCL_IB_TIMEOUT=17 NCCL_IB_RETRY_CNT=3"}
	for name, engines := range map[string][]engine{"host": twoOnHosts, "gpu": twoOnGPUs} {
		breaks := func(t *testing.T, fault func(), patterns ...string) {
			j := rdmaSite{engines: engines, variables: limits[name]}.join(t)
			j.tell(someSum).succeeds()
			fault()
			// A call that ran into its deadline would give none of these words.
			j.tell(someSum).fails(patterns...)
		}
		t.Run(name+"/dead port", func(t *testing.T) {
			breaks(t, func() { softroce.Unplug(t) }, `rank 0 .*adapter rxe0:1|rank 1 .*adapter rxe1:1`, `(?i)port (is|has been) down`, "check the cable")
		})
		t.Run(name+"/cut cable", func(t *testing.T) {
			breaks(t, func() { softroce.Cut(t) }, "rank 0", "rank 1", "rxe0:1", "rxe1:1", "a cable is cut")
		})
		t.Run(name+"/cut from the start", func(t *testing.T) {
			softroce.Cut(t)
			j := rdmaSite{engines: engines}.join(t)
			j.tell(someSum).succeeds()
			wantMatches(t, j.finish(), "WARN .*over TCP.*rxe0:1 of rank 0 .*rxe1:1 of rank 1 .*carries no RDMA")

			j = rdmaSite{engines: engines, variables: "SHOAL_NET=verbs " + limits["gpu"]}.join(t)
			j.tell(someSum).fails("rxe0:1", "rxe1:1", "a cable is cut")
		})
		t.Run(name+"/refused registration", func(t *testing.T) {
			j := rdmaSite{engines: engines, variables: "SHOAL_NET=verbs", secondLimit: 64 << 10}.join(t)
			j.tell(someSum).fails(`rank 1 .*adapter rxe1:1`, "ulimit -l allows only 64 KiB")
		})
	}
	for name, test := range map[string]struct {
		site rdmaSite
		why  string
	}{
		"low limit": {rdmaSite{secondLimit: 8 << 20}, "rxe1:1.*ulimit -l allows only 8192 KiB"},
		"empty GID": {rdmaSite{secondOnly: "NCCL_IB_GID_INDEX=9"}, "rxe1:1.*NCCL_IB_GID_INDEX=9"},
		"no port":   {rdmaSite{secondOnly: "NCCL_IB_HCA=mlx5"}, `NCCL_IB_HCA="mlx5" leaves none`},
	} {
		t.Run("falls to TCP/"+name, func(t *testing.T) {
			test.site.engines = twoOnHosts
			j, read := test.site.join(t), softroce.Tap(t)
			j.tell(someSum).succeeds()
			if seen := read(); len(seen.Flows) != 0 {
				t.Errorf("the cable carried %+v", seen)
			}
			wantMatches(t, j.finish(), "WARN .*TCP.*rank 1.*"+test.why)
		})
	}
}

// No variable names the plugin, as in an image that comes with one.
func TestAJobOutlivesAUselessDefaultPlugin(t *testing.T) {
	for option, why := range map[string]string{
		`FAILS="init"`:  "rank 0 .*init returned",
		`FAILS="regMr"`: "adapter loop0:3 of rank 0 .*regMr returned",
	} {
		t.Run(option, func(t *testing.T) {
			folder := filepath.Dir(plugintest.Build(t, 12, option).Path)
			j := rdmaSite{engines: twoOnHosts, variables: "NCCL_IB_DISABLE=1 LD_LIBRARY_PATH=" + folder}.join(t)
			j.tell(someSum).succeeds()
			wantMatches(t, j.finish(), "WARN hosts will talk over TCP.*"+why)
		})
	}
}

func testUCXOverRDMA(t *testing.T) {
	if os.Getenv("SHOAL_UCX") == "" {
		t.Skip("needs a recent libucp in SHOAL_TEST_RDMA_UCX: run .ci/install rdma")
	}
	const script = "NCCL_NET=UCX NCCL_IB_HCA=$ADAPTER UCX_TLS=tcp UCX_NET_DEVICES=lo UCX_LOG_FILE=stderr "
	t.Run("beside MPI's variables", func(t *testing.T) {
		// The limit is the least that is accepted.
		j := rdmaSite{engines: twoOnHosts, variables: script + "NCCL_IB_GID_INDEX=2 NCCL_IB_TC=160 NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,NET", secondLimit: 192 << 20}.join(t)
		j.crosses(2, 160, someSum, rdmaStep{})
		wantMatches(t, linesWith(j.finish(), "NET/UCX"), "rank 1 is reached over rc_verbs/rxe0:1")
	})
	t.Run("low limit", func(t *testing.T) {
		rdmaSite{engines: twoOnHosts, variables: script, secondLimit: 8 << 20}.start(t).fails("(^shoal: |rank 1 .*)adapter rxe1:1", "ulimit -l allows only 8192 KiB")
	})
}

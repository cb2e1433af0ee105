package test

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/net/plugin/plugintest"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/topo"
)

// usePlugin makes every rank a host of its own. Nothing but the plugin's file asks for it.
func usePlugin(t *testing.T, version int, options ...string) *plugintest.Plugin {
	p := plugintest.Build(t, version, options...)
	for name, value := range map[string]string{
		"NCCL_NET_PLUGIN": p.Path, "NCCL_SHM_DISABLE": "1", "NCCL_P2P_DISABLE": "1", "SHOAL_SOCKET_IFNAME": "=lo",
	} {
		t.Setenv(name, value)
	}
	return p
}

func eachPluginVersion(t *testing.T, test func(t *testing.T, version int)) {
	for _, version := range plugintest.Versions {
		t.Run(fmt.Sprint("v", version), func(t *testing.T) { test(t, version) })
	}
}

// carriesEveryCollective closes the world, and returns how many bytes its ranks say that they sent.
func (w *world) carriesEveryCollective(t *testing.T, p *plugintest.Plugin) (sent int) {
	for i, c := range collectives {
		for _, count := range []int{5, 40_003} {
			tr := trial{Collective: c, Type: shoal.Int32, Count: count, Seed: uint64(i)}
			if c.Rooted() {
				tr.Root = i % len(w.ranks)
			}
			if choice := w.run(t, tr).choice; w.engine == onGPU && choice.Transports != "network" {
				t.Errorf("%+v ran as %+v", tr, choice)
			}
		}
	}
	w.each(t, func(m *member) error { return errors.Join(passRound(m), m.Barrier(background)) })
	for _, m := range w.ranks {
		for _, bytes := range m.Stats().BytesSent {
			sent += int(bytes)
		}
	}
	must(t, w.close())
	if sent < 4<<20 || p.Count("received") < sent || p.Count("again") == 0 {
		t.Errorf("the ranks sent %d bytes; the plugin delivered %d, and said to call again %d times", sent, p.Count("received"), p.Count("again"))
	}
	return sent
}

// gpusWithAdapters gives each of a machine's first GPUs a rank. The plugin lists their adapters in the opposite order.
func gpusWithAdapters(t *testing.T, version, ranks int, direct driver.GPUDirect, options ...string) (*world, *plugintest.Plugin) {
	machine := mi300xMachine
	machine.direct = direct
	described, err := topo.ParseXML(machine.topology, "made up")
	must(t, err)
	var paths []string
	for _, nic := range slices.Backward(described.AssignNICs(nil)[:ranks]) {
		paths = append(paths, fmt.Sprintf(`"/sys/bus/pci/devices/%s"`, described.NICs[nic].BusID))
	}
	p := usePlugin(t, version, append(options, fmt.Sprint("ADAPTERS=", ranks), "PCI_PATHS="+strings.Join(paths, ","))...)
	w, _ := machine.open(t, ranks, defaultMemory)
	return w, p
}

func TestPluginCarriesTheHostEngine(t *testing.T) {
	eachPluginVersion(t, func(t *testing.T, version int) {
		p := usePlugin(t, version)
		w := newWorld(t, onHost, 3)
		if version == 12 {
			w.each(t, playEverything)
		}
		w.carriesEveryCollective(t, p)
	})
}

// With LATE_WRITES, results are wrong unless each message is flushed before a kernel reads it.
func TestPluginCarriesTheGPUEngine(t *testing.T) {
	both := driver.GPUDirect{DmaBuf: true, PeerMemory: true, NeedsFlush: true}
	eachPluginVersion(t, func(t *testing.T, version int) {
		for name, c := range map[string]struct {
			options []string
			regions string
		}{
			"pinned":      {nil, ""},
			"dma-buf":     {[]string{"MEMORY_KINDS=7", "LATE_WRITES=1"}, "dmabuf_regions"},
			"peer memory": {[]string{"MEMORY_KINDS=3", "LATE_WRITES=1"}, "peer_memory_regions"},
		} {
			t.Run(name, func(t *testing.T) {
				w, p := gpusWithAdapters(t, version, 2+version%2, both, c.options...)
				sent, direct := w.carriesEveryCollective(t, p), c.regions != ""
				for _, key := range []string{"dmabuf_regions", "peer_memory_regions"} {
					if regions := p.Count(key); (regions > 0) != (key == c.regions) {
						t.Errorf("the plugin has %d %s", regions, key)
					}
				}
				if from, to, flushes := p.Count("sent_from_device"), p.Count("received_on_device"), p.Count("flushes"); (from >= sent) != direct ||
					(to >= sent) != direct || (flushes > 0) != direct {
					t.Errorf("of %d bytes, %d came from a GPU and %d went to one, with %d flushes", sent, from, to, flushes)
				}
				if min(p.Count("sent_by_0"), p.Count("sent_by_1")) < 64<<10 { // more than a trial sends
					t.Error("the GPUs did not each use their own adapter")
				}
			})
		}
	})
}

var sumOverPlugin = trial{Collective: plan.AllReduce, Type: shoal.Int32, Count: 50_001}

func TestPluginSaysWhetherToFlush(t *testing.T) {
	for force := range 2 {
		t.Run(fmt.Sprint(force), func(t *testing.T) {
			w, p := gpusWithAdapters(t, 12, 2, driver.GPUDirect{DmaBuf: true}, "MEMORY_KINDS=5",
				fmt.Sprint("FORCE_FLUSH=", force), fmt.Sprint("LATE_WRITES=", force))
			w.run(t, sumOverPlugin)
			if must(t, w.close()); p.Count("received_on_device") == 0 || min(p.Count("flushes"), 1) != force {
				t.Errorf("%d bytes went to a GPU, with %d flushes", p.Count("received_on_device"), p.Count("flushes"))
			}
		})
	}
}

func TestASettingForcesTheFlush(t *testing.T) {
	t.Setenv("SHOAL_NET_FORCE_FLUSH", "1")
	w, _ := gpusWithAdapters(t, 12, 2, driver.GPUDirect{DmaBuf: true}, "MEMORY_KINDS=5", "LATE_WRITES=1")
	w.run(t, sumOverPlugin) // which is wrong without it
}

// This is the one for a real GPU, whose memory the test plugin cannot reach.
func TestPluginOnOneGPU(t *testing.T) {
	p := usePlugin(t, 12)
	newWorld(t, onGPU, 2).carriesEveryCollective(t, p)
}

func TestPluginBetweenProcesses(t *testing.T) {
	p := plugintest.Build(t, 12)
	runOnHosts(t, []map[int]engine{{0: onGPU}, {1: onGPU}, {2: onHost}}, "NCCL_NET_PLUGIN="+p.Path, "NCCL_NET=Loopback")
	if p.Count("received") < 4<<20 {
		t.Errorf("the plugin delivered %d bytes", p.Count("received"))
	}
}

func TestPluginFaultsNameTheRankTheAdapterAndTheCause(t *testing.T) {
	const deadline = 30 * time.Second
	t.Setenv("SHOAL_TIMEOUT", deadline.String())
	t.Setenv("SHOAL_NET", "plugin") // or else the ranks would find some of these when they join, and take TCP
	for _, c := range []struct {
		engine          engine
		function, cause string
		after           int
	}{
		{onHost, "listen", "ulimit -n", 0},
		{onHost, "connect", "port or cable", 0},
		{onHost, "regMr", "ulimit -l", 0},
		{onHost, "isend", "port or cable", 20},
		{onHost, "test", "port or cable", 50},
		{onGPU, "accept", "port or cable", 0},
		{onGPU, "regMr", "ulimit -l", 0},
		{onGPU, "regMrDmaBuf", "NCCL_NET_GDR_LEVEL=LOC", 0},
		{onGPU, "irecv", "port or cable", 30},
		{onGPU, "iflush", "port or cable", 3},
	} {
		t.Run(fmt.Sprint(c.engine, "/", c.function), func(t *testing.T) {
			// That adapter is rank 1's.
			failing := map[engine]int{onHost: 1, onGPU: 0}[c.engine]
			options := []string{fmt.Sprintf("FAILS=%q", c.function), fmt.Sprint("FAILS_AFTER=", c.after), fmt.Sprint("FAILING_ADAPTER=", failing)}
			var w *world
			if c.engine == onGPU {
				w, _ = gpusWithAdapters(t, 12, 2, driver.GPUDirect{DmaBuf: true, NeedsFlush: true}, append(options, "MEMORY_KINDS=5")...)
			} else {
				usePlugin(t, 12, append(options, "ADAPTERS=2")...)
				w = newWorld(t, onHost, 2)
			}
			want := regexp.MustCompile(fmt.Sprintf(`(?s)adapter loop%d:3: .*%s returned ncclSystemError.*was told to fail.*%s`, failing, c.function, c.cause))
			for rank, err := range w.try(func(m *member) (err error) {
				for call := 0; call < 100 && err == nil; call++ {
					m.used = 0
					err = m.play(sumOverPlugin)
				}
				return err
			}) {
				if err == nil || errors.Is(err, shoal.ErrTimeout) || !want.MatchString(err.Error()) || !strings.Contains(err.Error(), "rank 1") {
					t.Errorf("rank %d does not name rank 1 and %s: %v", rank, want, err)
				}
			}
		})
	}
}

package test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/device/devicetest"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/emulator"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/topo"
	"github.com/shoal/shoal/internal/topo/topotest"
)

// gpuMachine is a host with separate GPUs, for the emulator.
type gpuMachine struct {
	topology string
	vendor   driver.Vendor
	target   string
	link     func(from, to int) driver.Link // nil for a fabric
	broken   func(from, to int) bool
	direct   driver.GPUDirect
	// before is called ahead of a GPU's AllocScratch and Reaches, and may hold them up, or fail the first.
	before func(ordinal int) error
}

func overPCIe(int, int) driver.Link { return driver.Link{Reachable: true} }

var (
	nvLinkMachine = gpuMachine{topology: pcieTree(2, 2, 2), target: "sm_90"}
	mi300xMachine = gpuMachine{topology: topotest.MI300X(8, 1), vendor: driver.AMD, target: "gfx942"}
	cpxMachine    = gpuMachine{topology: topotest.MI300X(8, 8), vendor: driver.AMD, target: "gfx942"}
	// twoSockets has its GPUs in pairs under a switch, and two of those under another switch on each socket.
	twoSockets    = gpuMachine{topology: pcieTree(2, 2, 2), target: "sm_89", link: overPCIe}
	consumerCards = gpuMachine{topology: pcieTree(1, 2, 2), target: "sm_89", link: func(int, int) driver.Link { return driver.Link{} }}
)

// pcieTree returns a made-up topology file in which each socket has one switch, with others under it.
func pcieTree(sockets, switches, gpus int) string {
	const link = `link_speed="16.0 GT/s PCIe" link_width="16"`
	var text strings.Builder
	bus := 0
	device := func(class string) {
		bus++
		fmt.Fprintf(&text, `<pci busid="0000:%02x:00.0" class="%s" vendor="0x10de" %s>`, bus, class, link)
	}
	for socket := range sockets {
		fmt.Fprintf(&text, `<cpu numaid="%d" vendor="GenuineIntel">`, socket)
		device("0x060400")
		for range switches {
			device("0x060400")
			for range gpus {
				device("0x030200")
				text.WriteString(`<gpu sm="89"/></pci>` + "\n")
			}
			text.WriteString("</pci>")
		}
		text.WriteString("</pci></cpu>\n")
	}
	return `<system version="1">` + text.String() + "</system>\n"
}

// open gives each of the machine's first GPUs a rank. All lines tear wherever they can.
func (g gpuMachine) open(t *testing.T, ranks, memoryBytes int) (*world, *emulator.Emulator) {
	if must(t, installGPU()); realGPU() {
		t.Skip("only the emulator has these machines")
	}
	file := writeTopology(t, g.topology)
	t.Setenv("NCCL_TOPO_FILE", file)
	machine, err := topo.ReadFile(file)
	must(t, err)
	options := emulatorOptions()
	options.Vendor, options.Target, options.Devices, options.Processors = g.vendor, g.target, ranks, 4
	options.Link, options.BrokenP2P, options.TearingLoads, options.GPUDirect = g.link, g.broken, true, g.direct
	var ordinals []int
	for ordinal, gpu := range machine.GPUs[:ranks] {
		options.BusIDs, ordinals = append(options.BusIDs, gpu.BusID), append(ordinals, ordinal)
	}
	gpus, err := emulator.New(options)
	must(t, err)
	t.Cleanup(func() { must(t, gpus.Close()) })
	t.Cleanup(devicetest.UseDriver(gpus))
	if g.before != nil {
		t.Cleanup(devicetest.UseDriver(&slowDriver{Driver: gpus, before: g.before}))
	}
	return newWorldOnGPUs(t, memoryBytes, ordinals...), gpus
}

// wantTransports takes a word for each peer of rank 0, and checks that sends go where it says.
func (w *world) wantTransports(t *testing.T, gpus *emulator.Emulator, want ...string) {
	t.Helper()
	sender := w.ranks[0]
	for i, transport := range want {
		receiver, data := w.ranks[i+1], letter(0, i, 0, 40_000)
		sender.used, receiver.used = 0, 0
		out, in := sender.place(shoal.Uint8, data), receiver.take(len(data))
		toPeer := gpus.Traffic(0, i+1).Stored
		var choice shoal.Choice
		must(t, errors.Join(sender.Send(background, out, i+1, shoal.Explain(&choice), shoal.OnStream(sender.stream)),
			receiver.Recv(background, in, 0), sender.Wait(background, sender.stream), sameBytes(receiver.read(in), data)))
		toPeer = gpus.Traffic(0, i+1).Stored - toPeer
		if inPeerMemory := transport == "fabric" || transport == "pcie"; choice.Transports != transport || inPeerMemory != (toPeer >= len(data)) {
			t.Errorf("a send to rank %d ran as %+v and stored %d bytes in its GPU; want %s", i+1, choice, toPeer, transport)
		}
	}
}

// runEveryCollective runs each with the default choice, and with one that is drawn.
func (w *world) runEveryCollective(t *testing.T, budget int) {
	rng, size := rand.New(rand.NewPCG(scheduleSeed, 2)), len(w.ranks)
	for _, c := range collectives {
		w.run(t, complete(rng, trial{Collective: c, Type: shoal.Int32}, size, budget))
		drawn := trial{Collective: c, Algorithm: algorithms[rng.IntN(len(algorithms))], Protocol: protocols[rng.IntN(len(protocols))], Type: shoal.Int32}
		w.run(t, complete(rng, drawn, size, budget))
	}
}

func TestCollectivesOnUsersMachines(t *testing.T) {
	for name, c := range map[string]struct {
		machine    gpuMachine
		ranks      int
		transports string
		// The kernels are those of a small all-reduce and of a two-shot one.
		small, twoShot string
		lines, direct  bool
	}{
		"8 NVLink GPUs":       {nvLinkMachine, 8, "fabric", "inline-one-shot", "two-shot", true, true},
		"8 MI300X":            {mi300xMachine, 8, "fabric", "inline-one-shot", "two-shot", true, true},
		"64 CPX partitions":   {cpxMachine, 64, "fabric", "interpreter", "two-shot", true, true},
		"two PCIe sockets":    {twoSockets, 8, "pcie+shared-host", "inline-one-shot", "interpreter", false, false},
		"4 cards without P2P": {consumerCards, 4, "shared-host", "inline-one-shot", "two-shot", false, false},
	} {
		t.Run(name, func(t *testing.T) {
			if c.ranks == 64 {
				t.Setenv("SHOAL_MAX_BLOCKS", "1") // the emulator runs every thread on one processor
			}
			w, gpus := c.machine.open(t, c.ranks, 2<<20)
			w.runEveryCollective(t, 512<<10)
			want := func(tr trial, kernel string) {
				choice := w.run(t, tr).choice
				if choice.Kernel != kernel || choice.Transports != c.transports {
					t.Errorf("%+v ran as %+v; want %s over %s", tr, choice, kernel, c.transports)
				}
			}
			want(trial{Collective: plan.AllReduce, Algorithm: shoal.DDAFlat, Protocol: shoal.LL, Type: shoal.Float32, Count: 16}, c.small)
			lines := w.run(t, trial{Collective: plan.AllGather, Algorithm: shoal.DDAFlat, Protocol: shoal.LL128, Type: shoal.Float32, Count: 999}).choice
			if (lines.Protocol == shoal.LL128) != c.lines {
				t.Errorf("asking for ll128 gave %+v", lines)
			}
			want(trial{Collective: plan.AllToAll, Algorithm: shoal.DDAFlat, Protocol: shoal.Simple, Type: shoal.Float32, Count: 999}, "exchange")
			want(fusedAllReduce(1), c.twoShot)

			w.registerAll(t)
			loaded, before := gpus.Traffic(0, 1).Loaded, w.ranks[0].Stats().DirectCalls
			want(fusedAllReduce(2), c.twoShot)
			pulled := gpus.Traffic(0, 1).Loaded > loaded
			if direct := w.ranks[0].Stats().DirectCalls > before; direct != c.direct || pulled != c.direct {
				t.Errorf("on registered memory the call was direct: %v, and read a peer's GPU: %v", direct, pulled)
			}
		})
	}
}

func TestEachPairGetsItsBestTransport(t *testing.T) {
	const host, pcie = "shared-host", "pcie"
	bridged := twoSockets
	bridged.link = func(from, to int) driver.Link { return driver.Link{Reachable: true, WholeLines: from/2 == to/2} }
	underAMD := gpuMachine{topology: strings.ReplaceAll(pcieTree(2, 1, 1), "GenuineIntel", "AuthenticAMD"), link: overPCIe}
	underIntel := gpuMachine{topology: pcieTree(2, 1, 1), link: overPCIe}
	for _, c := range []struct {
		machine  gpuMachine
		settings string
		want     []string
	}{
		{twoSockets, "", []string{pcie, pcie, pcie, host}},
		{twoSockets, "P2P_LEVEL=NVL", []string{host, host}},
		{twoSockets, "P2P_LEVEL=PIX", []string{pcie, host}},
		{twoSockets, "P2P_LEVEL=PHB", []string{pcie, pcie, pcie, host}},
		{twoSockets, "P2P_LEVEL=SYS", []string{pcie, pcie, pcie, pcie}},
		{twoSockets, "SHM_DISABLE=1", []string{pcie, pcie, pcie, "network"}},
		{bridged, "P2P_LEVEL=NVL", []string{"fabric", host}},
		{bridged, "", []string{"fabric", pcie, pcie, host}},
		{underAMD, "", []string{pcie}},
		{underIntel, "", []string{host}},
		{nvLinkMachine, "SHM_DISABLE=1", []string{"fabric"}},
		{nvLinkMachine, "P2P_LEVEL=LOC", []string{host}},
		{nvLinkMachine, "P2P_DISABLE=1", []string{host}},
		{nvLinkMachine, "P2P_DISABLE=1 SHM_DISABLE=1", []string{"network"}},
	} {
		t.Run(fmt.Sprint(c.settings, c.want), func(t *testing.T) {
			t.Setenv("SHOAL_SOCKET_IFNAME", "=lo")
			for setting := range strings.FieldsSeq(c.settings) {
				name, value, _ := strings.Cut(setting, "=")
				t.Setenv("NCCL_"+name, value)
			}
			w, gpus := c.machine.open(t, len(c.want)+1, 1<<20)
			w.wantTransports(t, gpus, c.want...)
			w.run(t, fusedAllReduce(0))
		})
	}
}

func TestPeerAccessThatIsReportedButBrokenIsNotUsed(t *testing.T) {
	file := filepath.Join(t.TempDir(), "log")
	t.Setenv("NCCL_DEBUG", "WARN")
	t.Setenv("NCCL_DEBUG_FILE", file)
	machine := twoSockets
	machine.broken = func(from, to int) bool { return from == 2 && to == 0 }
	w, gpus := machine.open(t, 4, 2<<20)
	w.wantTransports(t, gpus, "pcie", "shared-host", "pcie")
	w.runEveryCollective(t, 256<<10)
	if log, _ := os.ReadFile(file); !strings.Contains(string(log), "the GPU of rank 2 should reach the memory of ranks [0]") {
		t.Errorf("the log does not name the pair:\n%s", log)
	}
}

func TestOneDistantPeerChangesNothingBetweenTheOthers(t *testing.T) {
	t.Setenv("SHOAL_SOCKET_IFNAME", "=lo")
	t.Setenv("NCCL_SHM_DISABLE", "1")
	machine := nvLinkMachine
	machine.link = func(from, to int) driver.Link {
		near := from != 3 && to != 3
		return driver.Link{Reachable: near, WholeLines: near}
	}
	w, gpus := machine.open(t, 4, 4<<20)
	w.wantTransports(t, gpus, "fabric", "fabric", "network")
	w.runEveryCollective(t, 1<<20)
	w.registerAll(t)
	w.each(t, func(m *member) error { return m.passAround(1<<20, map[int]uint64{1: 1, 2: 1}[m.Rank()]) })
}

func TestQueuesAreMadeWhenACallNeedsThem(t *testing.T) {
	w, _ := nvLinkMachine.open(t, 4, 1<<20)
	held := func() (bytes []int) {
		for _, m := range w.ranks {
			bytes = append(bytes, m.Stats().ScratchBytes)
		}
		return bytes
	}
	fresh := held()
	w.each(t, func(m *member) error { return m.Barrier(background, shoal.OnStream(m.stream)) })

	// The first send is captured, and its receiver makes no call until it has been replayed.
	sender, receiver, data := w.ranks[0], w.ranks[2], letter(0, 2, 0, 999)
	out, in := sender.place(shoal.Uint8, data), receiver.take(len(data))
	must(t, sender.Wait(background, sender.stream))
	graph, err := sender.device.Capture(sender.stream, func() error { return sender.Send(background, out, 2, shoal.OnStream(sender.stream)) })
	must(t, err)
	must(t, errors.Join(sender.device.Replay(graph, sender.stream), sender.Wait(background, sender.stream), sender.device.DestroyGraph(graph)))
	must(t, errors.Join(receiver.Recv(background, in, 0), sameBytes(receiver.read(in), data)))
	for rank, bytes := range held() {
		if (bytes > fresh[rank]) != (rank == 2) {
			t.Errorf("rank %d went from %d bytes to %d; only the receiver should hold more", rank, fresh[rank], bytes)
		}
	}
}

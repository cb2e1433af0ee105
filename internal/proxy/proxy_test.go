package proxy

import (
	"bytes"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"go.uber.org/goleak"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/emulator"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/mem"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/backend"
	"github.com/shoal/shoal/internal/net/frame"
	"github.com/shoal/shoal/internal/net/plugin/plugintest"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/topo"
)

func TestMain(m *testing.M) {
	goleak.VerifyTestMain(m)
}

const slotBytes, channels = 128 << 10, 8

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// rig is two ranks' proxies, for which the test plays the kernels.
type rig struct {
	config   *config.Config
	gpu      driver.GPUDirect
	distance topo.Distance // from the GPU to the adapter
	// With rationed, the routes are, and only so many queues' worth of the budget is left.
	rationed   bool
	queuesLeft int
	proxies    [2]*Proxy
	ends       [2][channels]end
}

func newRig(network string, plugins ...string) *rig {
	r := &rig{config: config.Default()}
	r.config.SocketIfname, r.config.SHMDisable, r.config.Net, r.config.NetPlugins = "=lo", true, network, plugins
	return r
}

func (r *rig) connect(t testing.TB) {
	machine, err := emulator.New(emulator.Options{Devices: 2, GPUDirect: r.gpu})
	must(t, err)
	groups, err := bootstrap.Local(t.Context(), r.config, 2)
	must(t, err)
	var errs [2]error
	var opening sync.WaitGroup
	for rank, group := range groups {
		device, err := machine.Open(rank)
		must(t, err)
		heap, err := mem.NewHeap(device, false)
		must(t, err)
		t.Cleanup(func() { must(t, heap.Close()) })
		opening.Go(func() {
			errs[rank] = r.open(t, group, Options{Heap: heap, Monitor: health.NewMonitor(group, r.config), Config: r.config, Rank: rank})
		})
	}
	opening.Wait()
	must(t, errors.Join(errs[:]...))
	t.Cleanup(func() {
		r.proxies[0].Stop()
		r.proxies[1].Stop()
		must(t, errors.Join(groups[0].Close(nil), groups[1].Close(nil), r.proxies[0].Network.Close(), r.proxies[1].Network.Close()))
	})
}

func (r *rig) open(t testing.TB, group *bootstrap.Group, options Options) (err error) {
	options.Network, err = net.Open(t.Context(), group, r.config, net.Options{
		Channels: channels, MaxBytes: slotBytes, Proxied: true, Failed: func(err error) { t.Error(err) },
		Choose: func(adapter.Network) (int, topo.Distance) { return 0, r.distance },
	})
	if err != nil {
		return err
	}
	p, err := New(options)
	if err != nil {
		return err
	}
	p.rationed = rationedBytes - r.queuesLeft*plan.Depth*slotBytes
	var routes []Route
	for channel := range channels {
		e := &r.ends[p.Rank][channel]
		*e = end{Path: kernels.Path{SlotBytes: slotBytes}, sent: backend.FirstCount(), received: backend.FirstCount()}
		routes = append(routes, Route{1 - p.Rank, channel, true, r.rationed, &e.Path}, Route{1 - p.Rank, channel, false, r.rationed, &e.Path})
	}
	r.proxies[p.Rank] = p
	return p.Connect(t.Context(), routes)
}

// end is a block's end of a path. The emulator's addresses are the host's.
type end struct {
	kernels.Path
	sent, received uint32
}

func fifo(address driver.Ptr) *kernels.Fifo { return (*kernels.Fifo)(memory.Pointer(address)) }

func slot(slots driver.Ptr, number uint32) []byte {
	return unsafe.Slice((*byte)(memory.Pointer(slots+uintptr(number%plan.Depth*slotBytes))), slotBytes)
}

func (e *end) send(data []byte, length int) bool {
	if e.sent-uint32(fifo(e.In).Released.Load()) == plan.Depth {
		return false
	}
	copy(slot(e.OutSlots, e.sent), data)
	fifo(e.Out).Headers[e.sent%plan.Depth].Note[0] = uint64(length)
	fifo(e.Out).Post(e.sent, uint64(e.sent))
	e.sent++
	return true
}

func (e *end) receive(t testing.TB, want []byte) bool {
	fifo(e.Out).Wanted.Store(uint64(e.received + 1))
	signature, _, ok := fifo(e.In).Poll(e.received)
	if !ok {
		return false
	}
	if signature != uint64(e.received) || !bytes.HasPrefix(slot(e.InSlots, e.received), want) {
		t.Fatalf("message %d arrived changed", e.received)
	}
	e.received++
	fifo(e.Out).Released.Store(uint64(e.received))
	return true
}

// exchange moves a few messages on every path, and returns the most helpers that it saw awake.
func (r *rig) exchange(t *testing.T, length int) (helpers int32) {
	const messages = 10
	contents := func(channel int, number uint32) []byte {
		return bytes.Repeat([]byte{byte(channel), byte(number)}, length/2)
	}
	last, deadline := r.ends[0][0].sent+messages, time.Now().Add(30*time.Second)
	for done := false; !done; runtime.Gosched() {
		done = true
		for i := range 2 * channels {
			e := &r.ends[i%2][i/2]
			if e.sent != last {
				e.send(contents(i/2, e.sent), length)
			}
			if e.received != last {
				done = false
				e.receive(t, contents(i/2, e.received))
			}
		}
		if helpers = max(helpers, r.proxies[0].helping.Load()); time.Now().After(deadline) {
			t.Fatal("the messages did not arrive")
		}
	}
	return helpers
}

// start leaves the proxies no driver to call.
func (r *rig) start(t *testing.T) {
	for _, p := range r.proxies {
		device := p.Heap.Device
		p.Heap.Device = nil
		t.Cleanup(func() { p.Heap.Device = device })
		p.Start()
	}
}

func TestHelpersWakeOnlyForBulkyMessages(t *testing.T) {
	r := newRig(config.TCP)
	r.config.SocketThreads = 3
	r.connect(t)
	r.start(t)
	if helpers := r.exchange(t, 64); helpers != 0 {
		t.Errorf("%d helpers woke for short messages", helpers)
	}
	helpers := int32(0)
	for try := 0; try < 20 && helpers == 0; try++ {
		helpers = r.exchange(t, slotBytes)
	}
	if helpers == 0 || helpers > 2 {
		t.Errorf("%d helpers woke for long messages", helpers)
	}
	for deadline := time.Now().Add(10 * time.Second); r.proxies[0].helping.Load() != 0; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("a helper stays awake")
		}
	}
	if held := r.proxies[0].Network.Bytes(); held != 0 {
		t.Errorf("the network holds %d bytes to copy through", held)
	}
}

func TestWhereTheSlotsLie(t *testing.T) {
	both := driver.GPUDirect{DmaBuf: true, PeerMemory: true, NeedsFlush: true}
	for name, c := range map[string]struct {
		change                  func(*rig)
		dmaBufs, receives, send bool
	}{
		"dma-buf":           {func(*rig) {}, true, true, true},
		"dma-buf disabled":  {func(r *rig) { r.config.DmaBuf = false }, false, true, true},
		"only peer memory":  {func(r *rig) { r.gpu.DmaBuf = false }, false, true, true},
		"no reading":        {func(r *rig) { r.config.GDRRead = false }, true, true, false},
		"a distant adapter": {func(r *rig) { r.distance = topo.OneNode }, false, false, false},
		"a higher level":    {func(r *rig) { r.distance, r.config.GDRLevel = topo.TwoNodes, "SYS" }, true, true, true},
		"C2C":               {func(r *rig) { r.distance, r.gpu.OnC2C = topo.OneNode, true }, true, true, true},
	} {
		t.Run(name, func(t *testing.T) {
			// What this plugin receives for a GPU is wrong until it is flushed.
			plugin := plugintest.Build(t, 12, "MEMORY_KINDS=kHost|kDevice|kDmaBuf", "LATE_WRITES=1")
			r := newRig(config.Plugin, plugin.Path)
			r.gpu = both
			c.change(r)
			t.Cleanup(func() {
				if dmaBufs := plugin.Count("dmabuf_regions"); dmaBufs > 0 != c.dmaBufs {
					t.Errorf("%d dma-bufs were registered", dmaBufs)
				}
			})
			r.connect(t)
			r.start(t)
			r.exchange(t, 5000)
			if p := r.proxies[0]; p.OnDevice(false) != c.receives || p.OnDevice(true) != c.send {
				t.Errorf("got %v", p)
			}
		})
	}
}

func TestQueuesBeyondTheBudgetLieOnTheHost(t *testing.T) {
	plugin := plugintest.Build(t, 12, "MEMORY_KINDS=kHost|kDevice|kDmaBuf", "LATE_WRITES=1")
	r := newRig(config.Plugin, plugin.Path)
	r.gpu, r.rationed, r.queuesLeft = driver.GPUDirect{DmaBuf: true, NeedsFlush: true}, true, 5
	r.connect(t)
	device := r.proxies[0].Heap.Device
	r.start(t)
	r.exchange(t, 5000)
	onGPU := 0
	for _, e := range r.ends[0] {
		for _, slots := range []driver.Ptr{e.InSlots, e.OutSlots} {
			if _, _, err := device.Allocation(slots); err == nil {
				onGPU++
			}
		}
	}
	if onGPU != r.queuesLeft {
		t.Errorf("%d of %d queues lie on the GPU; want %d", onGPU, 2*channels, r.queuesLeft)
	}
}

// counter is an outbox and an inbox that count their calls.
type counter struct {
	calls *atomic.Int64
	sent  uint32
}

func (c *counter) Send(uint64, int) { c.calls.Add(1); c.sent++ }
func (c *counter) Sent() uint32     { c.calls.Add(1); return backend.FirstCount() + c.sent }
func (c *counter) Receive(uint32) (frame.Header, bool) {
	c.calls.Add(1)
	return frame.Header{}, false
}

func TestIdleRelaysCostTheNetworkNothing(t *testing.T) {
	const count, busy = 10_000, 7777
	var calls atomic.Int64
	relays := make([]*relay, count)
	for i := range relays {
		relays[i] = newRelay(new(kernels.Fifo), new(kernels.Fifo))
		queue := &counter{calls: &calls}
		relays[i].outbox, relays[i].inbox = queue, queue
	}
	s := server{Proxy: &Proxy{threads: 1}}
	s.relays.Store(&relays)
	relays[busy].fromKernel.Post(backend.FirstCount(), 1)
	for range count/scanWidth + 1 {
		s.pass(scanWidth)
	}
	if released := uint32(relays[busy].toKernel.Released.Load()); released != backend.FirstCount()+1 || calls.Load() != 2 || len(s.active) != 1 {
		t.Errorf("one message took %d calls, and left %d relays active", calls.Load(), len(s.active))
	}
	if allocations := testing.AllocsPerRun(lingerPasses, func() { s.pass(scanWidth) }); allocations > 0 || len(s.active) != 0 {
		t.Errorf("a pass allocates %v times, and %d relays stay active", allocations, len(s.active))
	}
}

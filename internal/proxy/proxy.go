// Package proxy plays the far end of each path to a peer across the network. The network sends from the kernels' own
// slots and receives into them, so the proxy moves only flags, and knows nothing of calls or plans. A call is still one
// kernel, ordered on its stream and fit for a graph.
//
//	sending kernel      proxy      network      proxy      receiving kernel
//	   header -------->  Send  ---- frame ---> Receive --------> header
//	 Released <--------  Sent                  Receive <-------- Released, Wanted
//
// A slot belongs to the network from the kernel's header until Released passes it, and the other way round.
package proxy

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/mem"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/net/backend"
)

const (
	fifoBytes = int(unsafe.Sizeof(kernels.Fifo{}))
	// usualThreads is the most that the proxy takes by itself, and mostThreads the most that NCCL allows.
	usualThreads, mostThreads = 8, 16
)

// Options describes a rank to its proxy.
type Options struct {
	Heap    *mem.Heap
	Monitor *health.Monitor
	Config  *config.Config
	Network *net.Transport
	Rank    int
	// Fabric lists the other ranks of the Group that are on a fabric with this one. Without any, the group may be nil.
	Group  *bootstrap.Group
	Fabric []int
}

// Proxy serves one rank's kernels. Only it uses the network.
type Proxy struct {
	Options
	// placement belongs to Connect, and direct repeats its receives for other goroutines.
	placement          placement
	direct             atomic.Bool
	label, directLabel string
	rails              map[port]rail
	// failedHolders, of which the log has been told, belongs to Connect.
	failedHolders []int
	// rationed, the bytes of such routes on GPUs, belongs to Connect.
	rationed int
	memory   slotMemory
	// byChannel belongs to Connect. Relays is replaced whenever it grows.
	byChannel map[[2]int]*relay
	relays    atomic.Pointer[[]*relay]

	// threads counts the leader and its helpers, of which helping are awake. A helper wakes for each token in summons.
	threads int
	helping atomic.Int32
	summons chan struct{}

	pacer
	settled atomic.Pointer[func() bool] // see RestWhile
	// adding keeps queues from being added to a network that is being drained.
	adding   sync.Mutex
	stopping atomic.Bool
	running  sync.WaitGroup
}

// New returns a proxy with no relays.
func New(options Options) (*Proxy, error) {
	p := &Proxy{Options: options, byChannel: map[[2]int]*relay{}, threads: 1, summons: make(chan struct{})}
	p.network = p.Network
	p.relays.Store(new([]*relay))
	p.placement, p.label = p.place(), p.Network.String()
	p.directLabel = p.label + " GDRDMA"
	p.direct.Store(p.placement.receives)
	p.findRails()
	traits := p.Network.Traits()
	if traits.Parallel {
		p.threads = threadsFor(p.Config.SocketThreads, p.Network.Processors())
	}
	if traits.CallsDriver {
		return p, p.rehearse()
	}
	return p, nil
}

// threadsFor leaves the program one of the rank's processors.
func threadsFor(setting, processors int) int {
	if setting > 0 {
		return min(setting, mostThreads)
	}
	return min(max(processors-1, 1), usualThreads)
}

// Label names the network and the adapter, and says GDRDMA where GPUDirect is in use. It allocates nothing.
func (p *Proxy) Label() string {
	if p.direct.Load() {
		return p.directLabel
	}
	return p.label
}

// String is for the log.
func (p *Proxy) String() string {
	return fmt.Sprintf("Proxy: up to %d thread(s); %v", p.threads, p.placement)
}

// Route is one direction of a kernel's path, and the network's channel that carries it.
type Route struct {
	Peer, Channel int
	Sends         bool
	// Rationed says that the route is of a kind that a rank may have to every other, so it shares a budget of GPU memory.
	Rationed bool
	// Path has its SlotBytes.
	Path *kernels.Path
}

// Connect gives each route its flags and slots, and starts to serve them. Each may be given once, by one goroutine at a
// time. It waits for the peers' processes, if the network has to register the slots, but not for their calls.
func (p *Proxy) Connect(ctx context.Context, routes []Route) error {
	if err := p.add(ctx, routes); err != nil {
		return err
	}
	p.Rouse()
	return p.Network.Connected(ctx)
}

func (p *Proxy) add(ctx context.Context, routes []Route) error {
	p.adding.Lock()
	defer p.adding.Unlock()
	if p.stopping.Load() {
		return fault.Sentinels[fault.Closed]
	}
	if err := p.addRelays(routes); err != nil {
		return err
	}
	routes, err := p.addQueuesBeyondBudget(routes)
	if err != nil {
		return err
	}
	routes, err = p.addQueuesOnRails(ctx, routes)
	if err != nil {
		return err
	}
	for _, sends := range [...]bool{true, false} {
		if err := p.addQueues(slices.DeleteFunc(slices.Clone(routes), func(r Route) bool { return r.Sends != sends })); err != nil {
			return err
		}
	}
	return nil
}

func (p *Proxy) addRelays(routes []Route) error {
	var fresh []Route
	seen := map[[2]int]bool{}
	for _, route := range routes {
		if key := [2]int{route.Peer, route.Channel}; p.byChannel[key] == nil && !seen[key] {
			fresh, seen[key] = append(fresh, route), true
		}
	}
	if fresh == nil {
		return nil
	}
	fifos, err := p.Heap.Alloc(mem.Pinned, 2*len(fresh)*fifoBytes)
	if err != nil {
		return err
	}
	relays := slices.Clone(*p.relays.Load())
	for i, route := range fresh {
		in, out := 2*i*fifoBytes, (2*i+1)*fifoBytes
		route.Path.In, route.Path.Out = fifos.Address+uintptr(in), fifos.Address+uintptr(out)
		r := newRelay(memory.At[kernels.Fifo](fifos.Host, in), memory.At[kernels.Fifo](fifos.Host, out))
		r.rationed = route.Rationed
		p.byChannel[[2]int{route.Peer, route.Channel}], relays = r, append(relays, r)
	}
	p.relays.Store(&relays)
	return nil
}

// addQueues takes routes of one direction.
func (p *Proxy) addQueues(routes []Route) error {
	queues, err := p.allocate(routes)
	p.attach(routes, queues)
	return err
}

func (p *Proxy) attach(routes []Route, queues []queue) {
	for i, q := range queues {
		route := routes[i]
		r := p.byChannel[[2]int{route.Peer, route.Channel}]
		r.mu.Lock()
		if route.Sends {
			if route.Path.OutSlots = q.forKernel; !moved(r.outbox, q.Slots) {
				r.outbox = p.Network.Outbox(route.Peer, route.Channel, q.Slots)
			}
		} else if route.Path.InSlots = q.forKernel; !moved(r.inbox, q.Slots) {
			r.inbox = p.Network.Inbox(route.Peer, route.Channel, q.Slots)
		}
		r.mu.Unlock()
	}
}

// RestWhile spares the proxy frequent looks at the flags while settled says that no kernel is queued or running, and
// that none can start without Rouse. That function must neither block nor call the driver.
func (p *Proxy) RestWhile(settled func() bool) { p.settled.Store(&settled) }

func (p *Proxy) asked() bool { return slices.ContainsFunc(*p.relays.Load(), (*relay).due) }

func (p *Proxy) load() load {
	if driven, is := p.Network.Queues.(backend.Driven); is && driven.NeedsFlush() || p.asked() {
		return underWay
	}
	if settled := p.settled.Load(); settled != nil && (*settled)() {
		return announced
	}
	return unannounced
}

// Start starts the threads. They end at Stop, or when the communicator fails.
func (p *Proxy) Start() { p.running.Go(func() { p.Network.Run(p.lead) }) }

// Stop returns when the network has been told of all that finished kernels sent, or the communicator has failed. The
// proxy does not use the network afterwards, but the network uses the slots until it is closed.
func (p *Proxy) Stop() {
	p.adding.Lock()
	p.stopping.Store(true)
	p.adding.Unlock()
	p.roused.raise()
	p.Network.Interrupt()
	p.running.Wait()
}

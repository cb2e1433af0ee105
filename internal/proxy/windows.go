package proxy

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/mem"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/backend"
	"github.com/shoal/shoal/internal/net/poll"
	"github.com/shoal/shoal/internal/onesided"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

const (
	ringBytes = kernels.RingSlots * kernels.RingSlotBytes
	// maxCells bounds the pairs of a peer and a counter that a rank can use.
	maxCells = 1 << 17
	// outgoingNumber names the commands' data to the agent, as memory that is only a source.
	outgoingNumber = -1
)

// Windows stands between a GPU's one-sided kernels and the rank's agent. Like the proxy, its thread makes no call to the
// GPU's driver.
type Windows struct {
	pacer
	Agent *onesided.Agent
	// Arguments is what the kernels need, apart from their Comm and their Count.
	Arguments kernels.Remote

	heap      *mem.Heap
	placement placement
	rings     *kernels.Rings
	outgoing  uintptr
	sink      deliveries
	// files holds the dma-bufs of windows, by number. Its users take turns.
	files map[int]*os.File

	// mu guards what follows. The commands before next have been started, and those that are busy have not ended.
	mu      sync.Mutex
	next    uint64
	puts    [kernels.RingSlots]onesided.Put
	busy    [kernels.RingSlots]bool
	traffic map[int]uint64

	launched, stopping atomic.Bool
	running            sync.WaitGroup
}

// NewWindows takes over the network, unless it fails. It makes the agent, and gives it its Sink.
func NewWindows(heap *mem.Heap, options onesided.Options) (*Windows, error) {
	cells := min(options.Group.Size()*call.Counters, maxCells)
	pinned, err := heap.Alloc(mem.Pinned, 2*ringBytes+8*cells+int(unsafe.Sizeof(kernels.Rings{})))
	if err != nil {
		return nil, err
	}
	state, err := heap.Alloc(mem.Scratch, 8*cells+int(unsafe.Sizeof(kernels.RemoteState{})))
	if err != nil {
		return nil, err
	}
	const arrivedAt = 2 * ringBytes
	ringsAt, onHost := arrivedAt+8*cells, uintptr(unsafe.Pointer(&pinned.Host[0]))
	w := &Windows{
		heap: heap, rings: memory.At[kernels.Rings](pinned.Host, ringsAt), outgoing: onHost, files: map[int]*os.File{}, traffic: map[int]uint64{},
		Arguments: kernels.Remote{
			Outgoing: pinned.Address, Incoming: pinned.Address + ringBytes, Arrived: pinned.Address + arrivedAt,
			Rings: pinned.Address + uintptr(ringsAt), Taken: state.Address, State: state.Address + uintptr(8*cells),
		},
	}
	for i := range w.rings.Commands {
		w.rings.Commands[i].Turn.Store(uint64(i) * kernels.Phases)
	}
	w.sink = deliveries{
		rings: w.rings, data: onHost + ringBytes, monitor: options.Monitor, due: make(chan struct{}, 1), cells: map[[2]int]uint32{},
		arrived: unsafe.Slice(memory.At[atomic.Uint64](pinned.Host, arrivedAt), cells),
	}
	if !options.Network.Traits().CallsDriver {
		w.placement = (&Options{Heap: heap, Config: options.Config, Network: options.Network}).place()
	}
	w.network, options.Sink = options.Network, &w.sink
	w.Agent = onesided.NewAgent(options)
	w.Agent.Expose(onesided.HostExposure(outgoingNumber, onHost, ringBytes))
	return w, nil
}

// Start starts the threads. They end at Stop, or when the communicator fails. Deliver must launch the kernel of that name,
// and may block.
func (w *Windows) Start(deliver func()) {
	w.running.Go(func() {
		w.pace(poll.Spinner{Crowded: w.network.Processors() <= 2}, w, func(_, sleeps bool) bool {
			moved := w.serveCommands()
			return w.Agent.Pass(sleeps && !moved) || moved
		})
		w.sink.announce() // so that the other goroutine sees the end
	})
	w.running.Go(func() { w.sink.keepDelivering(w.ended, deliver) })
}

// Rouse says that a kernel has been launched, or captured in a graph.
func (w *Windows) Rouse() {
	if !w.launched.Load() {
		w.launched.Store(true)
	}
	w.pacer.Rouse()
}

func (w *Windows) ended() bool { return w.stopping.Load() || w.Agent.Monitor.Err() != nil }

func (w *Windows) asked() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.posted() || slices.Contains(w.busy[:], true)
}

// load leaves out what the agent has under way, since the network announces its progress.
func (w *Windows) load() load {
	switch {
	case w.asked() || w.Delivering():
		return underWay
	case w.launched.Load():
		return unannounced
	}
	return announced
}

// Stop returns when the threads have ended.
func (w *Windows) Stop() {
	w.stopping.Store(true)
	w.Rouse()
	w.running.Wait()
}

// Close follows Stop, and must come before the heap's.
func (w *Windows) Close() error {
	err := w.Agent.Close()
	for _, file := range w.files {
		err = errors.Join(err, file.Close())
	}
	return err
}

// GPUDirect reports whether adapters write windows, and whether they read them.
func (w *Windows) GPUDirect() (writes, reads bool) { return w.placement.receives, w.placement.sends }

// Expose lets peers put into a window.
func (w *Windows) Expose(number int, own call.Region) {
	e := onesided.Exposure{Number: number, Address: own.Device, Bytes: own.Bytes, OnDevice: true}
	exposed := &backend.Exposed{
		Memory:     adapter.Memory{Address: own.Device, Bytes: own.Bytes, OnDevice: true, Ordered: w.placement.fence},
		NeedsFlush: w.placement.flush,
	}
	if own.Bytes > 0 && w.placement.peerMemory {
		e.Exposed = exposed
	}
	if own.Bytes > 0 && w.placement.dmaBuf {
		if file, err := exportDmaBuf(w.heap.Device, &exposed.Memory); err == nil {
			e.Exposed, w.files[number] = exposed, file
		} else if e.Exposed == nil {
			w.Agent.Log.Warn("puts into a window pass through host memory, which is slower than GPUDirect: " + err.Error())
		}
	}
	w.Agent.Expose(e)
}

// Withdraw undoes Expose.
func (w *Windows) Withdraw(ctx context.Context, number int) error {
	err := w.Agent.Withdraw(ctx, number)
	if file := w.files[number]; file != nil {
		delete(w.files, number)
		err = errors.Join(err, file.Close())
	}
	return err
}

// Delivering reports whether kernels have arrivals to copy into windows.
func (w *Windows) Delivering() bool { return w.rings.Delivered.Load() != w.rings.Posted.Load() }

// Collect gives the agent what finished kernels have posted.
func (w *Windows) Collect() {
	if w.serveCommands() {
		w.pacer.Rouse()
	}
}

// CellOf returns where the kernels count a peer's signals.
func (w *Windows) CellOf(peer, counter int) (uint32, error) { return w.sink.cellOf(peer, counter) }

func (w *Windows) serveCommands() (moved bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for w.startCommand() {
		w.next, moved = w.next+1, true
	}
	for slot := range w.busy {
		if !w.busy[slot] || !w.puts[slot].Done() {
			continue
		}
		command, step := &w.rings.Commands[slot], uint64(kernels.RingSlots*kernels.Phases-kernels.SlotPosted)
		if command.Put.Flags != 0 {
			step = kernels.SlotAnswered - kernels.SlotPosted
		}
		w.busy[slot], moved = false, true
		command.Turn.Add(step)
	}
	return moved
}

// posted reports whether a kernel has left the next command. It needs the lock.
func (w *Windows) posted() bool {
	return w.rings.Commands[w.next%kernels.RingSlots].Turn.Load() == w.next*kernels.Phases+kernels.SlotPosted
}

func (w *Windows) startCommand() (started bool) {
	if !w.posted() {
		return false
	}
	slot := w.next % kernels.RingSlots
	command, p := &w.rings.Commands[slot], &w.puts[slot]
	c := &command.Put
	p.Peer, p.Window, p.Offset, p.Bytes, p.Counter = int(c.Peer), int(c.Window), int(c.Offset), int(c.Bytes), int(c.Signal)+onesided.NoCounter
	p.Src, p.OnDevice, p.Confirm = w.outgoing+uintptr(slot)*kernels.RingSlotBytes, false, c.Flags&kernels.Confirm != 0
	if c.Flags&kernels.ReadInPlace == 0 {
		w.Agent.Start(p)
	} else {
		p.Src = c.Src
		if started, known := w.Agent.StartFromDevice(p); !started {
			if known {
				command.Turn.Add(kernels.SlotRefused - kernels.SlotPosted)
			}
			return known
		}
	}
	w.busy[slot] = true
	w.traffic[p.Peer] += c.Bytes
	return true
}

// AddTraffic adds the bytes that have been put to each peer.
func (w *Windows) AddTraffic(byPeer []uint64) {
	w.Collect()
	w.mu.Lock()
	defer w.mu.Unlock()
	for peer, bytes := range w.traffic {
		byPeer[peer] += bytes
	}
}

// AppendWaits adds the puts that have not left their slots.
func (w *Windows) AppendWaits(waits []health.Wait, hasDeadline bool) []health.Wait {
	for slot := range w.rings.Commands {
		command := &w.rings.Commands[slot]
		turn := command.Turn.Load()
		if put := command.Put; turn%kernels.Phases == kernels.SlotPosted && command.Turn.Load() == turn {
			shape := call.Shape{Collective: plan.Put, Type: reduce.Uint8, Root: int32(put.Peer), Count: int(put.Bytes)}
			waits = append(waits, health.Wait{
				Track: health.DeviceTransfers, Shape: shape.Pack(), Peer: int(put.Peer), Progress: turn + w.puts[slot].Progress(), HasDeadline: hasDeadline,
			})
		}
	}
	return waits
}

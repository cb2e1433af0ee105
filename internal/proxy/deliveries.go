package proxy

import (
	"bytes"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/reduce"
)

const (
	// waiterTime is how long a kernel that already waits has to deliver, before another is launched.
	waiterTime = 100 * time.Microsecond
	// That launch may be held up by work which in turn waits for the origin. So after stallTime without a delivery, up to
	// maxSpilledBytes wait in ordinary memory, and the origin can go on.
	stallTime       = 100 * time.Millisecond
	maxSpilledBytes = 4 << 30
)

// deliveries implements onesided.Sink for windows on a GPU, through a ring in host memory that kernels empty.
type deliveries struct {
	rings   *kernels.Rings
	data    uintptr
	monitor *health.Monitor
	// due has a token when something may have to be delivered.
	due chan struct{}

	// The agent's lock guards these. Of the writes that were taken, those that the ring has had no room for are spilled.
	taken        uint64
	spilled      []spill
	spilledBytes int
	signals      []heldSignal
	// The count of deliveries has been seen since then.
	seen  uint64
	since time.Time

	arrived  []atomic.Uint64
	counting sync.Mutex
	cells    map[[2]int]uint32
}

type spill struct {
	to   uintptr
	data []byte
}

// heldSignal waits for the writes up to a mark.
type heldSignal struct {
	mark uint64
	cell uint32
}

func (d *deliveries) cellOf(peer, counter int) (uint32, error) {
	d.counting.Lock()
	defer d.counting.Unlock()
	cell, has := d.cells[[2]int{peer, counter}]
	if !has {
		if cell = uint32(len(d.cells)); int(cell) == len(d.arrived) {
			return 0, fault.Invalidf("a GPU counts at most %d pairs of a distant peer and a signal; use fewer contexts or indexes", cell)
		}
		d.cells[[2]int{peer, counter}] = cell
	}
	return cell, nil
}

// post reports false if the ring is full.
func (d *deliveries) post(to uintptr, from unsafe.Pointer, length int) bool {
	number := d.rings.Posted.Load()
	if number-d.rings.Delivered.Load() == kernels.RingSlots {
		return false
	}
	slot := number % kernels.RingSlots
	reduce.Copy(memory.Pointer(d.data+uintptr(slot)*kernels.RingSlotBytes), from, length)
	d.rings.Deliveries[slot] = kernels.Delivery{To: uint64(to), Bytes: uint64(length)}
	d.rings.Posted.Store(number + 1)
	d.announce()
	return true
}

func (d *deliveries) announce() {
	select {
	case d.due <- struct{}{}:
	default:
	}
}

func (d *deliveries) Write(to, from uintptr, length int) bool {
	if d.Landed(d.taken) {
		d.seen, d.since = d.taken, time.Now()
	}
	if len(d.spilled) > 0 || !d.post(to, memory.Pointer(from), length) {
		if !d.Stalled() || d.spilledBytes > maxSpilledBytes {
			return false
		}
		d.spilled = append(d.spilled, spill{to, bytes.Clone(unsafe.Slice((*byte)(memory.Pointer(from)), length))})
		d.spilledBytes += length
	}
	d.taken++
	return true
}

func (d *deliveries) Signal(peer, counter int) {
	cell, err := d.cellOf(peer, counter)
	if err != nil {
		_ = d.monitor.Fail(err)
		return
	}
	d.signals = append(d.signals, heldSignal{d.taken, cell})
	d.Advance()
}

func (d *deliveries) Mark() uint64 { return d.taken }

func (d *deliveries) Landed(mark uint64) bool { return d.rings.Delivered.Load() >= mark }

func (d *deliveries) Stalled() bool {
	if delivered := d.rings.Delivered.Load(); delivered != d.seen {
		d.seen, d.since = delivered, time.Now()
	}
	return d.seen != d.taken && time.Since(d.since) > stallTime
}

func (d *deliveries) Advance() (moved bool) {
	for len(d.spilled) > 0 && d.post(d.spilled[0].to, unsafe.Pointer(&d.spilled[0].data[0]), len(d.spilled[0].data)) {
		d.spilledBytes -= len(d.spilled[0].data)
		d.spilled[0], d.spilled, moved = spill{}, d.spilled[1:], true
	}
	counted := 0
	for ; counted < len(d.signals) && d.Landed(d.signals[counted].mark); counted++ {
		d.arrived[d.signals[counted].cell].Add(1)
	}
	d.signals = slices.Delete(d.signals, 0, counted)
	return moved || counted > 0
}

// keepDelivering has a kernel launched for whatever no waiting kernel takes.
func (d *deliveries) keepDelivering(ended func() bool, deliver func()) {
	const longestPause = 10 * time.Millisecond
	for !ended() {
		<-d.due
		for pause, before := waiterTime, d.rings.Delivered.Load(); before != d.rings.Posted.Load() && !ended(); {
			time.Sleep(pause)
			if delivered := d.rings.Delivered.Load(); delivered != before {
				pause, before = waiterTime, delivered
			} else {
				deliver()
				pause = min(2*pause, longestPause)
			}
		}
	}
}

package gpu

import (
	"cmp"
	"slices"
	"time"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/plan"
)

const (
	// From copyEngineBytes on, a put outlasts the start of a copy engine. A kernel moves unaligned data slowly, so there the
	// limit is lower.
	copyEngineBytes, unalignedCopyEngineBytes = 8 << 20, 256 << 10
	// maxLooks bounds the launches of a wait on the stream. One that needs more spins in its last.
	maxLooks = 16
	// signalDoorbell follows the doorbells of collectives and transfers.
	signalDoorbell = conn.Transfers + 1
)

// accessList is the work of one launch, and of the copy engines before it.
type accessList struct {
	puts, signals, waits []kernels.Access
	// moved has both kinds of put.
	moved  []kernels.Access
	single kernels.SingleAccesses
	few    kernels.FewAccesses
	many   kernels.ManyAccesses
}

func (l *accessList) length() int { return len(l.puts) + len(l.signals) + len(l.waits) }

// conflicts reports whether a put must follow one of the list's.
func (l *accessList) conflicts(put *kernels.Access) bool {
	for i := range l.moved {
		earlier := &l.moved[i]
		overlap := func(a, b driver.Ptr) bool { return a < b+uintptr(put.Amount) && b < a+uintptr(earlier.Amount) }
		if overlap(earlier.Target, put.Target) || overlap(earlier.Target, put.Own) || overlap(earlier.Own, put.Target) {
			return true
		}
	}
	return false
}

// LaunchOneSided is Launch for puts and signals to ranks whose memory is mapped, and waits for those ranks. The waits come last.
func (e *Engine) LaunchOneSided(calls []call.OneSided, streams []driver.Stream) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := cmp.Or(e.monitor.Err(), e.checkResumed()); err != nil {
		return err
	}
	o, err := e.beginOneSided(calls, streams[0])
	if err == nil {
		err = e.amid(streams[1:], o, func() error { return e.launchAccesses(calls, o) })
	}
	if err != nil {
		return e.monitor.Fail(err)
	}
	return nil
}

// beginOneSided counts a launch that has both puts and waits among the puts.
func (e *Engine) beginOneSided(calls []call.OneSided, stream driver.Stream) (o *order, err error) {
	s := &e.oneSided
	puts, waits := calls[0].Collective != plan.WaitSignal, calls[len(calls)-1].Collective == plan.WaitSignal
	own, other := &e.puts, &e.waits
	if !puts {
		own, other = other, own
	}
	if o, err = e.beginIn(own, stream); err != nil || !waits {
		return o, err
	}
	if puts || s.putsWait {
		_, err = e.follow(other, stream, o.capture)
	}
	s.putsWait = puts || s.putsWait && o.capture != 0
	return o, err
}

func (e *Engine) launchAccesses(calls []call.OneSided, o *order) error {
	e.recordOneSided(calls)
	for i := range calls {
		c := &calls[i]
		if c.Puts() && c.Src.Bytes > 0 {
			if err := e.listPut(c, o); err != nil {
				return err
			}
		}
		if c.Collective != plan.Put {
			if err := e.listCount(c, o); err != nil {
				return err
			}
		}
	}
	return e.flushAccesses(o, true)
}

func (e *Engine) recordOneSided(calls []call.OneSided) {
	e.transfers.Lock()
	defer e.transfers.Unlock()
	for i := range calls {
		e.recordQueued(calls[i].Pack(), time.Now())
	}
}

// listPut drops a put to a window that either rank has closed.
func (e *Engine) listPut(c *call.OneSided, o *order) error {
	l, w := &e.oneSided.pending, e.windowNumbered(c.Window.Number)
	if w == nil {
		return nil
	}
	base, open := e.reach(w, int(c.Root), o)
	put := kernels.Access{Own: c.Src.Device, Target: base + uintptr(c.Offset), Amount: uint64(c.Src.Bytes)}
	if !open || put.Own == put.Target {
		return nil
	}
	if max(l.length(), len(l.moved)) == kernels.ManyAccessCapacity || l.conflicts(&put) {
		if err := e.flushAccesses(o, false); err != nil {
			return err
		}
	}
	if l.moved = append(l.moved, put); e.suitsCopyEngine(&put) {
		e.oneSided.copies.Add(put.Target, put.Own, c.Src.Bytes)
		return nil
	}
	put.EndTile = uint32(l.tiles() + call.CeilDiv(c.Src.Bytes, kernels.TilePacks*call.ChunkAlignment*e.oneSided.lanes))
	l.puts = append(l.puts, put)
	return nil
}

func (l *accessList) tiles() int {
	if len(l.puts) == 0 {
		return 0
	}
	return int(l.puts[len(l.puts)-1].EndTile)
}

func (e *Engine) suitsCopyEngine(put *kernels.Access) bool {
	if e.sharedContext { // a copy could be queued behind a peer's, which follows a wait for this rank
		return false
	}
	aligned := (put.Own|put.Target)%call.ChunkAlignment == 0
	return put.Amount >= copyEngineBytes || !aligned && put.Amount >= unalignedCopyEngineBytes
}

// listCount lists a signal or a wait, which joins an earlier one on the same counter.
func (e *Engine) listCount(c *call.OneSided, o *order) error {
	s, peer := &e.oneSided, int(c.Root)
	l, own, seat := &s.pending, s.counters.Bases[e.rank], e.seatOf(peer)
	list, count := &l.waits, kernels.Access{
		Own: own + e.counterAt(signalsTaken, seat, c.Counter), Target: own + e.counterAt(signalsArrived, seat, c.Counter),
		Amount: uint64(c.Count), Rank: uint32(peer),
	}
	if c.Signals() {
		base, open := e.reach(s.counters, peer, o)
		if !open {
			return nil
		}
		list, count.Amount = &l.signals, 1
		count.Own, count.Target = own+e.counterAt(signalsSent, seat, c.Counter), base+e.counterAt(signalsArrived, e.table.Seat, c.Counter)
	}
	if i := slices.IndexFunc(*list, func(earlier kernels.Access) bool { return earlier.Own == count.Own }); i >= 0 {
		(*list)[i].Amount += count.Amount
		return nil
	}
	if l.length() == kernels.ManyAccessCapacity || len(l.waits) == min(kernels.MaxMembers, e.sizes.Threads) {
		if err := e.flushAccesses(o, false); err != nil {
			return err
		}
	}
	*list = append(*list, count)
	return nil
}

// flushAccesses queues the list. The kernel follows the copy engines, so its signals cover their puts too.
func (e *Engine) flushAccesses(o *order, last bool) error {
	s := &e.oneSided
	l := &s.pending
	defer func() { l.puts, l.signals, l.waits, l.moved = l.puts[:0], l.signals[:0], l.waits[:0], l.moved[:0] }()
	if err := e.flushCopies(o); err != nil || l.length() == 0 {
		return err
	}
	kernel, args, all, list := s.kernels.Many, kernels.Argument(&l.many), &l.many.Accesses, l.many.List[:0]
	if l.length() <= kernels.SingleAccessCapacity {
		kernel, args, all, list = s.kernels.Single, kernels.Argument(&l.single), &l.single.Accesses, l.single.List[:0]
	} else if l.length() <= kernels.FewAccessCapacity {
		kernel, args, all, list = s.kernels.Few, kernels.Argument(&l.few), &l.few.Accesses, l.few.List[:0]
	}
	list = append(append(append(list, l.puts...), l.signals...), l.waits...)
	*all = kernels.Accesses{
		Comm: kernels.Comm{Status: e.pinned.Address, Rank: uint32(e.rank)}, State: s.counters.Bases[e.rank] + e.counterAt(counterKinds, 0, 0),
		Puts: uint32(len(l.puts)), Signals: uint32(len(l.signals)), Waits: uint32(len(l.waits)),
	}
	lanes := s.lanes
	threads := min(e.sizes.Threads/lanes*lanes, call.RoundUp(max(l.tiles()*lanes, len(l.signals), len(l.waits)), lanes))
	blocks := min(max(1, call.CeilDiv(l.tiles(), threads/lanes)), e.sizes.Blocks)
	if e.streamWaits != nil {
		return e.streamWaits.launchAccesses(kernel, all, list, args, blocks, threads, o.stream)
	}
	r := o.receipt
	if !last || r == nil || !o.used { // an event that was never recorded might not show that the device has failed
		return e.device.Launch(kernel, blocks, threads, args, o.stream)
	}
	all.Receipt, all.Number = r.address, r.due+1
	if err := e.device.Launch(kernel, blocks, threads, args, o.stream); err != nil {
		return err
	}
	r.due, r.promised = all.Number, true
	return nil
}

// launchAccesses looks for the signals once for each that could ring, and once more for a doorbell left from before.
// The header and the list are part of args.
func (w *streamWaits) launchAccesses(kernel driver.Kernel, all *kernels.Accesses, list []kernels.Access, args []byte, blocks, threads int,
	stream driver.Stream,
) error {
	e, waits, looks := w.engine, list[all.Puts+all.Signals:], 1
	for _, wait := range waits {
		looks = min(max(looks, 3)+int(wait.Amount), maxLooks)
	}
	all.Launch.Doorbells = w.address + uintptr(doorbellOffset(0, signalDoorbell))
	for left := looks; ; left-- {
		all.Launch.First, all.Launch.Last = flag(left == looks), flag(left == 1)
		if err := e.device.Launch(kernel, blocks, threads, args, stream); err != nil || left == 1 {
			return err
		}
		if err := w.waiter.WaitForDoorbell(w.address+uintptr(doorbellOffset(e.rank, signalDoorbell)), stream); err != nil {
			return err
		}
		waits, all.Puts, all.Signals, blocks = list[:copy(list, waits)], 0, 0, 1
	}
}

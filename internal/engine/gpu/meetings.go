package gpu

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/memory"
)

// The two barriers of a call on the copy engines. A stream can only write constants and wait for them, so no call has a
// number, and each flag is cleared by its reader:
//
//	describe the call; tell the previous rank its signature; set ready at each peer
//	wait for each peer's ready, and for the next rank's signature to equal this one's; clear ready
//	... copies ...
//	set done at each peer; wait for each peer's done, and for healthy; clear done
//
// A peer sets ready again only after this rank's done, and done only after this rank's next ready, so no clearing is
// lost. If any two ranks differ, some rank never sets done, and so no rank ends the call.

// voteTime is how long the ranks that are yet to make a disputed call get to show which side is the odd one out.
const voteTime = 300 * time.Millisecond

// awaited is a word that one rank's stream waits for. Streams write only the value, so once the rank's host has raised the
// other half, all its waits pass, in graphs too.
type awaited struct{ value, released atomic.Uint32 }

// The phases of a rank.
const (
	betweenCalls = iota
	awaitingReady
	awaitingDone
)

// board is a rank's words, in host memory that all ranks share.
type board struct {
	// Its stream writes these. It sets moved with each call, and the host clears that.
	kind, count, window, offset atomic.Uint64
	phase, moved                atomic.Uint32
	// Its host writes these: the latest collective that its kernels are known to have begun.
	kernelNumber, kernelKind, kernelCount atomic.Uint64
	// A stream waits for at least a value, so equality takes the signature and its complement.
	signature, complement awaited
	// healthy is cleared by a rank that fails, before it lets its own stream run on.
	healthy     awaited
	_           [5]uint64
	ready, done [kernels.MaxMembers]awaited
}

// BoardBytes returns the length of what OpenMeetings takes.
func BoardBytes(ranks int) int { return ranks * int(unsafe.Sizeof(board{})) }

// placedCall is what the ranks of a call on the copy engines must agree on.
type placedCall struct {
	shape          call.Packed
	window, offset uint64
}

func (p placedCall) String() string {
	return fmt.Sprintf("%v on the copy engines, at byte %d of window %d", p.shape.Unpack(), p.offset, p.window)
}

func (b *board) call() placedCall {
	return placedCall{call.Packed{Kind: b.kind.Load(), Count: b.count.Load()}, b.window.Load(), b.offset.Load()}
}

// meetings is one rank's use of the boards.
type meetings struct {
	engine  *Engine
	shared  []byte
	address driver.Ptr
	boards  []board
	own     *board
	// The engine's lock guards ops.
	ops, closing []driver.WordOp

	// mu guards what observers keep between their looks.
	mu            sync.Mutex
	progress      uint64
	disputedSince time.Time
	recent        []health.Entry
}

// OpenMeetings lets collectives run on the copy engines, once all ranks have called it. It takes over zeros that they
// share, even if it fails.
func (e *Engine) OpenMeetings(shared []byte) (err error) {
	m := &meetings{engine: e, shared: shared, boards: unsafe.Slice(memory.At[board](shared, 0), e.sizes.Ranks)}
	if m.address, err = e.device.Pin(shared); err != nil {
		return errors.Join(err, memory.Unmap(shared))
	}
	m.own = &m.boards[e.rank]
	m.own.healthy.value.Store(1)
	m.own.kernelNumber.Store(call.FirstCount)

	m.forPeers(driver.WriteHalf, 1, func(peer int) *awaited { return &m.boards[peer].done[e.rank] })
	m.forPeers(driver.AwaitWord, 1, func(peer int) *awaited { return &m.own.done[peer] })
	m.add(driver.AwaitWord, unsafe.Pointer(&m.own.healthy), 1)
	m.add(driver.WriteHalf, unsafe.Pointer(&m.own.phase), betweenCalls)
	m.forPeers(driver.WriteHalf, 0, func(peer int) *awaited { return &m.own.done[peer] })
	m.closing, m.ops = m.ops, nil
	e.meetings.Store(m)
	return e.makeCopyStreams()
}

func (m *meetings) free() error {
	return errors.Join(m.engine.device.Unpin(m.shared), memory.Unmap(m.shared))
}

func (m *meetings) add(kind driver.WordOpKind, word unsafe.Pointer, value uint64) {
	offset := uintptr(word) - uintptr(unsafe.Pointer(&m.boards[0]))
	m.ops = append(m.ops, driver.WordOp{Kind: kind, Address: m.address + offset, Value: value})
}

func (m *meetings) forPeers(kind driver.WordOpKind, value uint64, word func(peer int) *awaited) {
	for peer := range m.boards {
		if peer != m.engine.rank {
			m.add(kind, unsafe.Pointer(word(peer)), value)
		}
	}
}

// opening returns the first barrier, which is valid until the next is asked for.
func (m *meetings) opening(p placedCall) []driver.WordOp {
	rank, own := m.engine.rank, m.own
	previous := &m.boards[(rank+len(m.boards)-1)%len(m.boards)]
	signature := uint32(call.Packed{Kind: p.shape.Signature(p.window), Count: p.offset}.Hash())
	m.ops = m.ops[:0]
	m.add(driver.WriteWord, unsafe.Pointer(&own.kind), p.shape.Kind)
	m.add(driver.WriteWord, unsafe.Pointer(&own.count), p.shape.Count)
	m.add(driver.WriteWord, unsafe.Pointer(&own.window), p.window)
	m.add(driver.WriteWord, unsafe.Pointer(&own.offset), p.offset)
	m.add(driver.WriteWord, unsafe.Pointer(&own.phase), 1<<32|awaitingReady)
	m.add(driver.WriteHalf, unsafe.Pointer(&previous.signature), uint64(signature))
	m.add(driver.WriteHalf, unsafe.Pointer(&previous.complement), uint64(^signature))
	m.forPeers(driver.WriteHalf, 1, func(peer int) *awaited { return &m.boards[peer].ready[rank] })
	m.forPeers(driver.AwaitWord, 1, func(peer int) *awaited { return &own.ready[peer] })
	m.add(driver.AwaitWord, unsafe.Pointer(&own.signature), uint64(signature))
	m.add(driver.AwaitWord, unsafe.Pointer(&own.complement), uint64(^signature))
	m.add(driver.WriteHalf, unsafe.Pointer(&own.phase), awaitingDone)
	m.forPeers(driver.WriteHalf, 0, func(peer int) *awaited { return &own.ready[peer] })
	return m.ops
}

// release ends all waits of the rank's streams. Its flags then mean nothing, so each peer is first kept from ending a call
// until it has the error too. A rank that merely closes has finished its calls, and tells nobody.
func (m *meetings) release() {
	if !errors.Is(m.engine.monitor.Err(), fault.Sentinels[fault.Closed]) {
		for rank := range m.boards {
			m.boards[rank].healthy.value.Store(0)
		}
	}
	for peer := range m.boards {
		m.own.ready[peer].released.Store(1)
		m.own.done[peer].released.Store(1)
	}
	for _, word := range [...]*awaited{&m.own.signature, &m.own.complement, &m.own.healthy} {
		word.released.Store(1)
	}
}

// observe appends the peers that a call has been waiting for since the last look, or returns their mismatch.
func (m *meetings) observe(waits []health.Wait) ([]health.Wait, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	e, own := m.engine, m.own
	m.publishKernels()
	if own.moved.Swap(0) != 0 {
		m.progress, m.disputedSince = m.progress+1, time.Time{}
		return waits, nil
	}
	phase, flags := own.phase.Load(), &own.ready
	switch phase {
	case betweenCalls:
		return waits, nil
	case awaitingDone:
		flags = &own.done
	}
	wait := health.Wait{Track: health.DeviceTransfers, Shape: own.call().shape, Progress: m.progress, HasDeadline: e.deadlines.Load() > 0}
	for wait.Peer = range m.boards {
		if wait.Peer != e.rank && flags[wait.Peer].value.Load() == 0 {
			waits = append(waits, wait)
		}
	}
	if phase == awaitingReady {
		return waits, m.findMismatch()
	}
	return waits, nil
}

func (m *meetings) publishKernels() {
	if m.recent = m.engine.status.Recorder.RecentInto(m.recent); len(m.recent) > 0 {
		latest := &m.recent[len(m.recent)-1]
		m.own.kernelKind.Store(latest.Shape.Kind)
		m.own.kernelCount.Store(latest.Shape.Count)
		m.own.kernelNumber.Store(latest.Number)
	}
}

// findMismatch is for a rank at the first barrier. No peer can have ended that call, so one that is ready has made it, and one
// whose kernels are ahead of this rank's has made another in its place.
func (m *meetings) findMismatch() error {
	own := m.own
	m.publishKernels() // all that came before the call have now ended
	mine, kernelNumber := own.call(), own.kernelNumber.Load()
	isReady := func(rank int) bool { return rank == m.engine.rank || own.ready[rank].value.Load() != 0 }
	isAhead := func(rank int) bool { return int64(m.boards[rank].kernelNumber.Load()-kernelNumber) > 0 }
	disputed := false
	for rank := range m.boards {
		disputed = disputed || isAhead(rank) || isReady(rank) && m.boards[rank].call() != mine
	}
	if !disputed {
		return nil
	}
	names, decided := make([]string, len(m.boards)), true
	for rank := range m.boards {
		switch b := &m.boards[rank]; {
		case isReady(rank):
			names[rank] = b.call().String()
		case isAhead(rank):
			names[rank] = call.Packed{Kind: b.kernelKind.Load(), Count: b.kernelCount.Load()}.Unpack().String() + " as a kernel"
		default:
			decided = false
		}
	}
	if own.phase.Load() != awaitingReady || own.moved.Load() != 0 { // what was read belongs to several calls
		return nil
	}
	if m.disputedSince.IsZero() {
		m.disputedSince = time.Now()
	}
	if !decided && time.Since(m.disputedSince) < voteTime {
		return nil
	}
	return m.engine.monitor.BlameSteps(names)
}

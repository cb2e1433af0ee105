// Package gpu runs plans on device memory, one kernel per call on the caller's stream.
//
// Block b of a rank talks only to block b of its peers, through mailboxes in the receiver's scratch.
// All counts of calls and messages live on the device, so a captured call can be replayed.
package gpu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/engine/host"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net"
)

// statusBytes is the start of the pinned memory. Programs wait behind it to be copied to the device.
const statusBytes = 16 << 10

// Options describes a rank to its engine.
type Options struct {
	Group   *bootstrap.Group
	Monitor *health.Monitor
	Device  *Device
	// Devices holds every rank's device, or nil. It has passed CheckDevices.
	Devices                 []*driver.Info
	MaxBlocks, MaxLentBytes int
	// Islands is equal for ranks whose kernels reach each other's memory. With several, Network joins
	// them by frames of at most PieceBytes.
	Islands    []int
	Network    *net.Transport
	PieceBytes int
	// Bells and Notices are zeros that all ranks share, and that the engine unmaps. Ranks take turns if they have
	// Bells, and lend memory if they have Notices.
	Bells, Notices []byte
}

// Engine is one rank's GPU engine. It is safe for concurrent use.
type Engine struct {
	group      *bootstrap.Group
	monitor    *health.Monitor
	device     *Device
	rank       int
	geometry   geometry
	sections   sections
	wholeLines bool
	shared     bool // a peer uses the same context

	proxy   *proxy // nil unless the geometry is portable
	turns   *turns // nil where kernels may wait for their peers
	loans   *loans // nil where no call can use one
	scratch *mapping
	pinned  *allocation
	status  *kernels.Status
	streams
	// deadlines counts the goroutines that wait under a context with a deadline.
	deadlines atomic.Int32

	// mu guards launching, and what follows.
	mu           sync.Mutex
	closed       bool
	windows      call.Windows
	mappings     map[int]*mapping
	programsUsed int
	args         arguments

	transfers struct {
		sync.Mutex
		calls   uint64
		journal health.FlightRecorder
	}
}

// New is collective.
func New(ctx context.Context, options Options) (_ *Engine, err error) {
	e := &Engine{
		group: options.Group, monitor: options.Monitor, device: options.Device, rank: options.Group.Rank(),
		mappings: map[int]*mapping{},
	}
	e.geometry = newGeometry(&options)
	e.sections = e.geometry.sections()
	defer func() {
		if err != nil {
			err = errors.Join(err, e.Close())
		}
	}()

	wholeLines, failure := e.surveyPeers(options.Devices)
	if options.Bells != nil {
		e.turns, err = newTurns(e, options.Bells)
		failure = cmp.Or(failure, err)
	}
	if options.Notices != nil {
		e.loans, err = newLoans(e, options.Notices, options.MaxLentBytes)
		failure = cmp.Or(failure, err)
	}
	own, failure := e.allocate(failure)
	if failure == nil && e.geometry.portable {
		e.proxy, failure = newProxy(e, options.Network)
	}
	var address driver.Ptr
	if own != nil {
		address = own.address
	}
	if e.scratch, err = e.mapAll(ctx, own, address, e.sections.end, failure); err != nil {
		return nil, err
	}
	everywhere, err := agree.Exchange(ctx, e.group, wholeLines, e.uploadLinks())
	if err != nil {
		return nil, err
	}
	e.wholeLines = !slices.Contains(everywhere, false)
	if e.proxy != nil {
		e.proxy.start()
	}
	return e, nil
}

// Attend is New for a rank that has no GPU while others do. It only answers their exchanges.
func Attend(ctx context.Context, group *bootstrap.Group) error {
	if err := AttendWindow(ctx, group, nil); err != nil {
		return err
	}
	_, err := agree.Exchange(ctx, group, true, nil)
	return err
}

// surveyPeers reports whether every path from this rank keeps cache lines whole.
func (e *Engine) surveyPeers(devices []*driver.Info) (wholeLines bool, err error) {
	wholeLines = true
	for rank, theirs := range devices {
		neighbour := theirs != nil && rank != e.rank && e.inProcess(e.group.Peers()[rank])
		if neighbour && theirs.UUID == devices[e.rank].UUID && !e.shared {
			e.shared = true
			process.share(e.device.Device)
		}
		if !slices.Contains(e.geometry.near, rank) {
			continue
		}
		link, err := e.device.LinkTo(theirs.UUID)
		if err != nil {
			return false, err
		}
		if !link.Reachable {
			return false, fmt.Errorf("the GPU of rank %d cannot reach the memory of rank %d's; choose GPUs with peer "+
				"access, or set NCCL_P2P_DISABLE=1", e.rank, rank)
		}
		wholeLines = wholeLines && link.WholeLines
		if neighbour && theirs.UUID != devices[e.rank].UUID {
			if err := e.enablePeer(theirs.UUID); err != nil {
				return false, err
			}
		}
	}
	return wholeLines, nil
}

func (e *Engine) enablePeer(id driver.UUID) error {
	peer, ok := opened.Load(id)
	if !ok {
		return errors.New("a rank of this process uses a GPU that the process has not opened")
	}
	return e.device.EnablePeer(peer.(driver.Device))
}

// allocate returns the scratch, cleared. It does nothing after a failure.
func (e *Engine) allocate(failure error) (own *allocation, err error) {
	if failure != nil {
		return nil, failure
	}
	if err := e.createStreams(e.device, e.shared); err != nil {
		return nil, err
	}
	if e.pinned, err = process.allocate(e.device.Device, statusBytes+programBytes, true); err != nil {
		return nil, err
	}
	clear(e.pinned.pinned[:statusBytes])
	e.status = memory.At[kernels.Status](e.pinned.pinned[:statusBytes], 0)
	if own, err = process.allocate(e.device.Device, e.sections.end, false); err != nil {
		return nil, err
	}
	return own, e.device.Zero(own.address, own.bytes, e.service)
}

func (e *Engine) link(kind, block, peer int) kernels.Link {
	g, first := &e.geometry, uint32(call.FirstCount)
	link := kernels.Link{Sent: first, Credited: first, Received: first, LLSent: first, LLReceived: first}
	switch base := e.scratch.Bases[peer]; {
	case !slices.Contains(g.near, peer):
		e.proxy.connect(&link, peer, kind*host.Workers+block)
	case g.portable && peer == e.rank:
		_, bytes := g.planScratch()
		link.In = e.at(e.sections.planScratch + block*bytes)
	default:
		link.In = e.at(g.mailbox(kind, block, peer))
		link.Out, link.Theirs = base+uintptr(g.mailbox(kind, block, e.rank)), base+uintptr(g.mailbox(kind, block, peer))
	}
	return link
}

func (e *Engine) uploadLinks() error {
	g := &e.geometry
	for kind, at := range e.sections.links {
		var links []kernels.Link
		for block := range g.blocksOf(kind) {
			for peer := range g.ranks {
				links = append(links, e.link(kind, block, peer))
			}
		}
		if err := e.device.Upload(e.at(at), memory.Bytes(links), e.service); err != nil {
			return err
		}
	}
	blocks := slices.Repeat([]kernels.BlockState{{Calls: call.FirstCount, InlineCalls: call.FirstCount}}, g.blocks)
	return e.device.Upload(e.at(e.sections.blocks[collectiveLinks]), memory.Bytes(blocks), e.service)
}

// at returns an address in this rank's scratch.
func (e *Engine) at(offset int) driver.Ptr { return e.scratch.Bases[e.rank] + uintptr(offset) }

// Info describes the rank's device.
func (e *Engine) Info() driver.Info { return e.device.Info() }

// Blocks returns the most blocks that one kernel has.
func (e *Engine) Blocks() int { return e.geometry.blocks }

// InlineBytes returns the longest chunk of an all-reduce that the inline kernels take; -1 if none.
func (e *Engine) InlineBytes() int { return e.geometry.inlineCapacity() }

// TakesTurns reports whether the rank waits for its peers on the stream.
func (e *Engine) TakesTurns() bool { return e.turns != nil }

// WholeLines reports whether the ll128 protocol is safe between all ranks.
func (e *Engine) WholeLines() bool { return e.wholeLines }

// ScratchBytes returns the device memory and pinned memory that the engine holds for itself.
func (e *Engine) ScratchBytes() int {
	bytes := e.sections.end + statusBytes + programBytes + e.geometry.proxiedBytes() + e.geometry.networkBytes()
	if e.proxy != nil && e.proxy.mirror != nil {
		bytes += e.proxy.mirror.bytes
	}
	return bytes
}

// StopProxy returns when all that finished kernels sent has been handed to the network, the communicator
// has failed, or the limit has passed. The engine does not use the network afterwards.
func (e *Engine) StopProxy(limit time.Duration) {
	if e.proxy != nil {
		e.proxy.stop(limit)
	}
}

// AddTraffic adds the bytes that finished kernels have sent to each peer.
func (e *Engine) AddTraffic(byPeer []uint64) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return e.monitor.Err()
	}
	links := make([]kernels.Link, e.geometry.blocks*e.geometry.ranks)
	for _, at := range e.sections.links {
		if err := e.device.Download(memory.Bytes(links), e.at(at), e.service); err != nil {
			return err
		}
		for i := range links {
			byPeer[i%len(byPeer)] += links[i].BytesSent
		}
	}
	return nil
}

// Close frees everything. The monitor must have been stopped, which ends the kernels.
func (e *Engine) Close() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.closed = true
	if e.loans != nil {
		e.loans.clerk.stop()
	}
	if !e.hasQueuedKernel() {
		return e.free()
	}
	// It is behind the caller's own work, and will need its scratch and its abort word.
	go func() {
		for e.hasQueuedKernel() {
			time.Sleep(maxNap)
		}
		_ = e.free() // nobody is left to tell
	}()
	return nil
}

func (e *Engine) hasQueuedKernel() bool {
	if !e.eager.used {
		return false
	}
	done, err := e.device.Done(e.eager.event)
	return !done && err == nil
}

func (e *Engine) free() error {
	err := e.destroyStreams(e.device)
	if e.proxy != nil {
		err = errors.Join(err, e.proxy.free())
	}
	if e.turns != nil {
		err = errors.Join(err, e.turns.free())
	}
	if e.loans != nil {
		err = errors.Join(err, e.loans.clerk.free())
	}
	e.mappings[-1] = e.scratch
	for _, m := range e.mappings {
		if m != nil {
			err = errors.Join(err, e.unmapPeers(m, false), m.dropOwn(false))
		}
	}
	if e.pinned != nil {
		err = errors.Join(err, process.drop(e.pinned, false))
	}
	if e.shared {
		err = errors.Join(err, process.unshare(e.device.Device))
	}
	return err
}

func argument[T any](value *T) []byte { return memory.Bytes(unsafe.Slice(value, 1)) }

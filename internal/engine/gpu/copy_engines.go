package gpu

import (
	"cmp"
	"slices"
	"time"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan"
)

// An all-gather or an all-to-all with no kernel: the ranks meet, each copies its parts out of its peers' windows, and they
// meet again. A rank writes only its own output, so a call that fails harms nobody else's memory.

// maxCopyStreams is the links of an MI300X.
const maxCopyStreams = 7

// The driver makes a copy within one GPU as a kernel, which keeps the program's own kernels waiting until it ends. Between
// the pieces of a copy they get their turn. A piece costs about 4 µs.
const mostPieces, leastPieceBytes = 4, 4 << 20

// addPart lists the copy of one part of a call. Only ranks that share a GPU cut it, since others move little within theirs.
func (e *Engine) addPart(to, from driver.Ptr, bytes int, cut bool) {
	piece := bytes
	if cut {
		piece = call.RoundUp(call.CeilDiv(bytes, min(max(1, bytes/leastPieceBytes), mostPieces)), 4<<10)
	}
	for at := 0; at < bytes; at += piece {
		e.oneSided.copies.Add(to+uintptr(at), from+uintptr(at), min(piece, bytes-at))
	}
}

// sharesGPU reports whether another rank has this one's GPU.
func (e *Engine) sharesGPU() bool {
	for rank, device := range e.table.Devices {
		if rank != e.rank && device.UUID == e.table.Devices[e.rank].UUID {
			return true
		}
	}
	return false
}

// offered returns the buffer that a rank's peers read.
func offered(c *call.Call) *call.Region {
	if c.Collective == plan.AllGather {
		return &c.Dst
	}
	return &c.Src
}

// FitsCopyEngines reports whether a collective can run as call.CopyEngines.
func (e *Engine) FitsCopyEngines(c *call.Call) bool {
	gathers, swaps := c.Collective == plan.AllGather, c.Collective == plan.AllToAll && c.Src.Device != c.Dst.Device
	if !gathers && !swaps || c.Form != 0 || c.Count == 0 || e.meetings.Load() == nil {
		return false
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	w, _ := e.windowHolding(offered(c))
	return w != nil
}

// windowHolding returns the earliest complete window that has the region, and room for it on every rank.
func (e *Engine) windowHolding(region *call.Region) (_ *Window, offset uintptr) {
	for _, w := range e.oneSided.windows {
		offset = region.Device - w.Bases[e.rank]
		if w.Complete && offset < uintptr(w.Bytes[e.rank]) && int(offset)+region.Bytes <= slices.Min(w.Bytes) {
			return w, offset
		}
	}
	return nil, 0
}

func (e *Engine) launchOnCopyEngines(c *call.Call, o *order) error {
	w, offset := e.windowHolding(offered(c))
	if w == nil {
		return fault.Invalidf("the window of %v was closed before the call began; close it afterwards", c.Shape)
	}
	e.registry.Use(w.Own)
	e.transfers.Lock()
	e.recordQueued(c.Pack(), time.Now())
	e.transfers.Unlock()

	ranks, part, copies := e.sizes.Ranks, uintptr(c.PartBytes()), &e.oneSided.copies
	ownPart, first, cut := c.Dst.Device+uintptr(e.rank)*part, 0, e.sharesGPU()
	if c.Collective == plan.AllGather {
		if first = 1; c.Src.Device != ownPart {
			e.addPart(ownPart, c.Src.Device, int(part), cut)
		}
	}
	if err := e.flushCopies(o); err != nil {
		return err
	}
	// Each rank starts with another peer, which spreads the load over the links.
	for turn := first; turn < ranks; turn++ {
		peer := (e.rank + turn) % ranks
		base, open := e.reach(w, peer, o)
		if !open {
			copies.Reset()
			return fault.Invalidf("rank %d has closed the window of %v; close it after its last call", peer, c.Shape)
		}
		index := e.rank
		if c.Collective == plan.AllGather {
			index = peer
		}
		e.addPart(c.Dst.Device+uintptr(peer)*part, base+offset+uintptr(index)*part, int(part), cut)
	}
	m := e.meetings.Load()
	if err := e.operateOnWords(m.opening(placedCall{c.Pack(), uint64(w.Number), uint64(offset)}), o.stream); err != nil {
		copies.Reset()
		return err
	}
	if err := e.copyFromPeers(o); err != nil {
		return err
	}
	return e.operateOnWords(m.closing, o.stream)
}

// makeCopyStreams is for AMD's GPUs. Each pair has a link of its own there, so one copy at a time would leave most links idle.
func (e *Engine) makeCopyStreams() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	for e.device.Info().Vendor == driver.AMD && len(e.oneSided.copyStreams) < min(e.sizes.Ranks-1, maxCopyStreams) {
		stream, err := e.device.NewStream(true)
		if err != nil {
			return err
		}
		e.created, e.oneSided.copyStreams = append(e.created, stream), append(e.oneSided.copyStreams, stream)
	}
	return nil
}

// copyFromPeers is flushCopies, over the copy streams if there are several.
func (e *Engine) copyFromPeers(o *order) (err error) {
	copies, streams := &e.oneSided.copies, e.oneSided.copyStreams
	if len(streams) < 2 {
		return e.flushCopies(o)
	}
	defer copies.Reset()
	for _, stream := range streams {
		err = cmp.Or(err, e.chain(stream, o.stream))
	}
	for i := 0; i < len(copies.To) && err == nil; i++ {
		err = e.device.Copy(copies.To[i], copies.From[i], copies.Bytes[i], streams[i%len(streams)])
	}
	for _, stream := range streams {
		err = cmp.Or(err, e.chain(o.stream, stream))
	}
	return err
}

func (e *Engine) operateOnWords(ops []driver.WordOp, stream driver.Stream) error {
	if operator, ok := e.device.Device.(driver.WordOperator); ok {
		return operator.OperateOnWords(ops, stream)
	}
	args := &e.args.words
	for batch := range slices.Chunk(ops, len(args.List)) {
		args.Count = uint64(copy(args.List[:], batch))
		if err := e.device.Launch(e.oneSided.kernels.Words, 1, 1, kernels.Argument(args), stream); err != nil {
			return err
		}
	}
	return nil
}

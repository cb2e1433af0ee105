package comm

import (
	"context"
	"slices"
	"sync"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan"
)

// maxAwaited is the most signals that one wait takes from a peer, so that 32-bit counters can wrap around safely.
const maxAwaited = 1 << 30

// Signal names one of the counters that a rank keeps for each peer.
type Signal struct{ Context, Index int }

// Access is a put, a signal, or both, not yet checked.
type Access struct {
	// Kind is plan.Put, plan.PutSignal or plan.Signal.
	Kind   plan.Collective
	Peer   int
	Src    Buffer
	Window *Window
	// Offset counts elements of the source's type, unless it is InBytes.
	Offset  int
	InBytes bool
	Signal  Signal
}

// Expected is how many of a peer's signals a wait takes.
type Expected struct {
	Peer, Count int
	Signal      Signal
}

// callLists keeps one-sided calls from allocating.
var callLists = sync.Pool{New: func() any { return new([]call.OneSided) }}

func recycleCalls(calls *[]call.OneSided) {
	clear(*calls)
	*calls = (*calls)[:0]
	callLists.Put(calls)
}

// Put makes a put, a signal, or both. The options may be nil.
func (c *Comm) Put(ctx context.Context, a *Access, o *Options) error {
	if a.Kind != plan.Signal && a.Window == nil {
		return a.Window.checkOpen()
	}
	if err := c.admitOneSided(ctx, a.Kind, o); err != nil {
		return err
	}
	calls := callLists.Get().(*[]call.OneSided)
	defer recycleCalls(calls)
	*calls = append(*calls, call.OneSided{})
	if err := c.checkAccess(a, &(*calls)[0]); err != nil {
		return err
	}
	return c.dispatchOneSided(ctx, *calls, o)
}

// WaitSignal takes signals from any number of peers. The options may be nil.
func (c *Comm) WaitSignal(ctx context.Context, expected []Expected, o *Options) error {
	if err := c.admitOneSided(ctx, plan.WaitSignal, o); err != nil {
		return err
	}
	calls := callLists.Get().(*[]call.OneSided)
	defer recycleCalls(calls)
	for _, e := range expected {
		wait := call.OneSided{Shape: call.Shape{Collective: plan.WaitSignal, Count: e.Count}}
		if err := c.checkCounter(e.Peer, e.Signal, &wait); err != nil {
			return err
		}
		if e.Count < 0 || e.Count > maxAwaited {
			return fault.Invalidf("cannot wait for %d signals from rank %d; pass a count from 0 to %d", e.Count, e.Peer, maxAwaited)
		}
		if e.Count > 0 {
			*calls = append(*calls, wait)
		}
	}
	return c.dispatchOneSided(ctx, *calls, o)
}

func (c *Comm) admitOneSided(ctx context.Context, kind plan.Collective, o *Options) error {
	if err := c.ready(ctx); err != nil {
		return err
	}
	if !c.parts.oneSided.enabled.Load() {
		return fault.Invalidf("the communicator has had no window, so its ranks count no signals yet; open a window first")
	}
	if o == nil {
		return nil
	}
	return o.apply(&call.Call{Shape: call.Shape{Collective: kind}}, c.parts.GPU != nil)
}

func (c *Comm) checkCounter(peer int, signal Signal, out *call.OneSided) error {
	switch {
	case peer < 0 || peer >= c.size:
		return fault.Invalidf("%v names rank %d; ranks run from 0 to %d", out.Collective, peer, c.size-1)
	case signal.Context < 0 || signal.Context >= call.MaxContexts || signal.Index < 0 || signal.Index >= call.MaxSignals:
		return fault.Invalidf("%v names signal %d of context %d; signals run from 0 to %d, and contexts from 0 to %d",
			out.Collective, signal.Index, signal.Context, call.MaxSignals-1, call.MaxContexts-1)
	}
	out.Root, out.Counter = int32(peer), signal.Context*call.MaxSignals+signal.Index
	return nil
}

func (c *Comm) checkAccess(a *Access, out *call.OneSided) error {
	out.Collective = a.Kind
	if err := c.checkCounter(a.Peer, a.Signal, out); err != nil || !out.Puts() {
		return err
	}
	w := a.Window
	if err := w.checkOpen(); err != nil {
		return err
	}
	if w.comm != c {
		return fault.Invalidf("the window belongs to another communicator; put through that one")
	}
	if err := c.checkPlace(&a.Src, "source"); err != nil {
		return err
	}
	out.Type, out.Count, out.Src, out.Window = a.Src.Type, a.Src.Count, a.Src.region(), &w.Window
	unit, unitName, room := a.Src.Type.Size(), "element", w.Window.Bytes[a.Peer]
	if a.InBytes {
		unit, unitName = 1, "byte"
	}
	if out.Offset = a.Offset * unit; a.Offset < 0 || a.Offset > room || out.Offset+out.Src.Bytes > room {
		return fault.Invalidf("a put of %d x %v at %s %d does not fit the window of rank %d, which has %d bytes; lower the offset or the count",
			out.Count, out.Type, unitName, a.Offset, a.Peer, room)
	}
	return c.checkApart(out)
}

// checkApart refuses a put that would overwrite its source as it reads it. Only a host's put to itself copies in a safe order.
func (c *Comm) checkApart(put *call.OneSided) error {
	base := put.Window.Bases[put.Root]
	if base == 0 || c.parts.GPU == nil && int(put.Root) == c.rank {
		return nil
	}
	place := call.Region{Device: base + uintptr(put.Offset), Bytes: put.Src.Bytes}
	if overlap(&put.Src, &place) && put.Src.Address() != place.Address() {
		return fault.Invalidf("the source of a put partly overlaps its place in the window of rank %d; keep them apart", put.Root)
	}
	return nil
}

// checkPlace checks that a window's memory, or a put's source, is on the GPU if and only if the rank has one.
func (c *Comm) checkPlace(b *Buffer, role string) error {
	switch err := b.check(role); {
	case err != nil || b.Count == 0:
		return err
	case b.OnDevice && c.parts.GPU == nil:
		return errNoGPU()
	case !b.OnDevice && c.parts.GPU != nil:
		return fault.Invalidf("the %s is in host memory, but the windows of a rank with a GPU are on that GPU; put it there, or "+
			"use a communicator without a GPU", role)
	}
	return nil
}

func (c *Comm) dispatchOneSided(ctx context.Context, calls []call.OneSided, o *Options) error {
	if o == nil {
		o = new(Options)
	}
	switch {
	case len(calls) == 0:
		return nil
	case o.Explain:
		o.Choice = c.parts.choiceOfOneSided(&calls[0])
	}
	switch {
	case o.Group != nil:
		o.Group.addOneSided(c, calls, o)
		return nil
	case c.parts.GPU != nil:
		streams := []uintptr{c.stream(o)}
		return c.queue(ctx, streams[0], !o.HasStream, o.Handle, func() error { return c.parts.queueOneSided(ctx, calls, streams) })
	case o.Handle == nil:
		return c.parts.Host.RunOneSided(ctx, calls)
	}
	if !o.Handle.submitOneSided(ctx, c, calls) {
		c.parts.Host.Detach()
	}
	return nil
}

// submitOneSided starts calls on the host, and reports whether all have ended already.
func (h *Handle) submitOneSided(ctx context.Context, c *Comm, calls []call.OneSided) (allEnded bool) {
	allEnded = true
	for i := range calls {
		task, ended := c.parts.Host.SubmitOneSided(ctx, &calls[i])
		h.pending, allEnded = append(h.pending, pending{comm: c, task: task}), allEnded && ended
	}
	return allEnded
}

// addOneSided keeps puts and signals in their order, and the waits behind them.
func (g *Group) addOneSided(c *Comm, calls []call.OneSided, o *Options) {
	b := g.batchOf(c)
	if calls[0].Collective == plan.WaitSignal {
		b.oneSided = append(b.oneSided, calls...)
	} else {
		b.oneSided, b.puts = slices.Insert(b.oneSided, b.puts, calls...), b.puts+len(calls)
	}
	if c.parts.GPU != nil {
		b.addStream(o)
	}
}

// queueOnGPU puts the other calls between the puts, which wait for no peer's call, and the waits.
func (b *batch) queueOnGPU(ctx context.Context, streams []uintptr) error {
	r := b.comm.parts
	if len(b.device) == 0 {
		return r.queueOneSided(ctx, b.oneSided, streams)
	}
	if err := r.queueOneSided(ctx, b.oneSided[:b.puts], streams); err != nil {
		return err
	}
	if err := r.GPU.Launch(ctx, b.device, streams); err != nil {
		return err
	}
	return r.queueOneSided(ctx, b.oneSided[b.puts:], streams)
}

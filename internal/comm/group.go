package comm

import (
	"cmp"
	"context"
	"slices"

	"github.com/shoal/shoal/internal/call"
)

// Group collects calls, on any communicators, that then progress together. The zero Group is empty, as is one
// that has been run. It is for one goroutine at a time.
type Group struct {
	// Fused lets short collectives on a GPU share launches. Every rank must then have the same ones in its group.
	Fused   bool
	batches []batch
	handle  Handle
}

// batch is a group's calls on one communicator.
type batch struct {
	comm         *Comm
	host, device []call.Call
	// oneSided starts with the puts and signals, of which there are puts, and ends with the waits.
	oneSided []call.OneSided
	puts     int
	// streams is empty unless some call is on the GPU.
	streams []uintptr
	// blocking says that a call on the GPU named no stream, so Run must wait for it.
	blocking bool
}

func (g *Group) batchOf(c *Comm) *batch {
	i := slices.IndexFunc(g.batches, func(b batch) bool { return b.comm == c })
	if i < 0 {
		i = len(g.batches)
		g.batches = slices.Grow(g.batches, 1)[:i+1] // keeps the slices of an earlier run
		g.batches[i].comm = c
	}
	return &g.batches[i]
}

func (g *Group) add(c *Comm, checked *call.Call, onDevice bool, o *Options) {
	b := g.batchOf(c)
	if !onDevice {
		b.host = append(b.host, *checked)
		return
	}
	b.device = append(b.device, *checked)
	b.addStream(o)
}

func (b *batch) addStream(o *Options) {
	b.blocking = b.blocking || !o.HasStream
	if stream := b.comm.stream(o); !slices.Contains(b.streams, stream) {
		b.streams = append(b.streams, stream)
	}
}

// Run makes the calls, and returns when they are complete, or queued if they name a stream.
func (g *Group) Run(ctx context.Context) error {
	err := g.start(ctx, &g.handle, false)
	return cmp.Or(err, g.handle.Wait(ctx))
}

// Start is Run that returns once the calls have started. The handle must be waited for, even after an
// error.
func (g *Group) Start(ctx context.Context, handle *Handle) error {
	return g.start(ctx, handle, true)
}

func (g *Group) start(ctx context.Context, handle *Handle, async bool) error {
	defer g.Reset()
	if err := checkContext(ctx); err != nil {
		return err
	}
	for i := 0; g.Fused && i < len(g.batches); i++ {
		if b := &g.batches[i]; len(b.device) > 1 {
			b.comm.parts.GPU.Fuse(b.device)
		}
	}
	// On one stream, a communicator's kernel would wait for another's to finish.
	apart := g.streamsOverlap()
	var first error
	for i := 0; apart && i < len(g.batches); i++ {
		first = cmp.Or(first, g.batches[i].fork(async))
	}
	if first != nil {
		return first
	}
	for i := range g.batches {
		// A waiter advances only its own communicator, so with several, each needs its own driver.
		first = cmp.Or(first, g.batches[i].start(ctx, handle, async, apart, async || len(g.batches) > 1))
	}
	for i := 0; apart && i < len(g.batches); i++ {
		if b := &g.batches[i]; len(b.streams) > 0 {
			first = cmp.Or(first, b.comm.parts.GPU.Join(b.streams))
		}
	}
	return first
}

func (g *Group) streamsOverlap() bool {
	for i := range g.batches {
		for j := range i {
			if slices.ContainsFunc(g.batches[i].streams, func(s uintptr) bool { return slices.Contains(g.batches[j].streams, s) }) {
				return true
			}
		}
	}
	return false
}

func (b *batch) fork(async bool) error {
	if len(b.streams) == 0 {
		return nil
	}
	if async {
		if err := b.comm.parts.GPU.CheckWaitable(b.streams[0]); err != nil {
			return err
		}
	}
	return b.comm.parts.GPU.Fork(b.streams)
}

func (b *batch) start(ctx context.Context, handle *Handle, async, apart, detach bool) error {
	if err := b.comm.Err(); err != nil {
		return err
	}
	if len(b.streams) > 0 {
		waiter, streams := handle, b.streams
		if !async && !b.blocking {
			waiter = nil
		}
		if apart {
			streams = []uintptr{b.comm.parts.GPU.Stream()}
		}
		if err := b.comm.queue(ctx, streams[0], false, waiter, func() error { return b.queueOnGPU(ctx, streams) }); err != nil {
			return err
		}
	}
	ended := b.comm.parts.GPU != nil || handle.submitOneSided(ctx, b.comm, b.oneSided)
	ended = handle.submitAll(ctx, b.comm, b.host, !detach) && ended
	if !ended && (detach || len(b.streams) > 0) {
		b.comm.parts.Host.Detach()
	}
	return nil
}

// Reset drops the calls that have not been made.
func (g *Group) Reset() {
	for i := range g.batches {
		b := &g.batches[i]
		for _, calls := range [...][]call.Call{b.host, b.device} {
			for j := range calls {
				recycleLayout(&calls[j])
			}
			clear(calls)
		}
		clear(b.oneSided)
		*b = batch{host: b.host[:0], device: b.device[:0], oneSided: b.oneSided[:0], streams: b.streams[:0]}
	}
	g.batches = g.batches[:0]
}

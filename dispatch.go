package shoal

import (
	"context"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/engine/host"
	"github.com/shoal/shoal/internal/plan"
)

// do starts every call. A plain one on host memory may repeat an earlier one, and then needs no second check.
func (c *Comm) do(ctx context.Context, r *request, options []Option) error {
	if len(options) > 0 || r.varying || r.dst.onDevice || r.src.onDevice || !c.isOpen() || ctx == nil || ctx.Err() != nil {
		return c.dispatch(ctx, r, options, host.Request{})
	}
	key := r.key()
	if repeated, err := c.core.Host.Repeat(ctx, key, r.dst.host, r.src.host); repeated {
		return publicUnder(ctx, err)
	}
	return c.dispatch(ctx, r, nil, key)
}

// dispatch checks, selects, then hands over to an engine or a group.
func (c *Comm) dispatch(ctx context.Context, r *request, options []Option, key host.Request) error {
	var s settings
	var checked [1]call.Call
	if len(options) > 0 {
		s.gather(options)
	}
	onDevice, err := c.admit(ctx, r, &s, &checked[0])
	switch {
	case s.group != nil:
		return s.group.add(c, &checked[0], onDevice, &s, err)
	case err != nil:
	case onDevice:
		err = c.launch(ctx, checked[:], []uintptr{c.stream(&s)}, !s.hasStream, s.handle)
	case s.handle != nil:
		s.handle.addTask(c, c.core.Host.Submit(ctx, &checked[0]))
		c.core.Host.Detach()
	default:
		err = c.core.Host.Run(ctx, &checked[0], key)
	}
	recycleLayout(&checked[0])
	return publicUnder(ctx, err)
}

func (c *Comm) admit(ctx context.Context, r *request, s *settings, out *call.Call) (onDevice bool, err error) {
	if err := c.ready(ctx); err != nil {
		return false, err
	}
	if onDevice, err = c.check(r, out); err != nil {
		return false, err
	}
	onDevice = onDevice || r.collective == plan.Barrier && s.hasStream && c.core.GPU != nil
	if !onDevice && c.core.GPU != nil && c.core.Mixed() {
		if r.collective != plan.Barrier {
			return false, invalidf("some ranks have no GPU, so those that have one must pass buffers on it")
		}
		onDevice = true
	}
	if s.given {
		if err := s.apply(out, onDevice); err != nil {
			return false, err
		}
	}
	switch {
	case out.IsTransfer():
		out.Algorithm, out.Protocol = plan.DDAFlat, plan.Simple
	case c.compressor.Choose(out, config.CompressionMode(s.compression), onDevice):
	case onDevice:
		err = c.core.GPURouter.Route(out)
	default:
		err = c.core.HostRouter.Route(out)
	}
	if s.choice != nil && err == nil {
		*s.choice = Choice{Algorithm: Algorithm(out.Algorithm), Protocol: Protocol(out.Protocol), Compression: compressionOf(&out.Shape)}
	}
	return onDevice, err
}

// checkContext keeps a call from starting under a context that has ended, which leaves the
// communicator as it was.
func checkContext(ctx context.Context) error {
	if err := checkNotNil(ctx); err != nil {
		return err
	}
	return ctx.Err()
}

func checkNotNil(ctx context.Context) error {
	if ctx == nil {
		return invalidf("the context is nil; pass context.Background() if there is no other")
	}
	return nil
}

func (c *Comm) ready(ctx context.Context) error {
	if err := c.Err(); err != nil {
		return err
	}
	return public(checkContext(ctx))
}

func (c *Comm) stream(s *settings) uintptr {
	if s.hasStream {
		return s.stream
	}
	return c.core.GPU.Stream()
}

// launch queues calls on the GPU. It leaves them to the handle if there is one, and otherwise waits
// for them if asked to.
func (c *Comm) launch(ctx context.Context, calls []call.Call, streams []uintptr, wait bool, handle *Handle) error {
	gpu := c.core.GPU
	if handle != nil {
		if err := gpu.CheckWaitable(streams[0]); err != nil {
			return err
		}
	}
	if err := gpu.Launch(calls, streams); err != nil || !wait && handle == nil {
		return err
	}
	mark, err := gpu.Mark(streams[0])
	if err != nil {
		return err
	}
	if handle != nil {
		handle.addMark(c, mark)
		return nil
	}
	return gpu.Await(ctx, mark)
}

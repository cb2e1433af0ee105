package comm

import (
	"context"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/engine/host"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan"
)

// Do makes a call. The options may be nil. A call without any, on host memory, may repeat an earlier one, and
// then needs no second check.
func (c *Comm) Do(ctx context.Context, r *Request, o *Options) error {
	var key host.Request
	if o == nil && !r.Varying && !r.Dst.OnDevice && !r.Src.OnDevice && c.isOpen() && ctx != nil && ctx.Err() == nil {
		key = r.key()
		if repeated, err := c.parts.Host.Repeat(ctx, key, r.Dst.Host, r.Src.Host); repeated {
			return err
		}
	}
	if o == nil {
		o = new(Options)
	}
	return c.dispatch(ctx, r, o, key)
}

// dispatch checks, selects, then hands over to an engine or a group.
func (c *Comm) dispatch(ctx context.Context, r *Request, o *Options, key host.Request) error {
	var checked [1]call.Call
	onDevice, err := c.admit(ctx, r, o, &checked[0])
	switch {
	case err != nil:
	case o.Group != nil:
		o.Group.add(c, &checked[0], onDevice, o)
		return nil
	case onDevice:
		err = c.launch(ctx, checked[:], []uintptr{c.stream(o)}, !o.HasStream, o.Handle)
	case o.Handle != nil:
		o.Handle.start(ctx, c, &checked[0])
	default:
		err = c.parts.Host.Run(ctx, &checked[0], key)
	}
	recycleLayout(&checked[0])
	return err
}

func (c *Comm) admit(ctx context.Context, r *Request, o *Options, out *call.Call) (onDevice bool, err error) {
	if err := c.ready(ctx); err != nil {
		return false, err
	}
	if err := o.Epilogue.checkSums(r); err != nil {
		return false, err
	}
	if onDevice, err = c.check(r, out); err != nil {
		return false, err
	}
	onDevice = onDevice || r.Collective == plan.Barrier && o.HasStream && c.parts.GPU != nil
	if !onDevice && c.parts.GPU != nil && c.parts.Mixed() {
		if r.Collective != plan.Barrier {
			return false, fault.Invalidf("some ranks have no GPU, so those that have one must pass buffers on it")
		}
		onDevice = true
	}
	if err := c.checkHostOnly(r, out, onDevice); err != nil {
		return false, err
	}
	if err := o.apply(out, onDevice); err != nil {
		return false, err
	}
	if o.Epilogue.Kind != 0 {
		if err := o.Epilogue.apply(out, onDevice); err != nil {
			return false, err
		}
	}
	if err := c.choose(out, o, onDevice); err != nil {
		return false, err
	}
	if o.Explain {
		o.Choice = c.parts.choiceOf(out, onDevice)
	}
	return onDevice, nil
}

func (c *Comm) choose(out *call.Call, o *Options, onDevice bool) error {
	if out.IsTransfer() {
		out.Algorithm, out.Protocol = plan.DDAFlat, plan.Simple
	} else {
		c.compressor.choose(out, o.Compression, onDevice)
	}
	if !onDevice {
		return c.parts.HostRouter.Route(out)
	}
	if !c.parts.routeToCopyEngines(out, o) {
		if err := c.parts.GPURouter.Route(out); err != nil {
			return err
		}
	}
	c.parts.announceKernel(out)
	return nil
}

// Estimate returns how long a call would take.
func (c *Comm) Estimate(shape *call.Shape, onDevice bool) (microseconds float64, err error) {
	if onDevice && c.parts.GPU != nil {
		return c.parts.GPURouter.Estimate(shape)
	}
	return c.parts.HostRouter.Estimate(shape)
}

func (c *Comm) stream(o *Options) uintptr {
	if o.HasStream {
		return o.Stream
	}
	return c.parts.GPU.Stream()
}

func (c *Comm) launch(ctx context.Context, calls []call.Call, streams []uintptr, wait bool, handle *Handle) error {
	return c.queue(ctx, streams[0], wait, handle, func() error { return c.parts.GPU.Launch(ctx, calls, streams) })
}

// queue has launch put calls on a stream. It leaves them to the handle if there is one, and otherwise waits
// for them if asked to.
func (c *Comm) queue(ctx context.Context, stream uintptr, wait bool, handle *Handle, launch func() error) error {
	if handle != nil {
		if err := c.parts.GPU.CheckWaitable(stream); err != nil {
			return err
		}
	}
	if err := launch(); err != nil || !wait && handle == nil {
		return err
	}
	mark, err := c.parts.GPU.Mark(stream)
	if err != nil {
		return err
	}
	if handle != nil {
		handle.addMark(c, mark)
		return nil
	}
	return c.parts.GPU.Await(ctx, mark)
}

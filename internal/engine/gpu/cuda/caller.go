package cuda

import (
	"runtime"

	"github.com/shoal/shoal/internal/dl"
)

// Words of the frame that a caller keeps for itself. Methods use those from zero up.
const (
	wordContext = 6
	wordMode    = 7
)

// caller makes a series of driver calls from one thread. After a failure it skips the rest, and
// finish returns that failure.
type caller struct {
	*dl.Frame
	api       *api
	err       error
	displaced uintptr // the context to put back
	relaxed   bool
}

// begin starts calls that need no context.
func (a *api) begin() caller {
	runtime.LockOSThread()
	return caller{Frame: dl.NewFrame(), api: a}
}

// bind starts calls in the device's context. A thread that had no context keeps this one, which
// saves two calls the next time.
func (d *device) bind() caller {
	c := d.api.begin()
	c.do(d.api.ctxGetCurrent, c.Out(wordContext))
	if current := c.Word(wordContext); current != d.context {
		c.do(d.api.ctxSetCurrent, d.context)
		c.displaced = current
	}
	return c
}

// bindRelaxed is bind for calls that CUDA otherwise refuses while any thread captures a graph, and
// that would spoil that capture.
func (d *device) bindRelaxed() caller {
	c := d.bind()
	c.do(d.api.exchangeCaptureMode, c.In(wordMode, captureModeRelaxed))
	c.relaxed = c.err == nil
	return c
}

func (c *caller) do(fn dl.Func, arguments ...uintptr) { c.tolerate(success, fn, arguments...) }

// tolerate is do for a call with one more outcome that is no failure. It reports that outcome.
func (c *caller) tolerate(outcome int32, fn dl.Func, arguments ...uintptr) bool {
	if c.err != nil {
		return false
	}
	code := int32(c.Call(fn, arguments...))
	if code != outcome {
		c.err = c.api.check(fn, code)
	}
	return code == outcome
}

// get calls a function whose first parameter receives its result.
func (c *caller) get(fn dl.Func, arguments ...uintptr) uintptr {
	all := [8]uintptr{c.Out(0)}
	c.do(fn, all[:1+copy(all[1:], arguments)]...)
	return c.Word(0)
}

// undo makes a call that is due even after a failure.
func (c *caller) undo(fn dl.Func, arguments ...uintptr) {
	if code := int32(c.Call(fn, arguments...)); c.err == nil {
		c.err = c.api.check(fn, code)
	}
}

func (c *caller) finish() error {
	if c.relaxed {
		c.undo(c.api.exchangeCaptureMode, c.In(wordMode, c.Word(wordMode)))
	}
	if c.displaced != 0 {
		c.undo(c.api.ctxSetCurrent, c.displaced)
	}
	c.Release()
	runtime.UnlockOSThread()
	return c.err
}

// queue makes one call that puts work on a stream.
func (d *device) queue(fn dl.Func, arguments ...uintptr) error {
	c := d.bind()
	c.do(fn, arguments...)
	return c.finish()
}

// manage makes one call that is no part of any capture.
func (d *device) manage(fn dl.Func, arguments ...uintptr) error {
	c := d.bindRelaxed()
	c.do(fn, arguments...)
	return c.finish()
}

// create is manage for a function whose first parameter receives its result.
func (d *device) create(fn dl.Func, arguments ...uintptr) (uintptr, error) {
	c := d.bindRelaxed()
	result := c.get(fn, arguments...)
	return result, c.finish()
}

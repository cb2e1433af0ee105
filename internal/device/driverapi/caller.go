package driverapi

import (
	"runtime"

	"github.com/shoal/shoal/internal/dl"
)

// Words of the frame that a caller keeps for itself. Methods use those from zero up.
const (
	wordContext = 6
	wordMode    = 7
)

// Caller makes a series of driver calls from one thread. After a failure it skips the rest, and
// Finish returns that failure.
type Caller struct {
	*dl.Frame
	api       *API
	Err       error
	displaced uintptr // the context to put back
	switched  bool
	relaxed   bool
}

// Begin starts calls that need no context.
func (a *API) Begin() Caller {
	runtime.LockOSThread()
	return Caller{Frame: dl.NewFrame(), api: a}
}

// Bind starts calls in the device's context. A thread that had no context keeps this one, which
// saves two calls the next time.
func (d *Device) Bind() Caller {
	c := d.api.Begin()
	c.Do(d.api.GetCurrent, c.Out(wordContext))
	if current := c.Word(wordContext); current != d.context {
		c.Do(d.api.SetCurrent, d.context)
		c.displaced, c.switched = current, current != 0 || d.api.ZeroIsContext
	}
	return c
}

// BindRelaxed is Bind for calls that the runtime otherwise refuses while any thread captures a graph, and
// that would spoil that capture.
func (d *Device) BindRelaxed() Caller {
	c := d.Bind()
	c.Do(d.api.ExchangeCaptureMode, c.In(wordMode, CaptureModeRelaxed))
	c.relaxed = c.Err == nil
	return c
}

func (d *Device) BindThread() (unbind func(), err error) {
	c := d.Bind()
	if c.Err != nil {
		return nil, c.Finish()
	}
	return func() { _ = c.Finish() }, nil
}

// Do makes a call that must succeed.
func (c *Caller) Do(fn dl.Func, arguments ...uintptr) { c.Tolerate(Success, fn, arguments...) }

// Tolerate is Do for a call with one more outcome that is no failure. It reports that outcome.
func (c *Caller) Tolerate(outcome int32, fn dl.Func, arguments ...uintptr) bool {
	if c.Err != nil {
		return false
	}
	code := int32(c.Call(fn, arguments...))
	if code != outcome {
		c.Err = c.api.Check(fn, code)
	} else if code != Success && code != ErrorNotReady {
		c.api.forgetError()
	}
	return code == outcome
}

// Get calls a function whose first parameter receives its result.
func (c *Caller) Get(fn dl.Func, arguments ...uintptr) uintptr {
	all := [8]uintptr{c.Out(0)}
	c.Do(fn, all[:1+copy(all[1:], arguments)]...)
	return c.Word(0)
}

// undo makes a call that is due even after a failure.
func (c *Caller) undo(fn dl.Func, arguments ...uintptr) {
	if code := int32(c.Call(fn, arguments...)); c.Err == nil {
		c.Err = c.api.Check(fn, code)
	}
}

// Finish leaves the thread as it was found.
func (c *Caller) Finish() error {
	if c.relaxed {
		c.undo(c.api.ExchangeCaptureMode, c.In(wordMode, c.Word(wordMode)))
	}
	if c.switched {
		c.undo(c.api.SetCurrent, c.displaced)
	}
	c.Release()
	runtime.UnlockOSThread()
	return c.Err
}

// Queue makes one call that puts work on a stream.
func (d *Device) Queue(fn dl.Func, arguments ...uintptr) error {
	c := d.Bind()
	c.Do(fn, arguments...)
	return c.Finish()
}

// manage makes one call that is no part of any capture.
func (d *Device) manage(fn dl.Func, arguments ...uintptr) error {
	c := d.BindRelaxed()
	c.Do(fn, arguments...)
	return c.Finish()
}

// Create is manage for a function whose first parameter receives its result.
func (d *Device) Create(fn dl.Func, arguments ...uintptr) (uintptr, error) {
	c := d.BindRelaxed()
	result := c.Get(fn, arguments...)
	return result, c.Finish()
}

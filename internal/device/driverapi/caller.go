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

// Bind starts calls in the device's context. Finish takes it away again even from a thread that had none, since the
// application's runtime would take it for the thread's choice of device.
func (d *Device) Bind() Caller {
	c := d.api.Begin()
	c.Do(d.api.GetCurrent, c.Out(wordContext))
	if current := c.Word(wordContext); c.Err == nil && current != d.context {
		c.Do(d.api.SetCurrent, d.context)
		c.displaced, c.switched = current, true
	}
	return c
}

// BindRelaxed is Bind for calls that the runtime otherwise refuses while any thread captures a graph, and
// that would spoil that capture.
func (d *Device) BindRelaxed() Caller {
	c := d.Bind()
	c.Relax()
	return c
}

// Relax lets the calls that follow pass beside a graph capture.
func (c *Caller) Relax() {
	c.relaxed = c.Try(c.api.ExchangeCaptureMode, c.In(wordMode, CaptureModeRelaxed))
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

// Try makes a call that may fail in any way, and reports whether it succeeded.
func (c *Caller) Try(fn dl.Func, arguments ...uintptr) bool {
	if c.Err != nil {
		return false
	}
	if int32(c.Call(fn, arguments...)) != Success {
		c.api.forgetError()
		return false
	}
	return true
}

// Get calls a function whose first parameter receives its result.
func (c *Caller) Get(fn dl.Func, arguments ...uintptr) uintptr {
	all := [8]uintptr{c.Out(0)}
	c.Do(fn, all[:1+copy(all[1:], arguments)]...)
	return c.Word(0)
}

// Undo makes a call that is due even after a failure.
func (c *Caller) Undo(fn dl.Func, arguments ...uintptr) {
	if err := c.api.Check(fn, int32(c.Call(fn, arguments...))); c.Err == nil {
		c.Err = err
	}
}

// Finish leaves the thread as it was found.
func (c *Caller) Finish() error {
	if c.relaxed {
		c.Undo(c.api.ExchangeCaptureMode, c.In(wordMode, c.Word(wordMode)))
	}
	if c.switched {
		c.Undo(c.api.SetCurrent, c.displaced)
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

// manage makes one call that other streams' captures must not notice.
func (d *Device) manage(fn dl.Func, arguments ...uintptr) error {
	c := d.BindRelaxed()
	c.Do(fn, arguments...)
	return c.Finish()
}

// QueueCopy is Queue for a copy, which a runtime may make at once if one side is pageable.
func (d *Device) QueueCopy(fn dl.Func, arguments ...uintptr) error { return d.manage(fn, arguments...) }

// Create is manage for a function whose first parameter receives its result.
func (d *Device) Create(fn dl.Func, arguments ...uintptr) (uintptr, error) {
	c := d.BindRelaxed()
	result := c.Get(fn, arguments...)
	return result, c.Finish()
}

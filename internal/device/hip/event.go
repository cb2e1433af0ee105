package hip

import (
	"errors"
	"time"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driverapi"
)

// nap is the time between two looks at an event.
const nap = 50 * time.Microsecond

// NewEvent gives every event a time, for Done. The runtime queues the same marker for both kinds.
func (d *device) NewEvent(bool) (driver.Event, error) { return d.Device.NewEvent(true) }

func (d *device) DestroyEvent(event driver.Event) error {
	d.captured.Delete(event)
	return d.Device.DestroyEvent(event)
}

func (d *device) Record(event driver.Event, stream driver.Stream) error {
	c := d.Bind()
	c.Do(d.system.EventRecord, uintptr(event), stream)
	if point := d.pointOf(&c, stream); point != nil {
		d.captured.Store(event, point)
	} else {
		d.captured.Delete(event)
	}
	return c.Finish()
}

func (d *device) Follow(stream driver.Stream, event driver.Event) error {
	c := d.Bind()
	if point, found := d.captured.Load(event); found {
		d.followCaptured(&c, stream, event, point.(*capturePoint))
		return c.Finish()
	}
	// An event that has been reached needs no wait, and before ROCm 6.2 a wait would read its stream even if that was destroyed.
	// The runtime also refuses while that stream is being captured, which leaves only waiting here.
	for d.progress(&c, event) != driverapi.Success && c.Tolerate(errorCaptureIsolation, d.system.StreamWaitEvent, stream, uintptr(event), 0) {
		time.Sleep(nap)
	}
	return c.Finish()
}

func (d *device) Done(event driver.Event) (bool, error) {
	c := d.BindRelaxed()
	pending := d.progress(&c, event) == driverapi.ErrorNotReady
	err := c.Finish()
	return !pending && err == nil, err
}

// progress asks for the time from the event to itself, which says as much as hipEventQuery and never looks at captures.
// hipEventQuery spoils one that has since begun on the event's stream, and in some releases of ROCm 7 any in global mode.
func (d *device) progress(c *driverapi.Caller, event driver.Event) (code int32) {
	if c.Err != nil {
		return errorInvalidHandle
	}
	elapsed := d.system.EventElapsedTime
	switch code = int32(c.Call(elapsed, c.Out(0), uintptr(event), uintptr(event))); code {
	case driverapi.ErrorNotReady:
	case errorInvalidHandle: // it was never recorded
		c.Call(d.system.ClearError)
	default:
		c.Err = d.system.Check(elapsed, code)
	}
	return code
}

// synchronizeByEvent is for ROCm 6.0, which waits for no stream during any capture in global mode, whatever the thread's mode.
func (d *device) synchronizeByEvent(stream driver.Stream) error {
	if capture, err := d.CaptureID(stream); err != nil || capture != 0 {
		return errors.Join(errors.New("cannot wait for a stream that is being captured; wait after the graph is replayed"), err)
	}
	event, err := d.NewEvent(true)
	if err != nil {
		return err
	}
	err = d.Record(event, stream)
	for done := false; !done && err == nil; done, err = d.Done(event) {
		time.Sleep(nap)
	}
	return errors.Join(err, d.DestroyEvent(event))
}

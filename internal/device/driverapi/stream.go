package driverapi

import (
	"errors"
	"math"

	"github.com/shoal/shoal/internal/device/driver"
)

var errCaptureSpoiled = errors.New("an earlier error spoiled the stream's graph capture: end the capture and begin again")

func (d *Device) NewStream(independent bool) (driver.Stream, error) {
	if independent {
		return d.Create(d.api.StreamCreate, StreamNonBlocking)
	}
	return d.Create(d.api.StreamCreate, 0)
}

func (d *Device) DestroyStream(stream driver.Stream) error {
	return d.manage(d.api.StreamDestroy, stream)
}

func (d *Device) Synchronize(stream driver.Stream) error {
	c := d.BindRelaxed()
	d.synchronize(&c, stream)
	return c.Finish()
}

func (d *Device) synchronize(c *Caller, stream driver.Stream) {
	if d.SynchronizeBesideCapture == nil {
		c.Do(d.api.StreamSynchronize, stream)
	} else if c.Tolerate(ErrorCaptureUnsupported, d.api.StreamSynchronize, stream) {
		c.Err = d.SynchronizeBesideCapture(stream)
	}
}

func (d *Device) NewEvent(timed bool) (driver.Event, error) {
	var flags uintptr
	if !timed {
		flags = EventDisableTiming
	}
	event, err := d.Create(d.api.EventCreate, flags)
	return driver.Event(event), err
}

func (d *Device) DestroyEvent(event driver.Event) error {
	return d.manage(d.api.EventDestroy, uintptr(event))
}

func (d *Device) Record(event driver.Event, stream driver.Stream) error {
	return d.Queue(d.api.EventRecord, uintptr(event), stream)
}

func (d *Device) Follow(stream driver.Stream, event driver.Event) error {
	return d.Queue(d.api.StreamWaitEvent, stream, uintptr(event), 0)
}

func (d *Device) Done(event driver.Event) (bool, error) {
	c := d.BindRelaxed()
	pending := c.Tolerate(ErrorNotReady, d.api.EventQuery, uintptr(event))
	err := c.Finish()
	return !pending && err == nil, err
}

func (d *Device) Microseconds(from, to driver.Event) (float64, error) {
	milliseconds, err := d.Create(d.api.EventElapsedTime, uintptr(from), uintptr(to))
	return 1000 * float64(math.Float32frombits(uint32(milliseconds))), err
}

func (d *Device) CaptureID(stream driver.Stream) (uint64, error) {
	if stream == 0 {
		return 0, nil // The default stream is never captured.
	}
	c := d.Bind()
	c.Do(d.api.GetCaptureInfo, stream, c.Out(0), c.Out(1), 0, 0, 0)
	status, id := c.Word(0), uint64(c.Word(1))
	switch err := c.Finish(); {
	case err != nil:
		return 0, err
	case status == CaptureStatusInvalidated:
		return 0, errCaptureSpoiled
	case status == CaptureStatusActive:
		return id, nil
	}
	return 0, nil
}

func (d *Device) Capture(stream driver.Stream, queue func() error) (driver.Graph, error) {
	// A relaxed capture restricts no other thread, and may end on another thread than it began on.
	if err := d.Queue(d.api.BeginCapture, stream, CaptureModeRelaxed); err != nil {
		return 0, err
	}
	queueErr := queue()

	c := d.BindRelaxed()
	c.Do(d.api.EndCapture, stream, c.Out(1))
	template := c.Word(1)
	if queueErr != nil {
		c.Err = queueErr
	}
	graph := c.Get(d.api.GraphInstantiate, template, 0)
	if template != 0 {
		c.Undo(d.api.GraphDestroy, template)
	}
	return driver.Graph(graph), c.Finish()
}

func (d *Device) Replay(graph driver.Graph, stream driver.Stream) error {
	return d.Queue(d.api.GraphLaunch, uintptr(graph), stream)
}

func (d *Device) DestroyGraph(graph driver.Graph) error {
	return d.manage(d.api.GraphExecDestroy, uintptr(graph))
}

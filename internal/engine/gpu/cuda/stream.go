package cuda

import (
	"errors"
	"math"

	"github.com/shoal/shoal/internal/engine/gpu/driver"
	"github.com/shoal/shoal/internal/memory"
)

var errCaptureSpoiled = errors.New("an earlier error spoiled the stream's graph capture: end the capture and begin again")

func (d *device) NewStream(independent bool) (driver.Stream, error) {
	if independent {
		return d.create(d.api.streamCreate, streamNonBlocking)
	}
	return d.create(d.api.streamCreate, 0)
}

func (d *device) DestroyStream(stream driver.Stream) error {
	return d.manage(d.api.streamDestroy, stream)
}

func (d *device) Synchronize(stream driver.Stream) error {
	return d.manage(d.api.streamSynchronize, stream)
}

func (d *device) NewEvent(timed bool) (driver.Event, error) {
	var flags uintptr
	if !timed {
		flags = eventDisableTiming
	}
	event, err := d.create(d.api.eventCreate, flags)
	return driver.Event(event), err
}

func (d *device) DestroyEvent(event driver.Event) error {
	return d.manage(d.api.eventDestroy, uintptr(event))
}

func (d *device) Record(event driver.Event, stream driver.Stream) error {
	return d.queue(d.api.eventRecord, uintptr(event), stream)
}

func (d *device) Follow(stream driver.Stream, event driver.Event) error {
	return d.queue(d.api.streamWaitEvent, stream, uintptr(event), 0)
}

// memOp is CUstreamBatchMemOpParams. Without flags, a wait is for at least the value.
type memOp struct{ operation, address, value, flags, _, _ uint64 }

func (d *device) Gate(word driver.Ptr, stream driver.Stream) error {
	ops := [...]memOp{{operation: memOpWait32, address: uint64(word), value: 1}, {operation: memOpWrite32, address: uint64(word)}}
	c := d.bind()
	c.do(d.api.streamBatchMemOp, stream, uintptr(len(ops)), c.Stage(memory.Bytes(ops[:])), 0)
	return c.finish()
}

func (d *device) Done(event driver.Event) (bool, error) {
	c := d.bindRelaxed()
	pending := c.tolerate(errorNotReady, d.api.eventQuery, uintptr(event))
	err := c.finish()
	return !pending && err == nil, err
}

func (d *device) Microseconds(from, to driver.Event) (float64, error) {
	milliseconds, err := d.create(d.api.eventElapsedTime, uintptr(from), uintptr(to))
	return 1000 * float64(math.Float32frombits(uint32(milliseconds))), err
}

func (d *device) CaptureID(stream driver.Stream) (uint64, error) {
	if stream == 0 {
		return 0, nil // CUDA never captures the default stream.
	}
	c := d.bind()
	c.do(d.api.getCaptureInfo, stream, c.Out(0), c.Out(1), 0, 0, 0)
	status, id := c.Word(0), uint64(c.Word(1))
	switch err := c.finish(); {
	case err != nil:
		return 0, err
	case status == captureStatusInvalidated:
		return 0, errCaptureSpoiled
	case status == captureStatusActive:
		return id, nil
	}
	return 0, nil
}

func (d *device) Capture(stream driver.Stream, queue func() error) (driver.Graph, error) {
	// A relaxed capture restricts no other thread, and may end on another thread than it began on.
	if err := d.queue(d.api.beginCapture, stream, captureModeRelaxed); err != nil {
		return 0, err
	}
	queueErr := queue()

	c := d.bindRelaxed()
	c.do(d.api.endCapture, stream, c.Out(1))
	template := c.Word(1)
	if queueErr != nil {
		c.err = queueErr
	}
	graph := c.get(d.api.graphInstantiate, template, 0)
	if template != 0 {
		c.undo(d.api.graphDestroy, template)
	}
	return driver.Graph(graph), c.finish()
}

func (d *device) Replay(graph driver.Graph, stream driver.Stream) error {
	return d.queue(d.api.graphLaunch, uintptr(graph), stream)
}

func (d *device) DestroyGraph(graph driver.Graph) error {
	return d.manage(d.api.graphExecDestroy, uintptr(graph))
}

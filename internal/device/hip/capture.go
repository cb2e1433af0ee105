package hip

import (
	"slices"
	"unsafe"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driverapi"
	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/memory"
)

// capturePoint is what a captured Record stands for: the nodes that the stream's next one would have followed.
type capturePoint struct {
	capture uint64
	nodes   []uintptr
}

// pointOf returns nil for a stream that is not being captured.
func (d *device) pointOf(c *driverapi.Caller, stream driver.Stream) *capturePoint {
	if stream == 0 {
		return nil
	}
	c.Do(d.system.GetCaptureInfo, stream, c.Out(0), c.Out(1), 0, c.Out(2), c.Out(3))
	if c.Err != nil || c.Word(0) != driverapi.CaptureStatusActive {
		return nil
	}
	nodes := unsafe.Slice((*uintptr)(dl.Pointer(c.Word(2))), c.Word(3)) // the runtime's own, until the stream is next used
	return &capturePoint{capture: uint64(c.Word(1)), nodes: slices.Clone(nodes)}
}

// followCaptured uses hipStreamWaitEvent only to bring a stream into the capture. That call makes the stream a child of the
// event's, and hipStreamEndCapture recurses without end if two streams other than the first have so followed each other.
func (d *device) followCaptured(c *driverapi.Caller, stream driver.Stream, event driver.Event, point *capturePoint) {
	takesPart := func() bool {
		now := d.pointOf(c, stream)
		return now != nil && now.capture == point.capture
	}
	how := uintptr(addDependencies)
	if !takesPart() {
		c.Do(d.system.StreamWaitEvent, stream, uintptr(event), 0)
		if len(point.nodes) > 0 || !takesPart() {
			return
		}
		// In ROCm 6 an event that is recorded before a capture's first node keeps the nodes of an earlier graph.
		how = setDependencies
	}
	c.Do(d.system.updateCaptureDependencies, stream, c.Pin(memory.Bytes(point.nodes)), uintptr(len(point.nodes)), how)
}

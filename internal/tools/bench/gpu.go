package bench

import (
	"errors"
	"fmt"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/device"
	"github.com/shoal/shoal/internal/device/driver"
)

const stagingBytes = 8 << 20

// GPU is the Device of one stream, timed by events. What it allocates lasts until Close.
type GPU struct {
	Ordinal int
	Driver  driver.Device
	Stream  driver.Stream

	began, ended driver.Event
	allocations  []driver.Ptr
	staging      []byte
	pinned       bool
}

// OpenGPU opens the device of a rank. Ranks take the visible devices in turn.
func OpenGPU(rank int) (*GPU, error) {
	vendor, count, err := findGPUs()
	if err != nil {
		return nil, err
	}
	g := &GPU{Ordinal: rank % count, staging: make([]byte, stagingBytes)}
	if g.Driver, err = vendor.Open(g.Ordinal); err != nil {
		return nil, err
	}
	_, err = g.Driver.Pin(g.staging)
	g.pinned = err == nil // downloads are only slower without
	var errs [3]error
	g.Stream, errs[0] = g.Driver.NewStream(true)
	g.began, errs[1] = g.Driver.NewEvent(true)
	g.ended, errs[2] = g.Driver.NewEvent(true)
	return g, errors.Join(errs[:]...)
}

func findGPUs() (vendor driver.Driver, count int, err error) {
	if vendor, err = device.OpenDriver(); err == nil {
		count, err = vendor.Count()
	}
	if err == nil && count == 0 {
		err = errors.New("the driver sees no GPU: check CUDA_VISIBLE_DEVICES")
	}
	return vendor, count, err
}

// Close frees the memory, the stream and the events.
func (g *GPU) Close() error {
	errs := []error{g.Driver.DestroyEvent(g.began), g.Driver.DestroyEvent(g.ended), g.Driver.DestroyStream(g.Stream)}
	if g.pinned {
		errs = append(errs, g.Driver.Unpin(g.staging))
	}
	for _, address := range g.allocations {
		errs = append(errs, g.Driver.Free(address))
	}
	return errors.Join(errs...)
}

// Alloc implements Device.
func (g *GPU) Alloc(bytes int) (shoal.Buffer, error) {
	address, err := g.Driver.Alloc(max(bytes, 1))
	if err != nil {
		return shoal.Buffer{}, fmt.Errorf("%w: try smaller sizes or fewer ranks", err)
	}
	g.allocations = append(g.allocations, address)
	return shoal.Device(address, shoal.Uint8, bytes), nil
}

// Fill implements Device. It uploads one tile and doubles it on the device.
func (g *GPU) Fill(buffer shoal.Buffer, tile []byte) error {
	start, length := buffer.Pointer(), buffer.Len()
	if length == 0 {
		return nil
	}
	filled := min(len(tile), length)
	err := g.Driver.Upload(start, tile[:filled], g.Stream)
	for ; err == nil && filled < length; filled *= 2 {
		err = g.Driver.Copy(start+uintptr(filled), start, min(filled, length-filled), g.Stream)
	}
	return errors.Join(err, g.Synchronize())
}

// Read implements Device.
func (g *GPU) Read(buffer shoal.Buffer, unit int, visit func([]byte)) error {
	for done := 0; done < buffer.Len(); {
		slice := g.staging[:min(stagingBytes/unit*unit, buffer.Len()-done)]
		if err := g.Driver.Download(slice, buffer.Pointer()+uintptr(done), g.Stream); err != nil {
			return err
		}
		visit(slice)
		done += len(slice)
	}
	return nil
}

// Time implements Device. The clock starts when the stream has finished its earlier work.
func (g *GPU) Time(work, wait func() error) (float64, error) {
	if err := g.Driver.Record(g.began, g.Stream); err != nil {
		return 0, err
	}
	if err := work(); err != nil {
		return 0, err
	}
	if err := errors.Join(g.Driver.Record(g.ended, g.Stream), wait(), g.Synchronize()); err != nil {
		return 0, err
	}
	return g.Driver.Microseconds(g.began, g.ended)
}

// Synchronize waits for the stream.
func (g *GPU) Synchronize() error { return g.Driver.Synchronize(g.Stream) }

// Graph is captured work.
type Graph struct {
	gpu    *GPU
	handle driver.Graph
}

// Capture records what work puts on the stream.
func (g *GPU) Capture(work func() error) (Graph, error) {
	handle, err := g.Driver.Capture(g.Stream, work)
	return Graph{g, handle}, err
}

// Replay queues the work again.
func (g Graph) Replay() error { return g.gpu.Driver.Replay(g.handle, g.gpu.Stream) }

// Destroy frees the graph.
func (g Graph) Destroy() error { return g.gpu.Driver.DestroyGraph(g.handle) }

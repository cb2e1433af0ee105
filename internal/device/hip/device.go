package hip

import (
	"fmt"
	"sync"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driverapi"
)

// device is a GPU, or one partition of it. It has no driver.StreamWaiter, because HIP cannot capture a stream's
// wait. Nor does it need them: the kernels of different processes run side by side.
type device struct {
	*driverapi.Device
	*driverapi.Sharing
	system  *system
	ordinal uintptr
	// captured has a *capturePoint for each driver.Event whose latest Record was captured.
	captured sync.Map
}

// AllocScratch asks for uncached memory. Ordinary memory is promised to be coherent only between kernels.
func (d *device) AllocScratch(bytes int) (driver.Ptr, error) {
	return d.AllocWith(d.system.mallocWithFlags, bytes, deviceMallocUncached)
}

// Pin asks for uncached memory too, since flags lie there when GPUs have no path to each other. Runtimes that lack
// the flag refuse it, and then give memory that is coherent at system scope.
func (d *device) Pin(memory []byte) (driver.Ptr, error) {
	if p, err := d.PinWith(memory, hostRegisterUncached); err == nil {
		return p, nil
	}
	return d.Device.Pin(memory)
}

func (d *device) Allocation(p driver.Ptr) (base driver.Ptr, bytes int, err error) {
	// The range alone would not do: pinned host memory has one too.
	if kind, _ := d.system.MemoryAt(p); kind != driver.OnDevice {
		return 0, 0, fmt.Errorf("address %#x is not device memory", p)
	}
	c := d.BindRelaxed()
	base = c.Get(d.system.MemGetAddressRange, c.Out(1), p)
	bytes = int(c.Word(1))
	return base, bytes, c.Finish()
}

func (d *device) Copy(dst, src driver.Ptr, bytes int, stream driver.Stream) error {
	if bytes == 0 {
		return nil
	}
	return d.QueueCopy(d.system.memcpyAsync, dst, src, uintptr(bytes), memcpyDefault, stream)
}

// NewStream gives independent streams the highest priority. The streams of each priority share four
// hardware queues, where one of the application's could otherwise hold them up with a spinning kernel.
func (d *device) NewStream(independent bool) (driver.Stream, error) {
	if !independent {
		return d.Device.NewStream(false)
	}
	return d.newStreamAt(greatestPriority)
}

// NewServiceStream implements driver.QueueSharer with the lowest priority, which Shoal gives to nothing that waits for a peer.
func (d *device) NewServiceStream() (driver.Stream, error) { return d.newStreamAt(leastPriority) }

// The results of hipDeviceGetStreamPriorityRange.
const leastPriority, greatestPriority = 0, 1

func (d *device) newStreamAt(end int) (driver.Stream, error) {
	c := d.BindRelaxed()
	c.Do(d.system.deviceGetStreamPriorityRange, c.Out(leastPriority), c.Out(greatestPriority))
	stream := c.Get(d.system.streamCreateWithPriority, driverapi.StreamNonBlocking, c.Word(end))
	return stream, c.Finish()
}

func (d *device) LinkTo(peer driver.UUID) (driver.Link, error) {
	other := d.system.ordinalOf(peer)
	if other < 0 {
		// HIP answers no questions about a hidden device. Map fails if there is no path.
		return driver.Link{Reachable: true}, nil
	}
	if uintptr(other) == d.ordinal {
		return driver.Link{Known: true, Reachable: true, WholeLines: true}, nil
	}
	link := driver.Link{Known: true}
	c := d.system.Begin()
	if link.Reachable = c.Get(d.system.deviceCanAccessPeer, d.ordinal, uintptr(other)) != 0; link.Reachable {
		c.Tolerate(errorInvalidValue, d.system.getLinkType, d.ordinal, uintptr(other), c.Out(0), c.Out(1))
		link.WholeLines = c.Word(0) == linkTypeXGMI && c.Word(1) == 1 // one hop
	}
	return link, c.Finish()
}

func (d *device) EnablePeer(peer driver.Device) error {
	other, isHIP := peer.(*device)
	if !isHIP {
		return fmt.Errorf("%s cannot use the memory of another driver's device", d.Info().Name)
	}
	if other == d {
		return nil
	}
	c := d.BindRelaxed()
	c.Tolerate(errorPeerAlreadyEnabled, d.system.deviceEnablePeerAccess, other.ordinal, 0)
	return c.Finish()
}

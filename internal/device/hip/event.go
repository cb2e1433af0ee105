package hip

import (
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driverapi"
)

// NewEvent gives every event a time, for Done. The runtime queues the same marker for both kinds.
func (d *device) NewEvent(bool) (driver.Event, error) { return d.Device.NewEvent(true) }

// Done asks for the time from the event to itself, which says as much as hipEventQuery and never looks at captures.
// hipEventQuery spoils one that has since begun on the event's stream, and in some releases of ROCm 7 any in global mode.
func (d *device) Done(event driver.Event) (bool, error) {
	c := d.BindRelaxed()
	if c.Err != nil {
		return false, c.Finish()
	}
	elapsed := d.system.EventElapsedTime
	code := int32(c.Call(elapsed, c.Out(0), uintptr(event), uintptr(event)))
	switch code {
	case driverapi.ErrorNotReady:
	case errorInvalidHandle: // it was never recorded
		c.Call(d.system.ClearError)
	default:
		c.Err = d.system.Check(elapsed, code)
	}
	err := c.Finish()
	return code != driverapi.ErrorNotReady && err == nil, err
}

package cuda

import (
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driverapi"
	"github.com/shoal/shoal/internal/dl"
)

// CaptureID precedes every launch. A stream that the program has made knows its context, so the usual answer needs no binding.
func (d *device) CaptureID(stream driver.Stream) (uint64, error) {
	if stream > perThreadStream {
		frame := dl.NewFrame()
		code := frame.Call(d.api.GetCaptureInfo, stream, frame.Out(0), frame.Out(1), 0, 0, 0)
		captured := frame.Word(0) != 0
		if frame.Release(); int32(code) == driverapi.Success && !captured {
			return 0, nil
		}
	}
	return d.Device.CaptureID(stream)
}

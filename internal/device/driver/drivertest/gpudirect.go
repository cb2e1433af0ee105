package drivertest

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/device/driver"
)

func testGPUDirect(r *Rig) {
	const bytes = 4 << 20
	direct, p := r.Device.GPUDirect(), r.allocated(r.Device.AllocScratch, bytes)
	r.Logf("%+v", direct)
	if !direct.DmaBuf {
		if _, err := r.Device.ExportDmaBuf(p, bytes); !errors.Is(err, driver.ErrNoDmaBuf) {
			r.Errorf("a device without dma-bufs gives %v", err)
		}
		return
	}
	page := os.Getpagesize()
	for _, part := range []struct{ offset, bytes int }{{0, bytes}, {page + 256, page}, {bytes - 1, 1}} {
		start := p + uintptr(part.offset)
		buf, err := r.Device.ExportDmaBuf(start, part.bytes)
		r.must(err)
		if (int(buf.Address)|buf.Bytes|int(buf.Offset))%page != 0 || buf.Bytes >= part.bytes+2*page ||
			buf.Address > start || int(start-buf.Address)+part.bytes > buf.Bytes {
			r.Errorf("%+v is not the pages under %d bytes at %#x", buf, part.bytes, start)
		}
		if flags, err := unix.FcntlInt(buf.File.Fd(), unix.F_GETFD, 0); err != nil || flags&unix.FD_CLOEXEC == 0 {
			r.Errorf("the descriptor has the flags %#x (%v), and should close on exec", flags, err)
		}
		r.must(buf.File.Close())
	}
	_, err := r.Device.ExportDmaBuf(p, 0)
	r.refuses("exporting nothing", err)
	_, err = r.Device.ExportDmaBuf(p+1, bytes)
	r.refuses("exporting more than an allocation", err)
	_, err = r.Device.ExportDmaBuf(r.newHandshakeFlags().device, page)
	r.refuses("exporting host memory", err)
}

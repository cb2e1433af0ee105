package cuda

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driver/drivertest"
)

func TestGPUDirectFollowsTheDevice(t *testing.T) {
	module := filepath.Join(t.TempDir(), "version")
	check(t, os.WriteFile(module, nil, 0o600))
	defer func(usual []string) { peerMemoryModules = usual }(peerMemoryModules)
	for _, test := range []struct {
		flag, module string
		want         driver.GPUDirect
	}{
		{"-DCAPABILITY=8", module, driver.GPUDirect{NeedsFlush: true}},
		{"-DATTRIBUTE=100", "", driver.GPUDirect{NeedsFlush: true, OnC2C: true}},
		{"-DATTRIBUTE=116", "", driver.GPUDirect{}},
		{"-DATTRIBUTE=116", module, driver.GPUDirect{PeerMemory: true}},
		{"-DATTRIBUTE=124", "", driver.GPUDirect{DmaBuf: true}},
	} {
		peerMemoryModules = []string{test.module}
		d, err := fakeDevice(t, test.flag)
		check(t, err)
		if got := d.GPUDirect(); got != test.want {
			t.Errorf("%s: got %+v, want %+v", test.flag, got, test.want)
		}
		const ordinary = 1 << 28 // as in virtual.c
		buf, err := d.ExportDmaBuf(ordinary+8, 8)
		if !test.want.DmaBuf {
			drivertest.ExpectError(t, err, driver.ErrNoDmaBuf)
			continue
		}
		check(t, err)
		if want := (driver.DmaBuf{File: buf.File, Address: ordinary, Bytes: os.Getpagesize()}); buf != want {
			t.Errorf("got %+v, want %+v", buf, want)
		}
		check(t, buf.File.Close())
	}
}

package drivertest

import (
	"bytes"
	"math/rand/v2"
	"unsafe"

	"github.com/shoal/shoal/internal/device/driver"
)

func testDevices(r *Rig) {
	count, err := r.subject.Driver.Count()
	r.must(err)
	_, err = r.subject.Driver.Open(count)
	r.refuses("opening a device past the last", err)
	again, err := r.subject.Driver.Open(0)
	r.must(err)
	if again != r.Device {
		r.Error("opening an ordinal again gave another Device")
	}
	info := r.Device.Info()
	if info.Name == "" || info.Target == "" || info.UUID == (driver.UUID{}) || info.Processors < 1 || info.Threads < 1 {
		r.Errorf("incomplete description: %+v", info)
	}
	link, err := r.Device.LinkTo(info.UUID)
	r.must(err)
	if !link.Known || !link.Reachable || !link.WholeLines {
		r.Errorf("the link to itself is %+v", link)
	}
	link, err = r.Device.LinkTo(driver.UUID{1})
	r.must(err)
	if link.Known || link.WholeLines {
		r.Errorf("the link to a hidden device is %+v", link)
	}
	r.must(r.Device.EnablePeer(r.Device))
}

// secondDevice skips the test unless there is one, with a path to the first.
func (r *Rig) secondDevice() *Rig {
	if count, _ := r.subject.Driver.Count(); count < 2 {
		r.Skip("needs two devices")
	}
	peer := newRig(r.TB, r.subject, 1)
	link, err := r.Device.LinkTo(peer.Device.Info().UUID)
	r.must(err)
	if !link.Known {
		r.Error("the link to a visible device is not known")
	}
	if !link.Reachable {
		r.Skip("the first two devices have no path between them")
	}
	return peer
}

func testPeers(r *Rig) {
	peer := r.secondDevice()
	r.must(r.Device.EnablePeer(peer.Device))
	r.must(r.Device.EnablePeer(peer.Device))
	p := peer.zeroed(4*words, 0)
	r.queueAdd(p, p, 7, 0)
	r.must(r.Device.Synchronize(0))
	peer.expectWords(p, 7, 0)
}

func testAllocation(r *Rig) {
	const size = 1000
	p := r.zeroed(size, 0)
	if p%256 != 0 {
		r.Errorf("%#x is not aligned to 256 bytes", p)
	}
	base, length, err := r.Device.Allocation(p + size - 1)
	r.must(err)
	if base != p || length < size {
		r.Errorf("Allocation gave %d bytes at %#x, want %d at %#x", length, base, size, p)
	}
	_, _, err = r.Device.Allocation(uintptr(unsafe.Pointer(r)))
	r.refuses("Allocation of host memory", err)
	_, _, err = r.Device.Allocation(r.newHandshakeFlags().device)
	r.refuses("Allocation of pinned memory", err)
	_, err = r.Device.Alloc(1 << 50)
	r.refuses("allocating a petabyte", err)
	r.must(r.Device.Synchronize(0))
}

func testTransfers(r *Rig) {
	const size = 3<<20 + 5
	want, got := make([]byte, size), make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{1}).Read(want)
	stream := r.newStream(true)
	from, to := r.zeroed(size, stream), r.zeroed(size+1, stream)+1

	r.must(r.Device.Upload(from, want, stream))
	r.must(r.Device.Copy(to, from, size, stream))
	r.must(r.Device.Zero(to+2, 7, stream))
	clear(want[2:9])
	r.must(r.Device.Download(got, to, stream))
	if !bytes.Equal(got, want) {
		r.Error("the bytes changed on their way through the device")
	}

	r.must(r.Device.Upload(to, nil, stream))
	r.must(r.Device.Download(nil, to, stream))
	r.must(r.Device.Zero(to, 0, stream))
	r.must(r.Device.Copy(to, from, 0, stream))
}

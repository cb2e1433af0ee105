package drivertest

import (
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/device/driver"
)

const (
	patience = 5 * time.Second
	// settle is long enough for work that wrongly runs ahead to have done so.
	settle = 20 * time.Millisecond
	// words is the length of the buffers that add works on.
	words = 4 * 1000
)

// Rig is a device with the suite's kernels loaded. Its methods end the test on an error, and free
// what they make when the test is over.
type Rig struct {
	testing.TB
	Device  driver.Device
	subject Subject

	add, handshake, cooperate, exchange, convert driver.Kernel
}

// NewRig opens the subject's first device.
func NewRig(t testing.TB, subject Subject) *Rig {
	t.Helper()
	return newRig(t, subject, 0)
}

func newRig(t testing.TB, subject Subject, ordinal int) *Rig {
	t.Helper()
	r := &Rig{TB: t, subject: subject}
	var err error
	r.Device, err = subject.Driver.Open(ordinal)
	r.must(err)
	kernels, err := r.Device.Load([]driver.Module{Module(t)}, subject.Options)
	r.must(err)
	r.add, r.handshake, r.cooperate, r.exchange, r.convert =
		kernels[0][0], kernels[0][1], kernels[0][2], kernels[0][3], kernels[0][4]
	return r
}

func (r *Rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *Rig) refuses(what string, err error) {
	r.Helper()
	if err == nil {
		r.Errorf("%s gave no error", what)
	}
}

func (r *Rig) finally(release func() error) {
	r.Cleanup(func() {
		if err := release(); err != nil {
			r.Error(err)
		}
	})
}

func (r *Rig) newStream(independent bool) driver.Stream {
	r.Helper()
	stream, err := r.Device.NewStream(independent)
	r.must(err)
	r.finally(func() error { return r.Device.DestroyStream(stream) })
	return stream
}

func (r *Rig) newEvent(timed bool) driver.Event {
	r.Helper()
	event, err := r.Device.NewEvent(timed)
	r.must(err)
	r.finally(func() error { return r.Device.DestroyEvent(event) })
	return event
}

func (r *Rig) zeroed(bytes int, stream driver.Stream) driver.Ptr {
	r.Helper()
	return r.zeroedFrom(r.Device.Alloc, bytes, stream)
}

func (r *Rig) zeroedFrom(alloc func(int) (driver.Ptr, error), bytes int, stream driver.Stream) driver.Ptr {
	r.Helper()
	p := r.allocated(alloc, bytes)
	r.must(r.Device.Zero(p, bytes, stream))
	return p
}

func (r *Rig) allocated(alloc func(int) (driver.Ptr, error), bytes int) driver.Ptr {
	r.Helper()
	p, err := alloc(bytes)
	r.must(err)
	r.finally(func() error { return r.Device.Free(p) })
	return p
}

func (r *Rig) done(event driver.Event) bool {
	r.Helper()
	done, err := r.Device.Done(event)
	r.must(err)
	return done
}

func (r *Rig) eventually(what string, condition func() bool) {
	r.Helper()
	for start := time.Now(); !condition(); time.Sleep(50 * time.Microsecond) {
		if time.Since(start) > patience {
			r.Fatalf("timed out waiting until %s", what)
		}
	}
}

func asBytes[T any](values []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(&values[0])), len(values)*int(unsafe.Sizeof(values[0])))
}

// Argument lays out a kernel's argument whose fields all have eight bytes.
func Argument(fields ...uintptr) []byte { return asBytes(fields) }

func (r *Rig) launch(kernel driver.Kernel, blocks int, stream driver.Stream, fields ...uintptr) {
	r.Helper()
	argument := Argument(fields...)
	r.must(r.Device.Launch(kernel, blocks, r.Device.Info().Threads, argument, stream))
	clear(argument) // Launch has copied it.
}

func (r *Rig) queueAdd(to, from driver.Ptr, amount uintptr, stream driver.Stream) {
	r.Helper()
	r.launch(r.add, 3, stream, to, from, words/4, amount)
}

func (r *Rig) expectWords(p driver.Ptr, want uint32, stream driver.Stream) {
	r.Helper()
	got := make([]uint32, words)
	r.must(r.Device.Download(asBytes(got), p, stream))
	for i, word := range got {
		if word != want {
			r.Fatalf("word %d is %d, want %d", i, word, want)
		}
	}
}

// handshakeFlags lie in pinned memory, where both a kernel and the host see them.
type handshakeFlags struct {
	fromKernel, fromHost *atomic.Uint64
	device               driver.Ptr
}

func (r *Rig) newPage() []byte {
	r.Helper()
	page, err := unix.Mmap(-1, 0, unix.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANONYMOUS)
	r.must(err)
	r.finally(func() error { return unix.Munmap(page) })
	return page
}

func (r *Rig) newHandshakeFlags() handshakeFlags {
	r.Helper()
	page := r.newPage()
	p, err := r.Device.Pin(page)
	r.must(err)
	r.finally(func() error { return r.Device.Unpin(page) })
	pair := (*[2]atomic.Uint64)(unsafe.Pointer(&page[0]))
	return handshakeFlags{fromKernel: &pair[0], fromHost: &pair[1], device: p}
}

// block holds up the stream with a spinning kernel until open is called.
func (r *Rig) block(stream driver.Stream) (open func()) {
	r.Helper()
	flags := r.newHandshakeFlags()
	r.launch(r.handshake, 1, stream, flags.device, flags.device+8, 1)
	open = func() { flags.fromHost.Store(1) }
	r.finally(func() error {
		open()
		return r.Device.Synchronize(stream)
	})
	r.eventually("the kernel runs", func() bool { return flags.fromKernel.Load() == 1 })
	return open
}

package drivertest

import (
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/device/driver"
)

// Application does on the first device what a program may do with the vendor's runtime, behind the driver's back.
// A test leaves out what needs a function that is nil. Memory is freed when the test ends.
type Application struct {
	AllocPool, AllocManaged func(t testing.TB, bytes int) driver.Ptr
	AllocVirtual            func(t testing.TB, v Virtual) driver.Ptr
	// CaptureGlobally is Device.Capture in the mode that restricts every thread, as PyTorch uses it.
	CaptureGlobally func(stream driver.Stream, queue func() error) (driver.Graph, error)
	// Context returns the calling thread's, or zero if it has none.
	Context func() uintptr
}

// Virtual describes VMM memory.
type Virtual struct {
	Segments []int
	// Descriptors lets it be exported, and PeerAccess opens it to the second device.
	Descriptors, PeerAccess bool
}

// onAnotherThread returns when run has. Its thread is not the caller's, if the caller is locked to one.
func onAnotherThread(run func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		run()
	}()
	<-done
}

// housekeeping makes the calls of a rank that connects, registers and deregisters. It checks after each.
func (r *Rig) housekeeping(handles []driver.Handle, check func(call string)) {
	d := r.Device
	step := func(call string, err error) {
		r.Helper()
		if err != nil {
			r.Fatalf("%s: %v", call, err)
		}
		check(call)
	}
	stream, err := d.NewStream(true)
	step("NewStream", err)
	event, err := d.NewEvent(false)
	step("NewEvent", err)
	page := r.newPage()
	pinned, err := d.Pin(page)
	step("Pin", err)
	for _, alloc := range []func(int) (driver.Ptr, error){d.Alloc, d.AllocScratch, d.AllocMappable} {
		p, err := alloc(4 * words)
		step("allocating", err)
		step("Zero", d.Zero(p, 4*words, stream))
		step("Upload", d.Upload(p, make([]byte, 8), stream))
		step("Download", d.Download(make([]byte, 8), p, stream))
		step("Copy", d.Copy(pinned, p, 8, stream))
		step("Launch", d.Launch(r.add, 1, 1, Argument(p, p, 1, 1), stream))
		step("Record", d.Record(event, stream))
		_, err = d.Done(event)
		step("Done", err)
		step("Synchronize", d.Synchronize(stream))
		_, _, err = d.Allocation(p)
		step("Allocation", err)
		kind, span := r.subject.Driver.MemoryAt(p)
		if kind != driver.OnDevice || span.Bytes != 0 && !span.Holds(p) || !d.Reaches(p, 4*words) {
			r.Error("new memory is not on the device, or out of its reach")
		}
		check("MemoryAt or Reaches")
		h, err := d.Share(p, 4*words)
		step("Share", err)
		h.Close()
		step("Free", d.Free(p))
	}
	for _, h := range handles {
		m, err := d.Map(h)
		step("Map", err)
		step("Unmap", m.Unmap())
	}
	_, err = d.LinkTo(driver.UUID{1})
	step("LinkTo", err)
	step("Unpin", d.Unpin(page))
	step("DestroyEvent", d.DestroyEvent(event))
	step("DestroyStream", d.DestroyStream(stream))
}

func testWorkBesideGlobalCapture(r *Rig) {
	capture := r.subject.Application.CaptureGlobally
	if capture == nil {
		capture = r.Device.Capture
	}
	r.inPeer(func() []driver.Handle { return r.shareAll(r.shareable()) }, func(handles []driver.Handle) {
		runtime.LockOSThread() // such a capture ends on the thread that began it
		defer runtime.UnlockOSThread()
		captured := r.newStream(true)
		p := r.zeroed(4*words, captured)
		work := func() {
			r.housekeeping(handles, func(call string) {
				if id, err := r.Device.CaptureID(captured); id == 0 {
					r.Fatalf("%s spoiled the capture: %v", call, err)
				}
			})
		}
		graph, err := capture(captured, func() error {
			r.queueAdd(p, p, 1, captured)
			work()
			onAnotherThread(work)
			r.queueAdd(p, p, 2, captured)
			return nil
		})
		r.must(err)
		r.must(r.Device.Replay(graph, captured))
		r.expectWords(p, 3, captured)
		r.must(r.Device.DestroyGraph(graph))
	})
}

func testThreadKeepsNoContext(r *Rig) {
	context := r.subject.Application.Context
	if context == nil {
		r.Skip("this driver's threads have no contexts")
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	check := func(call string) {
		if context() != 0 {
			r.Fatalf("%s left a context on the thread", call)
		}
	}
	check("an earlier call")
	r.housekeeping(r.shareAll(r.shareable()), check)
	_, err := r.Device.Alloc(1 << 50)
	r.refuses("allocating a petabyte", err)
	check("a call that failed")

	unbind, err := r.Device.BindThread()
	r.must(err)
	r.must(r.Device.Synchronize(0))
	if context() == 0 {
		r.Error("a bound thread has no context")
	}
	unbind()
	check("unbinding")
}

func testBindThread(r *Rig) {
	outer, err := r.Device.BindThread()
	r.must(err)
	defer outer()
	thread := unix.Gettid()
	inner, err := r.Device.BindThread()
	r.must(err)
	inner()
	r.housekeeping(nil, func(call string) {
		if runtime.Gosched(); unix.Gettid() != thread {
			r.Fatalf("the goroutine left its thread in %s", call)
		}
	})
}

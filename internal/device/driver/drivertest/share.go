package drivertest

import (
	"encoding/json"
	"errors"
	"flag"
	"math"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/device/driver"
)

// Granule is a length that every driver takes for a segment of VMM memory.
const Granule = 2 << 20

const handlesVariable = "DRIVERTEST_HANDLES"

// inPeer runs use in another process, on the handles that share makes in this one. That process runs the same test
// up to here, and gets false.
func (r *Rig) inPeer(share func() []driver.Handle, use func([]driver.Handle)) (isOwner bool) {
	if text := os.Getenv(handlesVariable); text != "" {
		var handles []driver.Handle
		r.must(json.Unmarshal([]byte(text), &handles))
		descriptor := uintptr(3)
		for i := range handles {
			for range handles[i].Segments {
				handles[i].Files = append(handles[i].Files, os.NewFile(descriptor, "inherited"))
				descriptor++
			}
		}
		use(handles)
		return false
	}
	handles := share()
	if r.subject.OneProcess {
		use(handles)
		return true
	}
	text, err := json.Marshal(handles)
	r.must(err)
	var files []*os.File
	for _, h := range handles {
		files = append(files, h.Files...)
	}
	r.runAgain(handlesVariable+"="+string(text), files)
	return true
}

// runAgain runs this test in a new process, with one more variable.
func (r *Rig) runAgain(variable string, files []*os.File) {
	r.Helper()
	peer := exec.CommandContext(r.Context(), os.Args[0], "-test.v", "-test.run=^"+strings.ReplaceAll(r.Name(), "/", "$/^")+"$",
		"-test.timeout="+flag.Lookup("test.timeout").Value.String())
	peer.Env, peer.ExtraFiles = append(os.Environ(), variable), files
	if output, err := peer.CombinedOutput(); err != nil || !strings.Contains(string(output), "--- PASS: "+r.Name()) {
		r.Fatalf("the other process: %v\n%s", err, output)
	}
}

func (r *Rig) share(p driver.Ptr, bytes int) driver.Handle {
	r.Helper()
	h, err := r.Device.Share(p, bytes)
	r.must(err)
	r.Cleanup(h.Close)
	return h
}

func (r *Rig) mapped(h driver.Handle) driver.Mapping {
	r.Helper()
	m, err := r.Device.Map(h)
	r.must(err)
	return m
}

// shareable returns zeroed ranges of every kind that Share takes, each long enough for queueAdd.
func (r *Rig) shareable() []driver.Ptr {
	ranges := []driver.Ptr{
		// A driver may cut these two from one block.
		r.zeroed(4*words, 0), r.zeroed(4*words, 0),
		r.zeroed(2*Granule, 0) + Granule + 256,
		r.zeroedFrom(r.Device.AllocScratch, 4*words, 0),
		r.zeroedFrom(r.Device.AllocMappable, 4*words+512, 0) + 512,
	}
	if alloc := r.subject.Application.AllocVirtual; alloc != nil {
		p := alloc(r, Virtual{Segments: []int{Granule, 2 * Granule, Granule}, Descriptors: true})
		r.must(r.Device.Zero(p, 4*Granule, 0))
		ranges = append(ranges, p+Granule+1024, p+3*Granule-2*words) // within a later segment, and across two
	}
	return ranges
}

func (r *Rig) shareAll(ranges []driver.Ptr) (handles []driver.Handle) {
	for _, p := range ranges {
		handles = append(handles, r.share(p, 4*words))
	}
	return handles
}

// addThroughMappings adds 9 to each range, after everything else that led to it has been let go.
func (r *Rig) addThroughMappings(handles []driver.Handle) {
	var first, second []driver.Mapping
	for _, h := range handles {
		first, second = append(first, r.mapped(h)), append(second, r.mapped(h))
		h.Close()
	}
	for i, m := range second {
		r.must(first[i].Unmap())
		r.refuses("unmapping twice", first[i].Unmap())
		r.queueAdd(m.Address, m.Address, 9, 0)
		r.must(r.Device.Synchronize(0))
		r.must(m.Unmap())
	}
}

func testShare(r *Rig) {
	var ranges []driver.Ptr
	if r.inPeer(func() []driver.Handle {
		ranges = r.shareable()
		return r.shareAll(ranges)
	}, r.addThroughMappings) {
		for _, p := range ranges {
			r.expectWords(p, 9, 0)
		}
	}
}

func testShareInOneProcess(r *Rig) {
	ranges := r.shareable()
	handles := r.shareAll(ranges)
	for _, h := range handles {
		for _, file := range h.Files {
			if flags, err := unix.FcntlInt(file.Fd(), unix.F_GETFD, 0); err != nil || flags&unix.FD_CLOEXEC == 0 {
				r.Errorf("child processes would inherit a handle's file: %v", err)
			}
		}
	}
	r.addThroughMappings(handles)
	for _, p := range ranges {
		r.expectWords(p, 9, 0)
		if !r.Device.Reaches(p, 4*words) {
			r.Errorf("the device does not reach its own memory at %#x", p)
		}
	}
}

// testMapBesideSpinningKernel is the position of a rank that connects to a peer while one of its kernels waits.
func testMapBesideSpinningKernel(r *Rig) {
	r.inPeer(func() []driver.Handle { return r.shareAll(r.shareable()) }, func(handles []driver.Handle) {
		stream, spun := r.newStream(false), r.newEvent(false)
		open := r.block(stream)
		r.must(r.Device.Record(spun, stream))
		check := func(call string, i int) {
			if r.done(spun) {
				r.Fatalf("%s of range %d waited for a kernel", call, i)
			}
		}
		var waiting []driver.Mapping
		for i, h := range handles {
			m := r.mapped(h)
			check("Map", i)
			if m.UnmapWaits {
				waiting = append(waiting, m)
				continue
			}
			r.must(m.Unmap())
			check("Unmap", i)
		}
		for i, alloc := range []func(int) (driver.Ptr, error){r.Device.Alloc, r.Device.AllocMappable} {
			p := r.allocated(alloc, 4*words)
			check("the allocation", i)
			r.share(p, 4*words)
			r.Device.Reaches(p, 4*words)
			check("Share or Reaches", i)
		}
		open()
		for _, m := range waiting {
			r.must(m.Unmap())
		}
	})
}

func testFreeWaits(r *Rig) {
	for i, alloc := range []func(int) (driver.Ptr, error){r.Device.Alloc, r.Device.AllocMappable} {
		p, err := alloc(4 * words)
		r.must(err)
		r.must(r.Device.Synchronize(0))
		open := r.block(r.newStream(true))
		freed := make(chan error, 1)
		go func() { freed <- r.Device.Free(p) }()
		if time.Sleep(5 * settle); len(freed) != 0 {
			r.Errorf("Free of allocation %d did not wait for a running kernel", i)
		}
		open()
		r.must(<-freed)
	}
}

func testUnshareable(r *Rig) {
	type example struct {
		p       driver.Ptr
		bytes   int
		reached bool
	}
	p := r.zeroed(Granule, 0)
	examples := map[string]example{
		"an empty range":           {p, 0, false},
		"a negative length":        {p, -1, false},
		"a range that is too long": {p + 256, Granule, false},
		"a range of all addresses": {p, math.MaxInt, false},
		"the null address":         {0, 8, false},
		"ordinary host memory":     {uintptr(unsafe.Pointer(r)), 8, false},
		"pinned memory":            {r.newHandshakeFlags().device, 8, true},
	}
	application := r.subject.Application
	if application.AllocPool != nil {
		examples["a pool"] = example{application.AllocPool(r, 4*words), 4 * words, true}
	}
	if application.AllocManaged != nil {
		examples["managed memory"] = example{application.AllocManaged(r, 4*words), 4 * words, true}
	}
	if alloc := application.AllocVirtual; alloc != nil {
		examples["VMM memory without descriptors"] = example{alloc(r, Virtual{Segments: []int{Granule, Granule}}), 2 * Granule, true}
		const count = driver.MaxSegments + 1
		many := alloc(r, Virtual{Segments: slices.Repeat([]int{Granule}, count), Descriptors: true})
		examples["too many segments"] = example{many, count * Granule, true}
		examples["a range past the last segment"] = example{many + (count-1)*Granule, Granule + 1, false}
		if h := r.share(many+Granule, driver.MaxSegments*Granule); len(h.Segments) != driver.MaxSegments || h.Offset != 0 {
			r.Errorf("the most segments gave %d, from offset %d", len(h.Segments), h.Offset)
		}
	}
	for name, e := range examples {
		if h, err := r.Device.Share(e.p, e.bytes); !errors.Is(err, driver.ErrNotShareable) || len(h.Files) != 0 {
			r.Errorf("sharing %s gave %v", name, err)
		}
		if reached := r.Device.Reaches(e.p, e.bytes); reached != e.reached {
			r.Errorf("Reaches gave %v for %s", reached, name)
		}
	}
	r.queueAdd(p, p, 1, 0) // The refusals have left no error behind.
	r.expectWords(p, 1, 0)
}

func testDamagedHandles(r *Rig) {
	ordinary, null := r.share(r.zeroed(4*words, 0), 4*words), r.openNull()
	for name, h := range map[string]driver.Handle{
		"an empty handle":       {},
		"a shortened handle":    {IPC: ordinary.IPC[:5]},
		"a negative offset":     {IPC: ordinary.IPC, Offset: -1},
		"lost files":            {Segments: []int{Granule}},
		"a nil file":            {Segments: []int{Granule}, Files: []*os.File{nil}},
		"a negative length":     {Segments: []int{Granule, -Granule}, Files: []*os.File{null, null}},
		"a file without memory": {Segments: []int{Granule}, Files: []*os.File{null}},
	} {
		_, err := r.Device.Map(h)
		r.refuses("mapping "+name, err)
	}
	r.must(r.Device.Synchronize(0))
}

func (r *Rig) openNull() *os.File {
	file, err := os.Open(os.DevNull)
	r.must(err)
	r.finally(file.Close)
	return file
}

// testReachOfPeer has the second device use the first one's memory, in one process.
func testReachOfPeer(r *Rig) {
	peer := r.secondDevice()
	type example struct {
		p       driver.Ptr
		reached bool
	}
	examples := map[string]example{
		"ordinary memory": {r.zeroed(4*words, 0), true},
		"mappable memory": {r.zeroedFrom(r.Device.AllocMappable, 4*words, 0), true},
	}
	if alloc := r.subject.Application.AllocPool; alloc != nil {
		examples["a pool"] = example{alloc(r, 4*words), false}
	}
	if alloc := r.subject.Application.AllocVirtual; alloc != nil {
		examples["VMM memory with access"] = example{alloc(r, Virtual{Segments: []int{Granule}, PeerAccess: true}), true}
		examples["VMM memory without access"] = example{alloc(r, Virtual{Segments: []int{Granule}, Descriptors: true}), false}
	}
	r.must(peer.Device.EnablePeer(r.Device))
	for name, e := range examples {
		if _, err := peer.Device.Share(e.p, 4*words); !errors.Is(err, driver.ErrNotShareable) {
			r.Errorf("sharing %s of another device gave %v", name, err)
		}
		if reached := peer.Device.Reaches(e.p, 4*words); reached != e.reached {
			r.Errorf("Reaches gave %v for %s", reached, name)
		} else if reached {
			r.must(r.Device.Zero(e.p, 4*words, 0))
			peer.queueAdd(e.p, e.p, 5, 0)
			r.must(peer.Device.Synchronize(0))
			r.expectWords(e.p, 5, 0)
		}
	}
	ranges := r.shareable()
	peer.addThroughMappings(r.shareAll(ranges))
	for _, p := range ranges {
		r.expectWords(p, 9, 0)
	}
}

package drivertest

import (
	"errors"
	"runtime/debug"
	"slices"
	"testing"
	"time"

	"github.com/shoal/shoal/internal/device/driver"
)

func testEvents(r *Rig) {
	leader, follower := r.newStream(true), r.newStream(true)
	start, end, followed := r.newEvent(true), r.newEvent(true), r.newEvent(false)
	p := r.zeroed(4*words, leader)
	if !r.done(followed) {
		r.Error("an event that was never recorded is not done")
	}
	r.must(r.Device.Follow(follower, followed))

	r.must(r.Device.Record(start, leader))
	open := r.block(leader)
	r.queueAdd(p, p, 1, leader)
	r.must(r.Device.Record(end, leader))
	r.must(r.Device.Follow(follower, end))
	r.queueAdd(p, p, 2, follower)
	r.must(r.Device.Record(followed, follower))
	time.Sleep(settle)
	if !r.done(start) || r.done(end) || r.done(followed) {
		r.Error("the events do not show where the streams stand")
	}
	open()
	r.eventually("the follower is done", func() bool { return r.done(followed) })
	r.expectWords(p, 3, follower)

	microseconds, err := r.Device.Microseconds(start, end)
	r.must(err)
	if elapsed := time.Duration(microseconds) * time.Microsecond; elapsed < settle/2 || elapsed > 2*patience {
		r.Errorf("a wait of %v was timed as %v", settle, elapsed)
	}
}

func testDefaultStream(r *Rig) {
	ordered, event := r.newStream(false), r.newEvent(false)
	for _, pair := range [][2]driver.Stream{{ordered, 0}, {0, ordered}} {
		open := r.block(pair[0])
		r.must(r.Device.Record(event, pair[1]))
		time.Sleep(settle)
		if r.done(event) {
			r.Errorf("stream %#x overtook stream %#x", pair[1], pair[0])
		}
		open()
		r.must(r.Device.Synchronize(pair[1]))
	}
}

// testWorkBesideSpinningKernel is the position of a rank whose peer, in the same context, waits for it.
func testWorkBesideSpinningKernel(r *Rig) {
	mine, peers, spun := r.newStream(true), r.newStream(true), r.newEvent(false)
	p, q := r.zeroed(4*words, mine), r.zeroed(4*words, mine)
	// A module of its own, so that the launch below is the kernel's first.
	module := Module(r)
	module.Defines = []string{"SCALE=2"}
	fresh, err := r.Device.Load([]driver.Module{module}, r.subject.Options)
	r.must(err)

	open := r.block(peers)
	r.must(r.Device.Record(spun, peers))
	peerDone := make(chan error, 1)
	go func() { peerDone <- r.Device.Download(make([]byte, 4*words), q, peers) }()
	time.Sleep(settle)

	for _, step := range []struct {
		name string
		run  func()
	}{
		{"Upload", func() { r.must(r.Device.Upload(p, asBytes(slices.Repeat([]uint32{5}, words)), mine)) }},
		{"Zero", func() { r.must(r.Device.Zero(q, 4*words, mine)) }},
		{"Launch", func() { r.launch(fresh[0][0], 2, mine, p, p, words/4, 1) }},
		{"Copy", func() { r.must(r.Device.Copy(q, p, 4*words, mine)) }},
		{"Download", func() { r.expectWords(q, 7, mine) }},
	} {
		step.run()
		r.must(r.Device.Synchronize(mine))
		if r.done(spun) {
			r.Errorf("%s waited for another stream's kernel", step.name)
			break
		}
	}
	open()
	r.must(<-peerDone)
}

func (r *Rig) captureID(stream driver.Stream) uint64 {
	r.Helper()
	id, err := r.Device.CaptureID(stream)
	r.must(err)
	return id
}

func (r *Rig) capture(stream driver.Stream, queue func()) driver.Graph {
	r.Helper()
	graph, err := r.Device.Capture(stream, func() error {
		queue()
		return nil
	})
	r.must(err)
	r.finally(func() error { return r.Device.DestroyGraph(graph) })
	return graph
}

func testReplay(r *Rig) {
	origin, side, event := r.newStream(true), r.newStream(true), r.newEvent(false)
	p, q := r.zeroed(4*words, origin), r.zeroed(4*words, origin)
	var first uint64
	graph := r.capture(origin, func() {
		if first = r.captureID(origin); first == 0 || r.captureID(side) != 0 {
			r.Error("before the fork, only the origin should be captured")
		}
		r.queueAdd(q, p, 1, origin)
		r.must(r.Device.Record(event, origin))
		r.must(r.Device.Follow(side, event))
		if r.captureID(side) != first {
			r.Error("a follower did not join the capture")
		}
		r.queueAdd(q, q, 10, side)
		r.must(r.Device.Record(event, side))
		r.must(r.Device.Follow(origin, event))
		r.must(r.Device.Copy(p, q, 4*words, origin))
	})
	if r.captureID(origin) != 0 || r.captureID(side) != 0 || r.captureID(0) != 0 {
		r.Error("a stream is captured after the capture's end")
	}
	r.expectWords(q, 0, origin)
	for range 10 {
		r.must(r.Device.Replay(graph, side))
	}
	r.expectWords(p, 110, side)

	r.capture(origin, func() {
		if r.captureID(origin) == first {
			r.Error("two captures have one id")
		}
		r.queueAdd(p, p, 1, origin)
	})
}

// testWorkBesideCapture does what a first call does, while the caller's stream is captured.
func testWorkBesideCapture(r *Rig) {
	captured, private, event := r.newStream(true), r.newStream(true), r.newEvent(false)
	var p driver.Ptr
	graph := r.capture(captured, func() {
		module := Module(r)
		module.Defines = []string{"SCALE=4"}
		kernels, err := r.Device.Load([]driver.Module{module}, r.subject.Options)
		r.must(err)
		r.newHandshakeFlags()
		p = r.zeroed(4*words, private)
		r.must(r.Device.Record(event, private))
		r.eventually("the event is done", func() bool { return r.done(event) })
		r.launch(kernels[0][0], 1, captured, p, p, words/4, 1)
	})
	r.must(r.Device.Replay(graph, captured))
	r.expectWords(p, 4, captured)
}

func testFailedCapture(r *Rig) {
	origin, event := r.newStream(true), r.newEvent(false)
	p := r.zeroed(4*words, origin)
	errQueue := errors.New("the queueing failed")
	if _, err := r.Device.Capture(origin, func() error { return errQueue }); !errors.Is(err, errQueue) {
		r.Errorf("got %v, want the queueing's error", err)
	}

	_, err := r.Device.Capture(origin, func() error {
		r.queueAdd(p, p, 1, origin)
		r.refuses("waiting for a captured stream", r.Device.Synchronize(origin))
		return nil
	})
	r.refuses("a capture in which the host waited", err)

	_, err = r.Device.Capture(origin, func() error {
		r.must(r.Device.Record(event, origin))
		_, err := r.Device.Done(event)
		return err
	})
	if r.Device.Info().Vendor != driver.AMD { // whose Done knows nothing of captures
		r.refuses("querying a captured event", err)
	}

	r.queueAdd(p, p, 2, origin)
	r.expectWords(p, 2, origin)
}

func testHotCallsAllocateNothing(r *Rig) {
	if build, _ := debug.ReadBuildInfo(); slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		r.Skip("the race detector makes sync.Pool drop items")
	}
	leader, follower, event := r.newStream(true), r.newStream(true), r.newEvent(false)
	argument := Argument(0, 0, 0, 0)
	var failure error
	allocations := testing.AllocsPerRun(100, func() {
		_, idErr := r.Device.CaptureID(leader)
		launchErr := r.Device.Launch(r.add, 1, 1, argument, leader)
		recordErr := r.Device.Record(event, leader)
		followErr := r.Device.Follow(follower, event)
		_, doneErr := r.Device.Done(event)
		failure = errors.Join(failure, idErr, launchErr, recordErr, followErr, doneErr)
	})
	r.must(failure)
	r.must(r.Device.Synchronize(follower))
	if allocations != 0 {
		r.Errorf("%v allocations per round of calls", allocations)
	}
}

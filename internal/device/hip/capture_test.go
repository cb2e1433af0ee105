package hip

import (
	"errors"
	"slices"
	"testing"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driver/drivertest"
	"github.com/shoal/shoal/internal/mem"
)

// The same values as in testdata/captures.h.
const origin, second, third, fourth, liveEvent = 0x60, 0x61, 0x62, 0x63, 0xf0

// live drives the fake's streams that have state.
type live struct {
	*device
	t *testing.T
}

func TestStreamsFollowAsCUDAsDo(t *testing.T) {
	withEachRelease(t, nil, func(t *testing.T, r *runtime) {
		s, err := open(r)
		check(t, err)
		d, err := s.Open(used)
		check(t, err)
		for _, c := range []struct {
			name string
			test func(live)
		}{
			{"forks of a fork", live.checkNestedForks},
			{"a fork before the first node", live.checkEarlyFork},
			{"an event from before its stream's capture", live.checkEarlierEvent},
			{"waiting beside a capture", live.checkSynchronize},
			{"allocations", live.checkAllocations},
			{"the heap's queue", live.checkHeapStream},
			{"an event of a destroyed stream", live.checkDestroyedStream},
		} {
			t.Run(c.name, func(t *testing.T) { c.test(live{d.(*device), t}) })
		}
	})
}

func (l live) capture(queue func()) {
	l.t.Helper()
	gives[driver.Graph](l.t, graph)(l.Capture(origin, func() error { queue(); return nil }))
}

func (l live) chain(later, earlier driver.Stream) {
	l.t.Helper()
	check(l.t, errors.Join(l.Record(liveEvent, earlier), l.Follow(later, liveEvent)))
}

// nodes returns those that the stream's next one would follow.
func (l live) nodes(stream driver.Stream) []uintptr {
	c := l.Bind()
	point := l.pointOf(&c, stream)
	if err := c.Finish(); err != nil || point == nil {
		l.t.Fatalf("stream %#x is not being captured: %v", stream, err)
	}
	return point.nodes
}

func (l live) launch(stream driver.Stream) (node uintptr) {
	check(l.t, l.Launch(kernel, 1, 1, nil, stream))
	return l.nodes(stream)[0]
}

func (l live) wantNodes(stream driver.Stream, want ...uintptr) {
	l.t.Helper()
	if got := l.nodes(stream); !slices.Equal(got, want) {
		l.t.Errorf("stream %#x follows the nodes %v, want %v", stream, got, want)
	}
}

// PyTorch forks a stream for an asynchronous call, and the engine forks its own from that.
func (l live) checkNestedForks() {
	l.capture(func() {
		first := l.launch(origin)
		l.chain(second, origin)
		l.chain(third, second)
		l.wantNodes(third, first)
		collective, transfer := l.launch(second), l.launch(third)
		l.chain(fourth, third)
		l.wantNodes(fourth, transfer)
		last := l.launch(fourth)
		l.chain(second, third)
		l.chain(second, fourth)
		l.chain(origin, second)
		l.wantNodes(origin, first, collective, transfer, last)
	})
}

func (l live) checkEarlyFork() {
	for range 2 {
		l.capture(func() {
			l.chain(second, origin)
			l.wantNodes(second)
			node := l.launch(second)
			l.chain(origin, second)
			l.wantNodes(origin, node)
		})
	}
}

func (l live) wantReached() {
	l.t.Helper()
	gives(l.t, true)(l.Done(liveEvent))
}

func (l live) checkEarlierEvent() {
	check(l.t, l.Record(liveEvent, origin))
	l.capture(func() {
		check(l.t, l.Follow(second, liveEvent))
		l.wantReached()
		gives[uint64](l.t, 0)(l.CaptureID(second))
	})
}

func (l live) checkSynchronize() {
	l.capture(func() {
		check(l.t, errors.Join(l.Zero(onDevice, 0, second), l.Synchronize(second)))
		l.wantReached()
		drivertest.ExpectError(l.t, l.Synchronize(origin), nil, "being captured")
	})
}

func (l live) checkAllocations() {
	if n := testing.AllocsPerRun(100, func() { _, _ = l.Record(liveEvent, origin), l.Follow(second, liveEvent) }); n != 0 {
		l.t.Errorf("a Record and a Follow allocate %v times", n)
	}
}

func (l live) checkHeapStream() {
	heap, err := mem.NewHeap(l.device, false)
	check(l.t, err)
	gives[driver.Stream](l.t, serviceStream)(heap.Stream, nil)
}

func (l live) checkDestroyedStream() {
	check(l.t, errors.Join(l.Record(liveEvent, fourth), l.DestroyStream(fourth), l.Follow(second, liveEvent)))
}

package test

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/device/emulator"
	"github.com/shoal/shoal/internal/mem"
)

// granule is what the expandable segments of these tests are made of.
const granule = 1 << 20

// cached is memory of a caching allocator's.
type cached struct {
	*member
	whole shoal.Buffer
}

// cachedSegments gives each of two ranks an announced segment of four granules.
func cachedSegments(t *testing.T, expandable bool) (*world, []cached) {
	t.Setenv("SHOAL_MAX_BLOCKS", "2")
	const bytes = 4 * granule
	w := twoDevices(t)
	var ranks []cached
	for _, m := range w.ranks {
		allocate := m.device.Alloc
		if expandable {
			layout := emulator.Virtual{Segments: slices.Repeat([]int{granule}, 4), Descriptors: true, PeerAccess: true}
			allocate = func(int) (uintptr, error) { return emulated.AllocVirtual(m.Rank(), layout) }
		}
		address, err := allocate(bytes)
		must(t, err)
		mem.AddSegment(address, bytes)
		t.Cleanup(func() {
			mem.RemoveSegment(address, bytes)
			must(t, m.device.Free(address))
		})
		ranks = append(ranks, cached{m, shoal.Device(address, shoal.Uint8, bytes)})
	}
	return w, ranks
}

func (c cached) granules(from, to int) shoal.Buffer { return c.whole.Sub(from*granule, to*granule) }

func (c cached) remove(from, to int) {
	mem.RemoveSegment(c.granules(from, to).Pointer(), (to-from)*granule)
}

func (m *member) queueMax(b shoal.Buffer) error {
	return m.AllReduce(background, b, b, shoal.Max, shoal.OnStream(m.stream), shoal.WithAlgorithm(shoal.DDATree), shoal.WithProtocol(shoal.Simple))
}

// reduceMax checks the result of an all-reduce that run makes, and reports whether it was direct.
func (m *member) reduceMax(b shoal.Buffer, run func() error) (direct bool, err error) {
	want, other := letter(m.Rank(), 0, 0, b.Len()), letter(1-m.Rank(), 0, 0, b.Len())
	m.write(b, want)
	for i := range want {
		want[i] = max(want[i], other[i])
	}
	before := m.Stats().DirectCalls
	err = errors.Join(run(), m.Wait(background, m.stream), sameBytes(m.read(b), want))
	return m.Stats().DirectCalls > before, err
}

// becomesDirect repeats a call, since the peer maps the memory in its own time.
func (m *member) becomesDirect(b shoal.Buffer) error {
	for range 50 {
		if direct, err := m.reduceMax(b, func() error { return m.queueMax(b) }); direct || err != nil {
			return err
		}
		time.Sleep(10 * time.Millisecond)
	}
	return errors.New("the call stays staged")
}

func (m *member) staysStaged(b shoal.Buffer, calls int) error {
	for i := range calls {
		if direct, err := m.reduceMax(b, func() error { return m.queueMax(b) }); direct || err != nil {
			return errors.Join(err, fmt.Errorf("call %d was direct, or failed", i))
		}
		time.Sleep(20 * time.Millisecond)
	}
	return nil
}

func TestASegmentIsRegisteredFromItsUseUntilItsRemoval(t *testing.T) {
	for _, expandable := range []bool{false, true} {
		t.Run(fmt.Sprint("expandable=", expandable), func(t *testing.T) {
			w, ranks := cachedSegments(t, expandable)
			w.each(t, func(m *member) error {
				c := ranks[m.Rank()]
				tensor := c.whole.Sub(granule/2, granule*3/2)
				err := errors.Join(m.staysStaged(m.take(granule), 2), m.becomesDirect(tensor), m.staysStaged(tensor.Sub(0, granule-16), 1))
				if m.Rank() == 0 {
					c.remove(1, 4)
				}
				err = errors.Join(err, m.staysStaged(tensor, 2))
				mem.AddSegment(c.whole.Pointer(), c.whole.Len())
				return errors.Join(err, m.becomesDirect(tensor))
			})
		})
	}
}

func TestGraphsAndSendsLeaveSegmentsAlone(t *testing.T) {
	w, ranks := cachedSegments(t, false)
	w.each(t, func(m *member) error {
		tensor := ranks[m.Rank()].granules(0, 1)
		if err := m.becomesDirect(tensor); err != nil {
			return err
		}
		graph, err := m.device.Capture(m.stream, func() error { return m.queueMax(tensor) })
		direct, failure := m.reduceMax(tensor, func() error { return m.device.Replay(graph, m.stream) })
		if direct {
			return errors.New("a graph names the segment")
		}
		return errors.Join(err, failure, m.device.DestroyGraph(graph), m.wantDirect(0, func() error {
			if m.Rank() == 0 {
				return m.Send(background, tensor, 1)
			}
			return m.Recv(background, tensor, 0)
		}))
	})
}

// A program may empty its cache while a call on a live tensor waits for a peer, which in turn waits for the program.
func TestRemovalWaitsOnlyForCallsOnWhatIsRemoved(t *testing.T) {
	w, ranks := cachedSegments(t, true)
	w.each(t, func(m *member) error {
		c := ranks[m.Rank()]
		return errors.Join(m.becomesDirect(c.whole.Sub(granule/2, granule*5/2)), m.becomesDirect(c.granules(0, 1)))
	})
	early, late := ranks[0], ranks[1]
	must(t, early.queueMax(early.granules(0, 1)))
	early.remove(1, 4)

	removed := make(chan struct{})
	go func() {
		defer close(removed)
		early.remove(0, 1)
	}()
	select {
	case <-removed:
		t.Fatal("the memory was given up before the peer had used it")
	case <-time.After(1200 * time.Millisecond):
	}
	must(t, late.wantDirect(1, func() error {
		return errors.Join(late.queueMax(late.granules(0, 1)), late.Wait(background, late.stream))
	}))
	<-removed
}

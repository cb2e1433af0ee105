package tcp

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"testing"
	"time"
	"unsafe"

	"go.uber.org/goleak"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/net/backend"
	"github.com/shoal/shoal/internal/net/poll"
	"github.com/shoal/shoal/internal/transport"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const maxBytes, patience = 64 << 10, 30 * time.Second

// side is one rank, with a link to the other.
type side struct {
	*testing.T
	*Link
	broken     chan error
	next, want int
	leaving    sync.Once
}

func newSides(t *testing.T) [2]*side {
	sides := newUnusedSides(t)
	exchange(sides)
	return sides
}

func newUnusedSides(t *testing.T) (sides [2]*side) {
	cfg := config.Default()
	cfg.SocketIfname, cfg.SHMDisable, cfg.SocketIdleTime = "=lo", true, 0
	groups, err := bootstrap.Local(t.Context(), cfg, 2)
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(context.Background(), config.Forever)
	t.Cleanup(cancel)
	for rank, group := range groups {
		s := &side{T: t, broken: make(chan error, 8)}
		s.Link = New(ctx, backend.Options{
			Group: group, Config: cfg, Poller: poll.New(), Channels: 1, MaxBytes: maxBytes, Broken: func(_ int, err error) { s.broken <- err },
		}).newLink(1-rank, 0)
		sides[rank] = s
		t.Cleanup(s.leave)
	}
	return sides
}

func (s *side) leave() {
	s.leaving.Do(func() {
		t := s.transport
		err := t.Group.Close(nil)
		t.Stop()
		if err := errors.Join(err, t.Poller.Close(), t.Close()); err != nil {
			s.Error(err)
		}
	})
}

// await sleeps for so long that a lost wake-up fails the test.
func (s *side) await(ready func() bool) {
	for t, start := s.transport, time.Now(); !ready(); {
		t.Poller.PrepareSleep()
		if t.PrepareSleep(); ready() {
			return
		}
		if t.Poller.Sleep(patience); time.Since(start) >= patience {
			s.Error("a link did not become ready, or did not say so")
			return
		}
	}
}

func contents(number int) []byte {
	data := make([]byte, []int{1, 3000, maxBytes}[number%3])
	_, _ = rand.NewChaCha8([32]byte{byte(number), byte(number >> 8)}).Read(data)
	return data
}

func (s *side) send() {
	data := contents(s.next)
	m := &transport.Message{Signature: uint64(s.next), Bytes: len(data)}
	if s.await(func() bool { return s.Reserve(m) != nil }); !s.Failed() {
		s.Send(m, unsafe.Pointer(&data[0]))
		s.next++
	}
}

func (s *side) expect() {
	want := contents(s.want)
	var data unsafe.Pointer
	s.await(func() bool {
		data, _ = s.Receive(&transport.Message{Signature: uint64(s.want), Bytes: len(want)})
		return data != nil
	})
	if data == nil || !bytes.Equal(unsafe.Slice((*byte)(data), len(want)), want) {
		s.Errorf("frame %d is lost or changed", s.want)
		return
	}
	s.Release()
	s.want++
}

func (s *side) awaitSettled() {
	for deadline := time.Now().Add(patience); len(s.transport.Settle()) > 0; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			s.Fatal("the frame does not leave")
		}
	}
}

func exchange(sides [2]*side) {
	sides[0].send()
	sides[1].send()
	sides[0].expect()
	sides[1].expect()
}

func (s *side) propose() { s.transport.proposeClosing(s.peer, []*Link{s.Link}) }

func (s *side) state() (phase, uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.phase, s.generation
}

func wantPhase(sides [2]*side, want phase) {
	for rank, s := range sides {
		if got, _ := s.state(); got != want || len(s.broken) > 0 {
			s.Helper()
			s.Fatalf("rank %d is in phase %d, not %d, and has %d failures", rank, got, want, len(s.broken))
		}
	}
}

func TestEitherEndClosesAndEitherReopens(t *testing.T) {
	sides := newSides(t)
	for i := range 4 {
		sides[i%2].propose()
		wantPhase(sides, closed)
		if _, err := sides[0].Receive(&transport.Message{}); err != nil {
			t.Fatal(err)
		}
		wantPhase(sides, closed) // a receive may stay posted for a whole job
		sides[i/2].send()
		sides[1-i/2].expect()
		exchange(sides)
		wantPhase(sides, open)
	}
}

func TestUnreadDataKeepsAConnectionOpen(t *testing.T) {
	sides := newSides(t)
	sides[0].send()
	sides[0].propose()
	sides[1].propose()
	wantPhase(sides, open)
	sides[1].expect()
	exchange(sides)
}

func TestNoFrameIsLostInARaceWithClosing(t *testing.T) {
	sides, rng := newSides(t), rand.New(rand.NewPCG(1, 2))
	const rounds = 300
	for round := 0; round < rounds && !t.Failed(); round++ {
		var racing sync.WaitGroup
		later := func(step func()) {
			pause := time.Duration(rng.IntN(3)) * 200 * time.Microsecond
			racing.Go(func() {
				time.Sleep(pause)
				step()
			})
		}
		if round%4 == 0 {
			sides[rng.IntN(2)].propose()
		}
		frames := [2]int{rng.IntN(3), rng.IntN(3)}
		for rank, s := range sides {
			later(s.propose)
			later(func() {
				for range frames[rank] {
					s.send()
				}
				for range frames[1-rank] {
					s.expect()
				}
			})
		}
		racing.Wait()
	}
	exchange(sides)
	wantPhase(sides, open)
	if _, closings := sides[0].state(); closings < rounds/8 {
		t.Errorf("the connection was closed only %d times", closings)
	}
}

func TestFramesOnAClosedLinkOutliveTheSender(t *testing.T) {
	for from := range 2 {
		sides := newSides(t)
		sides[0].propose()
		sides[from].send()
		sides[from].awaitSettled()
		sides[from].leave()
		sides[1-from].expect()
	}
}

// A rank that has used no link yet hears no requests.
func TestAProposalThatNobodyHearsHoldsNothingUp(t *testing.T) {
	sides := newUnusedSides(t)
	sender, peer := sides[0], sides[1].transport
	sender.send()
	sender.awaitSettled()
	sender.transport.connecting.Go(sender.propose)
	unheard := peer.Group.AcceptAny(t.Context(), peer.requestTag())
	defer func() { _ = unheard.Close() }()
	time.Sleep(100 * time.Millisecond)
	sender.send()
	sender.awaitSettled()
	sender.leave()
	sides[1].expect()
	sides[1].expect()
}

func TestALinkThatCannotReopenIsBroken(t *testing.T) {
	for from := range 2 {
		sides := newSides(t)
		sides[0].propose()
		sides[1-from].leave()
		sides[from].send()
		select {
		case <-sides[from].broken:
		case <-time.After(patience):
			t.Error("nothing was reported")
		}
	}
}

package comm

import (
	"context"
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

func wantToken(t *testing.T, q *Queue, want uint64) {
	t.Helper()
	if token, ok := q.Next(); !ok || token != want {
		t.Fatalf("got token %d, %v; want %d", token, ok, want)
	}
}

func TestTheQueueNeedsNoWaiter(t *testing.T) {
	ranks, q := localRanks(t, 2), NewQueue()
	barrier := &Request{Collective: plan.Barrier}
	standing, first := start(t, ranks[0], recvOf(nil, 1, 5, nil)), start(t, ranks[0], barrier)
	must(t, q.Watch(standing, 1))
	must(t, q.Watch(first, 2))
	wantFault(t, q.Watch(first, 3), fault.Invalid)
	must(t, ranks[1].Do(t.Context(), barrier, nil))
	wantToken(t, q, 2)

	finished := start(t, ranks[1], sendOf(nil, 0, 6))
	must(t, finished.Finish(t.Context()))
	must(t, q.Watch(finished, 4))
	wantToken(t, q, 4)

	must(t, ranks[0].Close())
	q.End()
	wantToken(t, q, 1)
	if _, ok := q.Next(); ok {
		t.Error("the queue has a token too many")
	}
	wantFault(t, standing.Finish(t.Context()), fault.Closed)
	must(t, first.Finish(t.Context()))
}

func TestAFailureReachesTheQueue(t *testing.T) {
	ranks, q := localRanks(t, 2), NewQueue()
	w := start(t, ranks[0], &Request{Collective: plan.Barrier})
	must(t, q.Watch(w, 1))
	ranks[1].Abort()
	wantToken(t, q, 1)
	wantFault(t, w.Finish(t.Context()), fault.Aborted, "rank 1")
}

func TestManyWaitForOneWork(t *testing.T) {
	ranks, barrier := localRanks(t, 2), &Request{Collective: plan.Barrier}
	w, outcomes := start(t, ranks[0], barrier), make(chan error)
	for range 3 {
		go func() {
			_, err := w.Await(t.Context(), time.Time{})
			outcomes <- err
		}()
	}
	go func() { outcomes <- w.Finish(t.Context()) }()
	if ended, err := w.Await(t.Context(), soon()); ended || err != nil || w.Ended() || ranks[0].Err() != nil {
		t.Fatalf("a wait with a limit ended the work: %v", err)
	}
	must(t, ranks[1].Do(t.Context(), barrier, nil))
	for range 4 {
		must(t, <-outcomes)
	}
}

func TestALateBarrierNamesTheMissing(t *testing.T) {
	ranks, barrier := localRanks(t, 4), &Request{Collective: plan.Barrier}
	punctual := start(t, ranks[2], barrier)
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	wantFault(t, ranks[0].Do(ctx, barrier, nil), fault.Timeout)
	wantFault(t, punctual.Finish(t.Context()), fault.Timeout)
	for _, rank := range []int{0, 2} {
		if missing := ranks[rank].Culprits(); !slices.Equal(missing, []int{1, 3}) {
			t.Errorf("rank %d misses %v", rank, missing)
		}
	}
}

func TestATimeoutChangesUnderACall(t *testing.T) {
	ranks := localRanks(t, 2)
	w := start(t, ranks[0], &Request{Collective: plan.Barrier})
	wantFault(t, ranks[0].SetTimeout(-1), fault.Invalid)
	must(t, ranks[0].SetTimeout(100*time.Millisecond))
	wantFault(t, w.Finish(t.Context()), fault.Timeout, "100ms")
}

func TestSixteenBitIntegers(t *testing.T) {
	ranks := localRanks(t, 3)
	checkReductions[int16](t, ranks, reduce.Int16)
	checkReductions[uint16](t, ranks, reduce.Uint16)
}

func checkReductions[T int16 | uint16](t *testing.T, ranks []*Comm, kind reduce.Type) {
	term := func(rank, i int) T { return T((i*7919 + rank*30011) % (math.MaxUint16 + 1)) }
	for op, want := range map[reduce.Op]func(a, b, c T) T{
		reduce.Sum:  func(a, b, c T) T { return a + b + c },
		reduce.Prod: func(a, b, c T) T { return a * b * c },
		reduce.Max:  func(a, b, c T) T { return max(a, b, c) },
		reduce.Min:  func(a, b, c T) T { return min(a, b, c) },
		reduce.Avg:  func(a, b, c T) T { return (a + b + c) / 3 },
		reduce.And:  func(a, b, c T) T { return a & b & c },
		reduce.Or:   func(a, b, c T) T { return a | b | c },
		reduce.Xor:  func(a, b, c T) T { return a ^ b ^ c },
	} {
		for _, count := range []int{7, 100_003} {
			must(t, onEach(ranks, func(c *Comm) error {
				elements := make([]T, count)
				for i := range elements {
					elements[i] = term(c.rank, i)
				}
				buffer := hostBuffer(kind, elements)
				err := c.Do(t.Context(), &Request{Collective: plan.AllReduce, Op: op, Dst: buffer, Src: buffer}, nil)
				for i := 0; i < count && err == nil; i++ {
					if elements[i] != want(term(0, i), term(1, i), term(2, i)) {
						err = fmt.Errorf("element %d of the %v of %d x %v is %d", i, op, count, kind, elements[i])
					}
				}
				return err
			}))
		}
	}
}

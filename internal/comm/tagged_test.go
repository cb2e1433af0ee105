package comm

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan"
)

// Each rank starts all its sends, and then receives one message at a time, in an order of its own.
func TestTagsMatchInAnyOrder(t *testing.T) {
	const size, messages, tags = 3, 24, 5
	lengths := []int{0, 1, 40, 41, 5000, 32 << 10, 32<<10 + 1, 64<<10 + 1, 700_001}
	type message struct {
		from int
		tag  int32
		data []byte
	}
	eachTransport(t, func(t *testing.T) {
		ranks := localRanks(t, size)
		for seed := range uint64(6) {
			random := rand.NewChaCha8([32]byte{byte(seed)})
			rng, inbox := rand.New(random), [size][]message{}
			var sends []*Work
			for to := range size {
				for range messages {
					m := message{rng.IntN(size), rng.Int32N(tags) - 1, make([]byte, lengths[rng.IntN(len(lengths))])}
					_, _ = random.Read(m.data)
					inbox[to], sends = append(inbox[to], m), append(sends, start(t, ranks[m.from], sendOf(m.data, to, m.tag)))
				}
			}
			must(t, onEach(ranks, func(c *Comm) error {
				rng, left, room := rand.New(rand.NewPCG(seed, uint64(c.rank))), inbox[c.rank], make([]byte, slices.Max(lengths))
				for len(left) > 0 {
					wanted, source := left[rng.IntN(len(left))], int32(-1)
					peer := []int{wanted.from, call.AnyRank}[rng.IntN(2)]
					if err := c.Do(t.Context(), recvOf(room, peer, wanted.tag, &source), nil); err != nil {
						return err
					}
					i := slices.IndexFunc(left, func(m message) bool { return m.from == int(source) && m.tag == wanted.tag })
					if i < 0 || peer != call.AnyRank && int(source) != peer || !bytes.HasPrefix(room, left[i].data) {
						return fmt.Errorf("seed %d: tag %d from rank %d did not give rank %d's earliest message", seed, wanted.tag, peer, source)
					}
					left = slices.Delete(left, i, i+1)
				}
				return nil
			}))
			for _, w := range sends {
				must(t, w.Finish(t.Context()))
			}
		}
	})
}

func TestReceivesAreServedInTheOrderOfPosting(t *testing.T) {
	eachTransport(t, func(t *testing.T) {
		ranks := localRanks(t, 3)
		var rooms [][]byte
		var works []*Work
		for _, peer := range []int{2, call.AnyRank, 2, call.AnyRank} {
			rooms = append(rooms, make([]byte, 100<<10))
			works = append(works, start(t, ranks[0], recvOf(rooms[len(works)], peer, 7, nil)))
		}
		lengths := []int{100 << 10, 1, 100 << 10, 1}
		for i, length := range lengths {
			must(t, ranks[2].Do(t.Context(), sendOf(bytes.Repeat([]byte{byte(i + 1)}, length), 0, 7), nil))
		}
		for i, w := range works {
			if must(t, w.Finish(t.Context())); bytes.Count(rooms[i], []byte{byte(i + 1)}) != lengths[i] {
				t.Errorf("receive %d got message %d", i, rooms[i][0]-1)
			}
		}
	})
}

func TestAPostedReceiveHasNoTimeout(t *testing.T) {
	t.Setenv("SHOAL_WARN_AFTER", "100ms")
	ranks := localRanks(t, 2)
	must(t, ranks[0].SetTimeout(100*time.Millisecond))
	room := make([]byte, 1)
	w := start(t, ranks[0], recvOf(room, 1, 1, nil))
	time.Sleep(600 * time.Millisecond)
	if report := ranks[0].parts.Monitor.Report(); report.Fault != nil || report.Late != "" || w.Ended() {
		t.Fatalf("the receive ended, or drew a fault or a warning: %v %s", report.Fault, report.Late)
	}
	// A wait's own deadline replaces the communicator's timeout.
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	time.AfterFunc(400*time.Millisecond, func() { _ = ranks[1].Do(ctx, sendOf([]byte{9}, 0, 1), nil) })
	if must(t, w.Finish(ctx)); room[0] != 9 {
		t.Errorf("got %d", room[0])
	}
	err := ranks[0].Do(t.Context(), recvOf(room, call.AnyRank, 2, nil), nil)
	wantFault(t, err, fault.Timeout, "from any rank) with tag 2", "nothing moved for 100ms")
}

func TestUnexpectedMessagesAreBounded(t *testing.T) {
	ranks := localRanks(t, 2)
	start(t, ranks[1], recvOf(nil, call.AnyRank, 99, nil)) // keeps the rank reading
	data, sent := make([]byte, 16<<10), 0
	var w *Work
	for ended := true; ended; sent++ {
		if sent*len(data) > 2<<20 {
			t.Fatalf("%d sends have ended with no receive", sent)
		}
		w = start(t, ranks[0], sendOf(data, 1, 1))
		ended, _ = w.Await(t.Context(), time.Now().Add(time.Second))
	}
	for range sent {
		must(t, ranks[1].Do(t.Context(), recvOf(data, 0, 1, nil), nil))
	}
	must(t, w.Finish(t.Context()))
	// The receives have made room for short sends to end by themselves again.
	must(t, ranks[0].Do(t.Context(), sendOf(data, 1, 1), nil))
}

func TestAReceiveFromAnyRankOutlivesSomeRanks(t *testing.T) {
	eachTransport(t, func(t *testing.T) {
		ranks, source := localRanks(t, 3), int32(0)
		must(t, ranks[1].Close())
		time.AfterFunc(900*time.Millisecond, func() {
			_ = cmp.Or(ranks[2].Do(t.Context(), sendOf([]byte{1}, 0, 0), nil), ranks[2].Close())
		})
		if must(t, ranks[0].Do(t.Context(), recvOf([]byte{0}, call.AnyRank, 0, &source), nil)); source != 2 {
			t.Errorf("the source is %d", source)
		}
		wantFault(t, ranks[0].Do(t.Context(), recvOf([]byte{0}, call.AnyRank, 0, nil), nil), fault.RankLost, "closed")
	})
}

func TestWrongUsesOfTags(t *testing.T) {
	ranks := localRanks(t, 2)
	wantFault(t, ranks[0].Do(t.Context(), sendOf(nil, call.AnyRank, 0), nil), fault.Invalid, "rank -1")
	wantFault(t, ranks[0].Do(t.Context(), &Request{Collective: plan.Barrier, Tagged: true}, nil), fault.Invalid, "tags are for")
	must(t, ranks[0].Do(t.Context(), sendOf([]byte{1, 2, 3}, 1, 4), nil))
	room := make([]byte, 3)
	wantFault(t, ranks[1].Do(t.Context(), recvOf(room[:2], 0, 4, nil), nil), fault.Mismatch, "3 bytes with tag 4", "room for 2")
	if !bytes.Equal(room, []byte{0, 0, 0}) {
		t.Errorf("the failed receive wrote %v", room)
	}

	ranks = localRanks(t, 2)
	plain := sendOf(room, 1, 0)
	plain.Tagged = false
	must(t, ranks[0].Do(t.Context(), plain, nil))
	wantFault(t, ranks[1].Do(t.Context(), recvOf(room, 0, 0, nil), nil), fault.Mismatch, "sent without one")
}

func TestTaggedMessagesAllocateNothing(t *testing.T) {
	ranks, room := localRanks(t, 2), make([]byte, 100)
	first, second, late, early := sendOf(room, 1, 1), sendOf(room, 1, 2), recvOf(room, 0, 2, nil), recvOf(room, 0, 1, nil)
	ctx := t.Context()
	allocations := testing.AllocsPerRun(200, func() {
		must(t, cmp.Or(ranks[0].Do(ctx, first, nil), ranks[0].Do(ctx, second, nil), ranks[1].Do(ctx, late, nil), ranks[1].Do(ctx, early, nil)))
	})
	if allocations > 0 {
		t.Errorf("two messages take %v allocations", allocations)
	}
}

func BenchmarkPingPong(b *testing.B) {
	for _, tagged := range []bool{false, true} {
		for _, length := range []int{8, 4 << 10, 1 << 20} {
			b.Run(fmt.Sprintf("tagged=%v/%d", tagged, length), func(b *testing.B) {
				ranks := localRanks(b, 2)
				b.SetBytes(int64(2 * length))
				b.ResetTimer()
				must(b, onEach(ranks, func(c *Comm) (err error) {
					room := make([]byte, length)
					turns := [2]*Request{sendOf(room, 1-c.rank, 0), recvOf(room, 1-c.rank, 0, nil)}
					turns[0].Tagged, turns[1].Tagged = tagged, tagged
					for i := 0; i < 2*b.N && err == nil; i++ {
						err = c.Do(context.Background(), turns[(i+c.rank)%2], nil)
					}
					return err
				}))
			})
		}
	}
}

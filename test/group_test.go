package test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/shoal/shoal"
)

// letter is the index-th message from one rank to another.
func letter(from, to, index, length int) []byte {
	data := make([]byte, length)
	_, _ = rand.NewChaCha8([32]byte{byte(from), byte(to), byte(index)}).Read(data)
	return data
}

// postAll puts every rank's messages to this one, and its own to every rank, into a group. Receives come
// first, so the calls would deadlock if they ran in turn. It returns the check of what arrived.
func postAll(m *member, group *shoal.Group, lengths []int, options ...shoal.Option) (check func() error, err error) {
	options = append(options, shoal.InGroup(group))
	var checks []func() error
	for peer := range m.Size() {
		for i, length := range lengths {
			inbox := m.take(length+1).Sub(i%2, length+i%2)
			err = errors.Join(err, m.Recv(background, inbox, peer, options...))
			checks = append(checks, func() error { return sameBytes(m.read(inbox), letter(peer, m.Rank(), i, length)) })
		}
	}
	for i, length := range lengths {
		for peer := range m.Size() {
			err = errors.Join(err, m.Send(background, m.place(shoal.Uint8, letter(m.Rank(), peer, i, length)), peer, options...))
		}
	}
	return func() (err error) {
		for _, check := range checks {
			err = errors.Join(err, check())
		}
		return err
	}, err
}

func TestGroupedTransfers(t *testing.T) {
	many := make([]int, 45) // more than one kernel takes
	for i := range many {
		many[i] = i * 37
	}
	bothEngines(t, func(t *testing.T, e engine) {
		for size, lengths := range map[int][]int{1: {0, 99}, 2: {1 << 20, 0, 16, 300_001}, 4: many, 7: {70_000, 1}} {
			w := newWorld(t, e, size)
			w.each(t, func(m *member) error {
				var group shoal.Group
				for range 2 { // a group can be used again
					m.used = 0
					check, err := postAll(m, &group, lengths)
					if err := errors.Join(err, group.Run(background)); err != nil {
						return err
					}
					if err := check(); err != nil {
						return err
					}
				}
				for peer, sent := range m.Stats().BytesSent {
					if peer != m.Rank() && int(sent) != 2*sum(lengths) {
						return fmt.Errorf("%d bytes went to rank %d, want %d", sent, peer, 2*sum(lengths))
					}
				}
				return nil
			})
			must(t, w.close())
		}
	})
}

// Rank 0 groups a send with an all-reduce. Its peer makes them one after the other, in either order.
func TestGroupMixesTransfersAndCollectives(t *testing.T) {
	const length = 3 << 20 // more than the links buffer
	bothEngines(t, func(t *testing.T, e engine) {
		t.Setenv("SHOAL_MAX_BLOCKS", "4")
		w := newWorld(t, e, 2)
		for _, receiveFirst := range []bool{true, false} {
			w.each(t, func(m *member) error {
				m.used = 0
				total, message := m.place(shoal.Int64, bytesOf(m.Rank()+20)), letter(0, 1, 0, length)
				var err error
				if m.Rank() == 0 {
					var g shoal.Group
					err = errors.Join(m.Send(background, m.place(shoal.Uint8, message), 1, shoal.InGroup(&g)),
						m.AllReduce(background, total, total, shoal.Sum, shoal.InGroup(&g)), g.Run(background))
					return errors.Join(err, sameBytes(m.read(total), bytesOf(41)))
				}
				inbox := m.take(length)
				for _, receive := range []bool{receiveFirst, !receiveFirst} {
					if receive {
						err = errors.Join(err, m.Recv(background, inbox, 0))
					} else {
						err = errors.Join(err, m.AllReduce(background, total, total, shoal.Sum))
					}
				}
				return errors.Join(err, sameBytes(m.read(total), bytesOf(41)), sameBytes(m.read(inbox), message))
			})
		}
	})
}

func TestOneGoroutineDrivesAllRanks(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		w := newWorld(t, e, 4)
		var group shoal.Group
		var checks []func() error
		for _, m := range w.ranks {
			check, err := postAll(m, &group, []int{200_000})
			total := m.place(shoal.Int64, bytesOf(1<<m.Rank()))
			must(t, errors.Join(err, m.AllReduce(background, total, total, shoal.Or, shoal.InGroup(&group))))
			checks = append(checks, check, func() error { return sameBytes(m.read(total), bytesOf(15)) })
		}
		must(t, group.Run(background))
		for _, check := range checks {
			must(t, check())
		}
	})
}

// replayMixedGroup captures transfers and a collective in one group, whose graph has two branches.
func replayMixedGroup(m *member) error {
	var group shoal.Group
	m.used = 0
	total, n := m.place(shoal.Int64, bytesOf(1)), m.Size()
	check, err := postAll(m, &group, []int{50_000, 0}, shoal.OnStream(m.stream))
	err = errors.Join(err, m.AllReduce(background, total, total, shoal.Sum, shoal.OnStream(m.stream), shoal.InGroup(&group)))
	graph, captureErr := m.device.Capture(m.stream, func() error { return group.Run(background) })
	if err := errors.Join(err, captureErr, m.Barrier(background)); err != nil {
		return err
	}
	for range 3 {
		err = errors.Join(err, m.device.Replay(graph, m.stream))
	}
	return errors.Join(err, m.Wait(background, m.stream), check(), sameBytes(m.read(total), bytesOf(n*n*n)),
		m.Barrier(background), m.device.DestroyGraph(graph))
}

func TestCapturedGroup(t *testing.T) { twoDevices(t).each(t, replayMixedGroup) }

func TestCapturedGroupInASharedContextIsRefused(t *testing.T) {
	w := newWorld(t, onGPU, 3)
	w.each(t, func(m *member) error {
		err := replayMixedGroup(m)
		wantText(t, err, "make two groups")
		return nil
	})
	w.run(t, fusedAllReduce(0))
}

func TestAsyncCallsAdvanceWithoutAWaiter(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		w := newWorld(t, e, 3)
		handles, totals := make([]shoal.Handle, 3), make([][]shoal.Buffer, 3)
		start := func(m *member) {
			for _, total := range totals[m.Rank()] {
				must(t, m.AllReduce(background, total, total, shoal.Sum, shoal.Async(&handles[m.Rank()])))
			}
		}
		for rank, m := range w.ranks {
			for i := range 3 {
				totals[rank] = append(totals[rank], m.place(shoal.Uint8, bytes.Repeat([]byte{byte(i + rank)}, 200_000)))
			}
		}
		start(w.ranks[0])
		start(w.ranks[1])
		if handles[0].Done() {
			t.Fatal("the calls are done before the last rank has made them")
		}
		start(w.ranks[2])
		for deadline := time.Now().Add(time.Minute); !handles[0].Done(); time.Sleep(time.Millisecond) {
			if time.Now().After(deadline) {
				t.Fatal("the calls did not advance")
			}
		}
		for rank, m := range w.ranks {
			must(t, handles[rank].Wait(background))
			for i, total := range totals[rank] {
				must(t, sameBytes(m.read(total), bytes.Repeat([]byte{byte(3*i + 3)}, 200_000)))
			}
		}
	})
}

func TestGoroutinesShareACommunicator(t *testing.T) {
	w := newWorld(t, onHost, 2)
	w.each(t, func(m *member) error {
		peer, errs := 1-m.Rank(), make([]error, 3)
		var running sync.WaitGroup
		for job := range errs {
			running.Go(func() {
				for i := 0; i < 20 && errs[job] == nil; i++ {
					inbox, count := make([]uint8, 20_000*i), []int{i}
					switch job {
					case 0:
						errs[job] = m.Send(background, shoal.Slice(letter(m.Rank(), peer, i, len(inbox))), peer)
					case 1:
						errs[job] = errors.Join(m.Recv(background, shoal.Slice(inbox), peer), sameBytes(inbox, letter(peer, m.Rank(), i, len(inbox))))
					default:
						errs[job] = errors.Join(m.AllReduce(background, shoal.Slice(count), shoal.Slice(count), shoal.Sum),
							sameBytes(bytesOf(count...), bytesOf(2*i)))
					}
				}
			})
		}
		running.Wait()
		return errors.Join(errs...)
	})
}

func TestSplit(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		w := newWorld(t, e, 5)
		colors, keys := []int{7, 0, 7, -1, 7}, []int{5, 0, -2, 0, 5}
		members := map[int][]int{7: {2, 0, 4}, 0: {1}}
		w.each(t, func(m *member) error {
			child, err := m.Split(background, colors[m.Rank()], keys[m.Rank()])
			want := members[colors[m.Rank()]]
			if err != nil || (child == nil) != (want == nil) {
				return fmt.Errorf("got communicator %v: %w", child, err)
			}
			if err := m.Barrier(background); err != nil {
				return err
			}
			if child != nil {
				ranks := m.take(8 * child.Size()).As(shoal.Int64)
				err = child.AllGather(background, ranks, m.place(shoal.Int64, bytesOf(m.Rank())))
				err = errors.Join(err, sameBytes(m.read(ranks), bytesOf(want...)))
			}
			total := m.place(shoal.Int64, bytesOf(1))
			return errors.Join(err, m.Barrier(background), child.Close(), m.Barrier(background),
				m.AllReduce(background, total, total, shoal.Sum), sameBytes(m.read(total), bytesOf(5)))
		})
	})
}

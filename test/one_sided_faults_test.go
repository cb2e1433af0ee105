package test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"reflect"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/comm"
	"github.com/shoal/shoal/internal/device/driver"
)

// eachWay runs a test with ranks that share memory, and with ranks that pose as hosts.
func eachWay(t *testing.T, test func(t *testing.T, e engine)) {
	t.Run("memory", func(t *testing.T) { bothEngines(t, test) })
	eachNet(t, func(t *testing.T) {
		t.Setenv("NCCL_P2P_DISABLE", "1")
		bothEngines(t, test)
	})
}

func coreOf(w *shoal.Window) *comm.Window {
	return (*comm.Window)(reflect.ValueOf(w).Elem().FieldByName("core").UnsafePointer())
}

// openUneven gives rank r a window of r+1 times the bytes, which starts as zeros and has a guard behind it.
func (w *world) openUneven(t *testing.T, bytes int) (windows []*shoal.Window, guarded []shoal.Buffer) {
	windows, guarded = make([]*shoal.Window, len(w.ranks)), make([]shoal.Buffer, len(w.ranks))
	w.each(t, func(m *member) (err error) {
		length := (m.Rank() + 1) * bytes
		guarded[m.Rank()] = m.place(shoal.Uint8, make([]byte, length+guardBytes))
		windows[m.Rank()], err = m.OpenWindow(background, guarded[m.Rank()].Sub(0, length))
		return err
	})
	return windows, guarded
}

func oneSignalFrom(peer int) []shoal.Expected { return []shoal.Expected{{Peer: peer, Count: 1}} }

func wantInvalid(t *testing.T, err error, text string) {
	t.Helper()
	if !errors.Is(err, shoal.ErrInvalid) || !strings.Contains(err.Error(), text) {
		t.Errorf("want an invalid argument with %q, got %v", text, err)
	}
}

func TestOneSidedRefusesBadInput(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		w := newWorld(t, e, 2)
		m, none := w.ranks[1], shoal.Signal{}
		wantInvalid(t, m.Signal(background, 0, none), "open a window first")
		for _, err := range w.try(func(m *member) error {
			_, err := m.OpenWindow(background, m.memory.Sub(0, -m.Rank()))
			return err
		}) {
			wantInvalid(t, err, "the window came from a bad Sub")
		}
		windows, guarded := w.openUneven(t, 64)
		window, src := windows[1], m.place(shoal.Int32, bytes.Repeat([]byte{7}, 68))
		for _, offset := range []int{-1, 1, 17, math.MaxInt, math.MaxInt/2 + 1, math.MinInt} {
			wantInvalid(t, window.PutSignal(background, src.Sub(0, 16), 0, offset, none), "window of rank 0, which has 64 bytes")
		}
		wantInvalid(t, window.Put(background, src, 0, 0), "17 x int32 at element 0")
		wantInvalid(t, window.Put(background, src, 2, 0), "names rank 2")
		wantInvalid(t, window.Put(background, src.Sub(2, 1), 0, 0), "bad Sub")
		wantInvalid(t, (*shoal.Window)(nil).Put(background, src, 0, 0), "the window is nil")
		wantInvalid(t, m.Signal(background, 0, shoal.Signal{Index: shoal.MaxSignals}), "signals run from 0")
		wantInvalid(t, m.Signal(background, 0, shoal.Signal{Context: -1}), "contexts from 0")
		wantInvalid(t, m.WaitSignal(background, oneSignalFrom(-1)), "names rank -1")
		wantInvalid(t, m.WaitSignal(background, []shoal.Expected{{Peer: 0, Count: 1}, {Peer: 0, Count: -1}}), "-1 signals from rank 0")
		if e == onGPU {
			wantInvalid(t, window.Put(background, shoal.Slice([]int32{1}), 0, 0), "in host memory")
		} else {
			wantInvalid(t, m.Signal(background, 0, none, shoal.OnStream(0)), "OnStream")
		}
		// The rank's own part is longer, and nothing that was refused has counted.
		must(t, errors.Join(window.Put(background, src, 1, 15), window.PutSignal(background, shoal.Buffer{}, 0, 0, none),
			w.ranks[0].WaitSignal(background, oneSignalFrom(1)), sameBytes(w.ranks[0].read(guarded[0]), make([]byte, 64+guardBytes))))
		w.each(t, func(m *member) error { return windows[m.Rank()].Close(background) })
		wantInvalid(t, window.Put(background, src, 1, 0), "the window is closed")
		w.each(t, func(m *member) error {
			b, err := m.Alloc(background, shoal.Uint8, 100)
			must(t, err)
			window, err := m.OpenWindow(background, b.Sub(10, 20))
			wantInvalid(t, m.Free(background, b), "still open")
			return errors.Join(err, window.Close(background), window.Close(background), m.Free(background, b))
		})
	})
}

func TestOneSidedPutOntoItsOwnSource(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		const length, shift = 100_000, 16
		w, data := newWorld(t, e, 2), letter(0, 0, 0, length)
		windows, guarded := w.openUneven(t, length)
		m, own := w.ranks[0], guarded[0].Sub(0, length)
		m.write(own, data)
		if err := windows[0].Put(background, own.Sub(0, length-shift), 0, shift); e == onGPU {
			wantInvalid(t, err, "partly overlaps its place in the window of rank 0")
		} else {
			must(t, err)
			copy(data[shift:], data)
		}
		theirs, _ := windows[1].Peer(0)
		wantInvalid(t, windows[1].Put(background, theirs.Sub(shift, length), 0, 0), "partly overlaps")
		must(t, errors.Join(windows[0].Put(background, own, 0, 0), sameBytes(m.read(own), data)))
	})
}

// Rank 1 comes late, so both of rank 0's calls find the window open.
func TestOneSidedWindowClosedByTwoGoroutines(t *testing.T) {
	w := newWorld(t, onHost, 2)
	windows, _ := w.openUneven(t, 64)
	ctx, cancel := context.WithTimeout(background, time.Minute)
	defer cancel()
	outcomes := make(chan error)
	for range 2 {
		go func() { outcomes <- windows[0].Close(ctx) }()
	}
	time.Sleep(50 * time.Millisecond)
	must(t, errors.Join(windows[1].Close(ctx), <-outcomes, <-outcomes))
}

func TestOneSidedTargetChecksWhatArrives(t *testing.T) {
	useNet(t, "tcp")
	t.Setenv("NCCL_P2P_DISABLE", "1")
	bothEngines(t, func(t *testing.T, e engine) {
		for _, length := range []int{64, 100_000} {
			w := newWorld(t, e, 2)
			windows, guarded := w.openUneven(t, length)
			coreOf(windows[1]).Window.Bytes[0]++ // as if the origin's own check were wrong
			_ = windows[1].PutSignal(background, w.ranks[1].place(shoal.Uint8, bytes.Repeat([]byte{7}, length)), 0, 1, shoal.Signal{})
			err := w.ranks[0].WaitSignal(background, oneSignalFrom(1))
			if want := fmt.Sprintf("rank 1 sent it a put of %d bytes at byte 1", length); !errors.Is(err, shoal.ErrMismatch) || !strings.Contains(err.Error(), want) {
				t.Errorf("want %q, got %v", want, err)
			}
			must(t, errors.Join(sameBytes(w.ranks[0].read(guarded[0]), make([]byte, length+guardBytes)), w.close()))
		}
	})
}

// One goroutine plays both ranks, with a put that is longer than all the queues between them.
func TestOneSidedPutOutlivesItsOrigin(t *testing.T) {
	eachWay(t, func(t *testing.T, e engine) {
		const length = 11 << 20
		w := newWorldWith(t, e, 2, 3*length+1<<20)
		windows, guarded := w.openUneven(t, length)
		target, origin, data := w.ranks[0], w.ranks[1], letter(1, 0, 0, length)
		src := origin.place(shoal.Uint8, data)
		must(t, errors.Join(windows[1].Put(background, src, 0, 0), windows[1].PutSignal(background, src.Sub(0, 100), 0, 0, shoal.Signal{})))
		origin.write(src, make([]byte, length))
		must(t, errors.Join(origin.Close(), target.WaitSignal(background, oneSignalFrom(1)), sameBytes(target.read(guarded[0])[:length], data)))
		// Puts to the rank that has gone are dropped, and a wait for it names it.
		must(t, windows[0].Put(background, guarded[0].Sub(0, length), 1, 0))
		err := target.WaitSignal(background, oneSignalFrom(1))
		if wantCulprits(t, err, shoal.ErrRankLost, 1); !strings.Contains(err.Error(), "waitsignal(1 from rank 1)") {
			t.Errorf("the error does not name the wait: %v", err)
		}
	})
}

func TestOneSidedLateSignalIsNamedAndRecorded(t *testing.T) {
	eachWay(t, func(t *testing.T, e engine) {
		w := newWorld(t, e, 3)
		windows, _ := w.openUneven(t, 64)
		m := w.ranks[0]
		must(t, errors.Join(windows[0].Put(background, m.take(8), 1, 0), w.ranks[1].Signal(background, 0, shoal.Signal{}),
			w.ranks[2].Signal(background, 0, shoal.Signal{Index: 1}), m.WaitSignal(background, oneSignalFrom(1))))
		var handle shoal.Handle
		must(t, m.WaitSignal(background, oneSignalFrom(2), shoal.Async(&handle)))
		for m.Stats().Waited == 0 || len(partsOf(m.Comm).Monitor.Report().Waits) == 0 {
			time.Sleep(10 * time.Millisecond)
		}
		ctx, cancel := context.WithTimeout(background, 200*time.Millisecond)
		defer cancel()
		wantCulprits(t, handle.Wait(ctx), shoal.ErrTimeout, 2)
		var trace strings.Builder
		must(t, m.WriteTrace(&trace))
		wantMatches(t, trace.String(), `put\(8 x uint8, to rank 1\)`, `waitsignal\(1 from rank 2\)`)
	})
}

// A rank takes its memory back alone, while a peer goes on putting.
func TestOneSidedWindowIsLeftAloneOnceClosed(t *testing.T) {
	for name, leave := range map[string]func(*member, *shoal.Window) error{
		"release": func(_ *member, w *shoal.Window) error { return coreOf(w).Release(background) },
		"close":   func(m *member, _ *shoal.Window) error { return m.Close() },
		"abort": func(m *member, w *shoal.Window) error {
			m.Abort()
			return coreOf(w).Release(background)
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachWay(t, func(t *testing.T, e engine) {
				if e == onGPU && os.Getenv("NCCL_P2P_DISABLE") == "" {
					t.Skip("a put that is queued on a GPU cannot be called back")
				}
				const length = 1_500_000
				w := newWorld(t, e, 2)
				windows, guarded := w.openUneven(t, length)
				var puts atomic.Int64
				var stop atomic.Bool
				outcome := make(chan error)
				go func(src shoal.Buffer) {
					var err error
					for ; err == nil && !stop.Load(); puts.Add(1) {
						err = windows[1].PutSignal(background, src, 0, 0, shoal.Signal{})
					}
					outcome <- err
				}(w.ranks[1].place(shoal.Uint8, bytes.Repeat([]byte{7}, length)))
				m, zeros := w.ranks[0], make([]byte, length+guardBytes)
				must(t, errors.Join(m.WaitSignal(background, []shoal.Expected{{Peer: 1, Count: 3}}), leave(m, windows[0])))
				m.write(guarded[0], zeros)
				for later := puts.Load() + 3; puts.Load() < later && w.ranks[1].Err() == nil; {
					time.Sleep(time.Millisecond)
				}
				stop.Store(true)
				if err := <-outcome; err != nil && name != "abort" {
					t.Error(err)
				}
				must(t, sameBytes(m.read(guarded[0]), zeros))
			})
		})
	}
}

func TestOneSidedPeerAddresses(t *testing.T) {
	w := newWorld(t, onHost, 2)
	w.each(t, func(m *member) error {
		b, err := m.Alloc(background, shoal.Int64, 2+m.Rank())
		must(t, err)
		m.write(b.Sub(1, 2), bytesOf(40+m.Rank()))
		window, err := m.OpenWindow(background, b.Sub(1, b.Len()))
		must(t, err)
		theirs, mapped := window.Peer(1 - m.Rank())
		if _, beyond := window.Peer(2); !mapped || beyond || theirs.Len() != 2-m.Rank() {
			return fmt.Errorf("the peer's part has %d elements, and is mapped: %t", theirs.Len(), mapped)
		}
		return errors.Join(sameBytes(m.read(theirs.Sub(0, 1)), bytesOf(41-m.Rank())), window.Close(background))
	})
}

// A GPU that cannot map a neighbour's window puts through the network, while its signals stay in memory.
func TestOneSidedWindowThatCannotBeMapped(t *testing.T) {
	// Rank 1 has no part to register, so only its mapping of rank 0's asks whether memory can be reached.
	var refusals atomic.Int32
	machine := nvLinkMachine
	machine.before = func(ordinal int) error {
		if ordinal == 1 && refusals.CompareAndSwap(1, 0) {
			return errors.New("no access")
		}
		return nil
	}
	const length = 1_500_000
	w, _ := machine.open(t, 2, defaultMemory)
	w.openUneven(t, 64)
	refusals.Store(1)
	w.each(t, func(m *member) error {
		data := letter(1, 0, 0, length)
		own := m.take(length * (1 - m.Rank()))
		window, err := m.OpenWindow(background, own)
		if err != nil || m.Rank() == 0 {
			return errors.Join(err, m.WaitSignal(background, oneSignalFrom(1)), sameBytes(m.read(own), data))
		}
		var put, signal shoal.Choice
		err = errors.Join(window.PutSignal(background, m.place(shoal.Uint8, data), 0, 0, shoal.Signal{}, shoal.Explain(&put)),
			m.Signal(background, 0, shoal.Signal{}, shoal.Explain(&signal)))
		if put.Transports != "network" || signal.Transports != "peer-memory" {
			t.Errorf("the put went by %s, and the signal by %s", put.Transports, signal.Transports)
		}
		return err
	})
}

func TestOneSidedWindowThatTheAdapterRefuses(t *testing.T) {
	const length = 1_500_000
	setting, awaitLog := logTo(t)
	name, file, _ := strings.Cut(setting, "=")
	t.Setenv(name, file)
	t.Setenv("NCCL_NET_GDR_READ", "1")
	w, p := gpusWithAdapters(t, 12, 2, driver.GPUDirect{PeerMemory: true}, "MEMORY_KINDS=3", `FAILS="regMr:device"`)
	windows, guarded := w.openUneven(t, length)
	data, src := letter(1, 0, 0, length), guarded[1].Sub(0, length)
	w.ranks[1].write(src, data)
	must(t, errors.Join(windows[1].PutSignal(background, src, 0, 0, shoal.Signal{}), w.ranks[0].WaitSignal(background, oneSignalFrom(1)),
		sameBytes(w.ranks[0].read(guarded[0])[:length], data), w.close()))
	if awaitLog(time.Minute, "the adapter cannot register it"); p.Count("received") < length || p.Count("received_on_device") > 0 {
		t.Errorf("the plugin delivered %d bytes, %d of them to a GPU", p.Count("received"), p.Count("received_on_device"))
	}
}

// refuseProcessCopies does to this process what some containers do.
func refuseProcessCopies() error {
	const loadNumber, jumpIfEqual, answer = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, unix.BPF_RET | unix.BPF_K
	filter := []unix.SockFilter{
		{Code: loadNumber}, {Code: jumpIfEqual, K: unix.SYS_PROCESS_VM_WRITEV, Jf: 1},
		{Code: answer, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)}, {Code: answer, K: unix.SECCOMP_RET_ALLOW},
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return err
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return errno
	}
	return nil
}

// putter says how its puts into its peers' own memory go, plays scripts, and then waits for the last rank, which is killed.
var putter = defineRole("putter", func() error {
	if os.Getenv("SHOAL_TEST_CONFINED") != "" && refuseProcessCopies() != nil {
		say("unconfined")
		return nil
	}
	c, err := shoal.Init(background)
	if err != nil {
		return err
	}
	m, _ := newMember(c, onHost, 0, defaultMemory)
	var choice shoal.Choice
	window, err := m.OpenWindow(background, shoal.Slice(make([]uint8, 8)))
	err = errors.Join(err, window.Put(background, m.take(1), (m.Rank()+1)%m.Size(), 0, shoal.Explain(&choice)))
	if err = errors.Join(err, playAccesses(m, 3, accessRounds, "shared-host", choice.Transports), m.Barrier(background)); err != nil {
		return err
	}
	say(choice.Transports)
	say(m.WaitSignal(background, oneSignalFrom(m.Size()-1)).Error())
	return c.Close()
})

func TestOneSidedBetweenProcesses(t *testing.T) {
	for confined, want := range map[string]string{"": "cross-memory", "1": "network"} {
		t.Run(want, func(t *testing.T) {
			job := putter.startJob(t, 3, "SHOAL_TEST_CONFINED="+confined)
			for _, p := range job {
				if way := hear[string](p); way == "unconfined" || confined == "" && way == "network" {
					t.Skip("this machine does not allow that")
				} else if way != want {
					t.Errorf("a put went by %s", way)
				}
			}
			job[2].kill()
			for _, p := range job[:2] {
				wantMatches(t, hear[string](p), "rank 2 .* exited or was killed")
				p.finish()
			}
		})
	}
}

func TestOneSidedAllocatesNothing(t *testing.T) {
	if raceDetector {
		t.Skip("the race detector makes pools forget")
	}
	eachWay(t, func(t *testing.T, e engine) {
		if e == onGPU && !realGPU() {
			t.Skip("the emulator's own threads allocate")
		}
		const runs = 100
		w := newWorld(t, e, 2)
		windows, _ := w.openUneven(t, 1<<20)
		w.each(t, func(m *member) error {
			peer, src := 1-m.Rank(), m.take(1<<20)
			expected := oneSignalFrom(peer)
			step := func() {
				must(t, windows[m.Rank()].Put(background, src, peer, 0))
				must(t, windows[m.Rank()].PutSignal(background, src.Sub(0, 8), peer, 0, shoal.Signal{}))
				must(t, m.WaitSignal(background, expected))
			}
			if step(); m.Rank() == 1 {
				for range runs + 1 { // AllocsPerRun warms up once, and counts both ranks
					step()
				}
			} else if allocations := testing.AllocsPerRun(runs, step); allocations > 0 {
				return fmt.Errorf("%v allocations a step", allocations)
			}
			return nil
		})
	})
}

func TestOneSidedLeaksNothing(t *testing.T) {
	eachWay(t, func(t *testing.T, e engine) {
		cycle := func(aborts bool) {
			w := newWorldWith(t, e, 2, 1<<20)
			windows, guarded := w.openUneven(t, 100_000)
			must(t, windows[1].PutSignal(background, guarded[1].Sub(0, 100_000), 0, 0, shoal.Signal{}))
			if aborts {
				must(t, w.ranks[0].WaitSignal(background, oneSignalFrom(1)))
				w.ranks[0].Abort()
			}
			must(t, w.close())
		}
		cycle(false) // which starts the driver
		defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
		runtime.GC()
		before := descriptorCount(t)
		for i := range 4 {
			cycle(i%2 == 0)
		}
		if after := descriptorCount(t); after > before {
			t.Errorf("%d descriptors became %d", before, after)
		}
	})
}

// The adapter would read this source itself, over a connection that can no longer be made.
func TestOneSidedPutInPlaceToARankThatHasGone(t *testing.T) {
	t.Setenv("SHOAL_TIMEOUT", "20s")
	const length = 200_000
	w, _ := gpusWithAdapters(t, 12, 2, driver.GPUDirect{PeerMemory: true}, "MEMORY_KINDS=3")
	windows, guarded := w.openUneven(t, length)
	origin := w.ranks[0]
	must(t, w.ranks[1].Close())
	must(t, errors.Join(windows[0].Put(background, guarded[0].Sub(0, length), 1, 0), origin.Err()))
}

package test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shoal/shoal"
)

const (
	copyEngines    = "copy-engines"
	zeroCTAWindow  = 1 << 20
	zeroCTAMaxPart = 60_000
)

// zeroCTACall is an all-gather or an all-to-all that is staged once, and whose data can be drawn afresh.
type zeroCTACall struct {
	gathers  bool
	part     int
	dst, src shoal.Buffer
}

// drawZeroCTACall has the buffer that peers read at one offset on all ranks, and the other anywhere.
func drawZeroCTACall(m *member, rng *rand.Rand, window shoal.Buffer) zeroCTACall {
	c := zeroCTACall{gathers: rng.IntN(2) == 0, part: 1 + rng.IntN(zeroCTAMaxPart>>rng.IntN(16))}
	offset, whole, inPlace := rng.IntN(1000), c.part*m.Size(), rng.IntN(2) == 0
	shared, private := window.Sub(offset, offset+whole), m.take(whole+m.Rank()).Sub(m.Rank(), m.Rank()+whole)
	switch {
	case !c.gathers:
		c.dst, c.src = private, shared
	case inPlace && m.Rank() > 0:
		c.dst, c.src = shared, shared.Sub(m.Rank()*c.part, (m.Rank()+1)*c.part)
	default:
		c.dst, c.src = shared, private.Sub(0, c.part)
	}
	return c
}

func (c zeroCTACall) queue(m *member) (err error) {
	var choice shoal.Choice
	if c.gathers {
		err = m.AllGather(background, c.dst, c.src, shoal.OnStream(m.stream), shoal.Explain(&choice))
	} else {
		err = m.AllToAll(background, c.dst, c.src, shoal.OnStream(m.stream), shoal.Explain(&choice))
	}
	if err == nil && choice.Kernel != copyEngines {
		return fmt.Errorf("the call ran as %+v", choice)
	}
	return err
}

// check has no barrier, so a rank that ended the call too soon would change what a peer is still reading.
func (c zeroCTACall) check(m *member, salt int, run func() error) error {
	var want []byte
	m.write(c.dst, make([]byte, c.dst.Len()))
	for rank := range m.Size() {
		input := letter(rank, salt, 0, c.src.Len())
		if rank == m.Rank() {
			m.write(c.src, input)
		}
		if !c.gathers {
			input = input[m.Rank()*c.part:][:c.part]
		}
		want = append(want, input...)
	}
	return errors.Join(run(), m.Wait(background, m.stream), sameBytes(m.read(c.dst), want))
}

// checkZeroCTA mixes calls, replays and collectives that are kernels. The policy must be in force.
func checkZeroCTA(m *member, seed uint64, calls int) error {
	m.used = 0
	memory, sum := m.take(zeroCTAWindow), m.place(shoal.Int32, make([]byte, 64))
	w, err := m.OpenWindow(background, memory)
	rng := rand.New(rand.NewPCG(seed, 22))
	for i := 0; i < calls && err == nil; i++ {
		c := drawZeroCTACall(m, rng, memory)
		queue := func() error { return c.queue(m) }
		graph, captureErr := m.device.Capture(m.stream, queue)
		replay := func() error { return m.device.Replay(graph, m.stream) }
		err = errors.Join(captureErr, c.check(m, 3*i, replay), c.check(m, 3*i+1, queue),
			m.AllReduce(background, sum, sum, shoal.Sum, shoal.OnStream(m.stream)), c.check(m, 3*i+2, replay), m.device.DestroyGraph(graph))
	}
	return errors.Join(err, w.Close(background))
}

func TestZeroCTACollectives(t *testing.T) {
	t.Setenv("NCCL_CTA_POLICY", "2")
	for name, machine := range map[string]gpuMachine{"NVLink": nvLinkMachine, "xGMI": mi300xMachine, "PCIe": twoSockets} {
		t.Run(name, func(t *testing.T) {
			w, gpus := machine.open(t, 4, defaultMemory)
			w.each(t, func(m *member) error { return checkZeroCTA(m, scheduleSeed, 6) })
			_, parts := w.openWindows(t, 4<<18)
			before := gpus.Traffic(0, 1)
			w.each(t, func(m *member) error { return m.AllGather(background, parts[m.Rank()], m.take(1<<18)) })
			if after := gpus.Traffic(0, 1); after != before {
				t.Errorf("kernels moved data: %+v, then %+v", before, after)
			}
		})
	}
}

func TestZeroCTAIsInTheLog(t *testing.T) {
	file := filepath.Join(t.TempDir(), "log")
	for name, value := range map[string]string{"NCCL_CTA_POLICY": "2", "NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": file} {
		t.Setenv(name, value)
	}
	w, _ := nvLinkMachine.open(t, 2, defaultMemory)
	_, parts := w.openWindows(t, 64)
	w.each(t, func(m *member) error { return gatherAt(background, m, parts[m.Rank()], 0, 8) })
	log, err := os.ReadFile(file)
	must(t, err)
	wantText(t, errors.New(string(log)), "with kernel copy-engines over fabric")
}

func TestZeroCTALeavesOtherCallsToKernels(t *testing.T) {
	w, _ := nvLinkMachine.open(t, 2, defaultMemory)
	gather := func(m *member, dst shoal.Buffer, options ...shoal.Option) error {
		return m.AllGather(background, dst, m.take(dst.Len()/2), options...)
	}
	for _, policy := range []bool{false, true} {
		if policy {
			must(t, w.close())
			comms, err := shoal.Local(background, 2, shoal.OnGPU(0, 1), shoal.ZeroCTA())
			must(t, err)
			for rank, comm := range comms {
				m, err := newMember(comm, onGPU, rank, defaultMemory)
				must(t, err)
				w.ranks = append(w.ranks, m)
			}
		}
		_, parts := w.openWindows(t, 4096)
		w.each(t, func(m *member) error {
			var choices [4]shoal.Choice
			part := parts[m.Rank()]
			err := errors.Join(gather(m, part, shoal.Explain(&choices[0])), gather(m, m.take(4096), shoal.Explain(&choices[1])),
				gather(m, part, shoal.Explain(&choices[2]), shoal.WithAlgorithm(shoal.Ring)),
				m.AllToAll(background, part, part, shoal.Explain(&choices[3])))
			for i, choice := range choices {
				if choice.Kernel == copyEngines != (policy && i == 0) || choice.Transports != "fabric" {
					return fmt.Errorf("with the policy %v, call %d ran as %+v", policy, i, choice)
				}
			}
			return err
		})
	}
}

// zeroCTAFault has the last rank do something in place of an all-gather of the window's first 8 bytes for each rank.
type zeroCTAFault struct {
	kind    error
	text    string
	instead func(m *member, window shoal.Buffer) error
}

func gatherAt(ctx context.Context, m *member, dst shoal.Buffer, offset, part int) error {
	return m.AllGather(ctx, dst.Sub(offset, offset+part*m.Size()), m.take(part))
}

var zeroCTAFaults = map[string]zeroCTAFault{
	"count":  {shoal.ErrMismatch, "16 x uint8", func(m *member, w shoal.Buffer) error { return gatherAt(background, m, w, 0, 16) }},
	"offset": {shoal.ErrMismatch, "at byte 64", func(m *member, w shoal.Buffer) error { return gatherAt(background, m, w, 64, 8) }},
	"kernel": {shoal.ErrMismatch, "as a kernel", func(m *member, _ shoal.Buffer) error { return gatherAt(background, m, m.take(64), 0, 8) }},
	"abort":  {shoal.ErrAborted, "Abort", func(m *member, _ shoal.Buffer) error { m.Abort(); return m.Err() }},
	"closed": {shoal.ErrRankLost, "closed", func(m *member, _ shoal.Buffer) error { time.Sleep(100 * time.Millisecond); return m.Close() }},
}

// exitsInstead is only for a process.
var exitsInstead = zeroCTAFault{shoal.ErrRankLost, "exited", func(*member, shoal.Buffer) error {
	time.Sleep(100 * time.Millisecond)
	os.Exit(0)
	return nil
}}

// play returns an error unless the others' calls end, those of a graph too, and blame that rank.
func (f zeroCTAFault) play(m *member) error {
	memory, last := m.take(4096), m.Size()-1
	_, err := m.OpenWindow(background, memory)
	graph, captureErr := m.device.Capture(m.stream, func() error {
		return m.AllGather(background, memory.Sub(0, 8*m.Size()), m.take(8), shoal.OnStream(m.stream))
	})
	if err = errors.Join(err, captureErr, gatherAt(background, m, memory, 0, 8), m.Barrier(background)); err != nil {
		return err
	}
	if m.Rank() == last {
		_ = f.instead(m, memory)
		return nil
	}
	if err := errors.Join(m.device.Replay(graph, m.stream), m.device.Replay(graph, m.stream)); err != nil {
		return err
	}
	_ = m.WaitSignal(background, []shoal.Expected{{Peer: last, Count: 1}}, shoal.OnStream(m.stream)) // the communicator has its error
	if err := m.device.Synchronize(m.stream); err != nil {
		return err
	}
	failure, _ := errors.AsType[*shoal.Error](m.Err())
	if !errors.Is(m.Err(), f.kind) || len(failure.Culprits) != 1 || failure.Culprits[0].Rank != last || !strings.Contains(failure.Error(), f.text) {
		return fmt.Errorf("want %w with %q for rank %d, got %w", f.kind, f.text, last, m.Err())
	}
	return nil
}

func TestZeroCTAFaults(t *testing.T) {
	t.Setenv("NCCL_CTA_POLICY", "zero")
	for name, f := range zeroCTAFaults {
		t.Run(name, func(t *testing.T) {
			w, _ := nvLinkMachine.open(t, 4, defaultMemory)
			w.each(t, f.play)
		})
	}
	t.Run("late", func(t *testing.T) {
		w, _ := nvLinkMachine.open(t, 2, defaultMemory)
		_, parts := w.openWindows(t, 64)
		ctx, cancel := context.WithTimeout(background, time.Second)
		defer cancel()
		wantCulprits(t, gatherAt(ctx, w.ranks[0], parts[0], 0, 8), shoal.ErrTimeout, 1)
	})
}

var windowUser = defineRole("window-user", func() error {
	comm, err := shoal.Init(background, shoal.OnGPU(0), shoal.ZeroCTA())
	if err != nil {
		return err
	}
	m, err := newMember(comm, onGPU, 0, defaultMemory)
	switch fault := os.Getenv("SHOAL_TEST_FAULT"); {
	case err != nil:
	case fault == "exit":
		err = exitsInstead.play(m)
	case fault != "none":
		err = zeroCTAFaults[fault].play(m)
	default:
		err = errors.Join(checkOrderAcrossStreams(m), checkPutsBetweenGPUs(m, scheduleSeed, 6), checkZeroCTA(m, scheduleSeed, 12))
	}
	return errors.Join(err, comm.Close())
})

// Only processes can run collectives on the copy engines of one real GPU.
func TestGPUWindowsOfProcesses(t *testing.T) {
	if !realGPU() {
		t.Skip("the emulator's memory cannot be shared between processes")
	}
	for _, fault := range append([]string{"none", "exit"}, slices.Sorted(maps.Keys(zeroCTAFaults))...) {
		t.Run(fault, func(t *testing.T) {
			for _, p := range windowUser.startJob(t, 3, "SHOAL_TEST_FAULT="+fault, fmt.Sprint("SHOAL_TEST_SEED=", scheduleSeed), "CUDA_DEVICE_MAX_CONNECTIONS=8") {
				p.finish()
			}
		})
	}
}

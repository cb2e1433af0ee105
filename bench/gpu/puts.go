package main

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/tools/bench"
)

// With --puts, each rank puts into the next one's window with a signal, and waits for the signal of the one before.
const (
	putsApart   = "apart"
	putsGrouped = "grouped"
)

func (s *settings) checkPuts() error {
	switch {
	case s.puts == "":
		return nil
	case s.puts != putsApart && s.puts != putsGrouped:
		return fmt.Errorf("--puts %s is neither %s nor %s", s.puts, putsApart, putsGrouped)
	case s.Workloads(s.Ranks[0])[0].Collective != bench.SendRecv || s.hosts != "":
		return errors.New("--puts is for --collective sendrecv, without --hosts")
	}
	s.contenders = slices.DeleteFunc(s.contenders, func(name string) bool {
		return name != shoalLibrary && name != shoalAsNCCL && name != ncclWindow
	})
	if len(s.contenders) == 0 {
		return fmt.Errorf("only %s, %s and %s have windows: give one in --contenders", shoalLibrary, shoalAsNCCL, ncclWindow)
	}
	return nil
}

// shoalPuts is a bench.Library whose window is the memory of all outputs.
type shoalPuts struct {
	bench.Shoal
	window  *shoal.Window
	grouped bool
}

func (s shoalPuts) Bind(ctx context.Context, w bench.Workload, group []bench.Buffers) func() error {
	to, from := w.Neighbours(s.Comm.Rank())
	options, expected := []shoal.Option{shoal.OnStream(s.GPU.Stream)}, []shoal.Expected{{Peer: from, Count: 1}}
	steps := []func() error{
		func() error { return s.window.PutSignal(ctx, group[0].Src, to, 0, shoal.Signal{}, options...) },
		func() error { return s.Comm.WaitSignal(ctx, expected, options...) },
	}
	if s.grouped {
		together := new(shoal.Group)
		options, steps = append(options, shoal.InGroup(together)), append(steps, func() error { return together.Run(ctx) })
	}
	return bench.Sequence(steps...)
}

// ncclPuts is the same through NCCL's interface.
type ncclPuts struct {
	*nccl
	grouped bool
}

func (n ncclPuts) Bind(_ context.Context, w bench.Workload, group []bench.Buffers) func() error {
	const offset, signal, context, flags = 0, 0, 0, 0
	to, from := w.Neighbours(n.rank)
	expected := n.frame.Pin(memory.Bytes([]int32{1, int32(from), signal, context}))
	both := bench.Sequence(
		n.bind("ncclPutSignal", group[0].Src.Pointer(), uintptr(w.Count), uintptr(w.Type), uintptr(to), n.windows[group[0].Dst.Pointer()],
			offset, signal, context, flags, n.comm, n.gpu.Stream),
		n.bind("ncclWaitSignal", 1, expected, n.comm, n.gpu.Stream))
	if n.grouped {
		return bench.Sequence(n.bind("ncclGroupStart"), both, n.bind("ncclGroupEnd"))
	}
	return both
}

// fillsTogether keeps a put from arriving before its target has filled the window.
type fillsTogether struct {
	*bench.GPU
	barrier func() error
}

func (f fillsTogether) Fill(buffer shoal.Buffer, tile []byte) error {
	return errors.Join(f.GPU.Fill(buffer, tile), f.barrier())
}

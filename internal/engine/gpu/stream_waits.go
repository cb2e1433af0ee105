package gpu

import (
	"errors"
	"sync/atomic"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
)

// maxLaunches keeps one call well within a stream's queue. A call that needs more spins in its last.
const maxLaunches = 200

// DoorbellBytes returns the length of Options.Doorbells.
func DoorbellBytes(ranks int) int { return doorbellOffset(ranks, 0) }

func doorbellOffset(rank int, use conn.Use) int { return 8 * (rank*kernels.DoorbellWords + int(use)) }

// streamWaits runs calls for ranks whose kernels cannot run together. kernels/stream_waits.cu says how.
type streamWaits struct {
	engine  *Engine
	waiter  driver.StreamWaiter
	kernels kernels.StreamWaits
	// doorbells is shared by all ranks. Each has one for collectives, one for sends and receives, and one for signals.
	doorbells []byte
	address   driver.Ptr

	plan kernels.PlanLaunch
	end  kernels.LaunchEnd
}

// newStreamWaits takes over the doorbells, even if it fails.
func newStreamWaits(e *Engine, doorbells []byte) (w *streamWaits, err error) {
	w = &streamWaits{engine: e, doorbells: doorbells}
	var ok bool
	if w.waiter, ok = e.device.Device.(driver.StreamWaiter); !ok {
		return w, fault.Invalidf("the streams of %s cannot wait without a kernel; unset SHOAL_STREAM_WAITS", e.device.Info().Name)
	}
	if w.kernels, err = kernels.LoadStreamWaits(e.device, e.device.compiling); err != nil {
		return w, err
	}
	w.address, err = e.device.Pin(doorbells)
	return w, err
}

func (w *streamWaits) free() (err error) {
	if w.address != 0 {
		err = w.engine.device.Unpin(w.doorbells)
	}
	return errors.Join(err, memory.Unmap(w.doorbells))
}

// release ends the waits of the rank's streams. The abort word ends later ones.
func (w *streamWaits) release() {
	for _, use := range [...]conn.Use{conn.Collectives, conn.Transfers, signalDoorbell} {
		memory.At[atomic.Uint64](w.doorbells, doorbellOffset(w.engine.rank, use)).Store(1)
	}
}

func (w *streamWaits) launchOf(use conn.Use) kernels.Launch {
	return kernels.Launch{Doorbells: w.address + uintptr(doorbellOffset(0, use)), Pauses: w.engine.state.pauses[use]}
}

func (w *streamWaits) launchPlan(args *kernels.PlanArgs, program *plan.Program, blocks int, stream driver.Stream) error {
	steps, channels := 0, len(program.Channels)
	for _, channel := range program.Channels {
		steps = max(steps, len(channel))
	}
	slices := call.CeilDiv(int(args.Slices), max(1, blocks/channels))
	w.plan.Args, w.end = *args, kernels.LaunchEnd{Comm: args.Comm, Blocks: uint32(blocks), Collective: 1}
	rounds := (max(slices, 1) + max(steps, 2) - 2) * call.CeilDiv(channels, blocks)
	return w.launch(conn.Collectives, w.kernels.Plan, &w.plan.Launch, kernels.Argument(&w.plan), rounds, stream)
}

// launchTransfers takes the most slices that one path has to carry.
func (w *streamWaits) launchTransfers(kernel driver.Kernel, all *kernels.Transfers, args []byte, blocks, slices int, stream driver.Stream) error {
	w.end = kernels.LaunchEnd{Comm: all.Comm, Blocks: uint32(blocks)}
	return w.launch(conn.Transfers, kernel, &all.Launch, args, call.CeilDiv(slices, plan.Depth), stream)
}

// launch queues the kernel for each round, and spares: one for a doorbell left from the call before, one for each peer
// that rings while another is still late, and the last. The launch is part of args.
func (w *streamWaits) launch(use conn.Use, kernel driver.Kernel, launch *kernels.Launch, args []byte, rounds int, stream driver.Stream) error {
	e := w.engine
	count := min(rounds+e.sizes.Ranks+1, maxLaunches)
	*launch = w.launchOf(use)
	for left := count; ; left-- {
		launch.First, launch.Last = flag(left == count), flag(left == 1)
		w.end.Launch = *launch
		if err := e.device.Launch(kernel, int(w.end.Blocks), e.sizes.Threads, args, stream); err != nil {
			return err
		}
		if err := e.device.Launch(w.kernels.End, 1, e.sizes.Threads, kernels.Argument(&w.end), stream); err != nil || left == 1 {
			return err
		}
		if err := w.waiter.WaitForDoorbell(w.address+uintptr(doorbellOffset(e.rank, use)), stream); err != nil {
			return err
		}
	}
}

// ringPeers follows a collective's kernel that cannot pause.
func (w *streamWaits) ringPeers(comm kernels.Comm, stream driver.Stream) error {
	w.end = kernels.LaunchEnd{Launch: w.launchOf(conn.Collectives), Comm: comm}
	return w.engine.device.Launch(w.kernels.RingPeers, 1, w.engine.sizes.Threads, kernels.Argument(&w.end), stream)
}

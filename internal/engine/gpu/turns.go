package gpu

import (
	"errors"
	"sync/atomic"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
)

// maxTurns keeps one call well within a stream's queue. A call that needs more spins in its last.
const maxTurns = 200

// BellBytes returns the length of Options.Bells.
func BellBytes(ranks int) int { return ranks * kernels.BellBytes }

// turns runs calls for ranks whose kernels cannot run together. kernels/turns.cu says how.
type turns struct {
	engine  *Engine
	gates   driver.Gates
	kernels kernels.Turns
	// bells is shared by all ranks. Each has one word for each kind of link.
	bells       []byte
	bellAddress driver.Ptr
	pauses      *allocation

	plan      kernels.PlanTurn
	transfers kernels.TransferTurn
	end       kernels.TurnEnd
}

// newTurns takes over the bells, even if it fails.
func newTurns(e *Engine, bells []byte) (t *turns, err error) {
	t = &turns{engine: e, bells: bells}
	var ok bool
	if t.gates, ok = e.device.Device.(driver.Gates); !ok {
		return t, fault.Invalidf("the streams of %s cannot wait without a kernel; unset SHOAL_STREAM_WAITS", e.device.Info().Name)
	}
	if t.kernels, err = kernels.LoadTurns(e.device, e.device.compiling); err != nil {
		return t, err
	}
	if t.bellAddress, err = e.device.Pin(bells); err != nil {
		return t, err
	}
	t.pauses, err = process.allocate(e.device.Device, 2*t.pauseBytes(), false)
	return t, err
}

func (t *turns) pauseBytes() int {
	return t.engine.geometry.blocks * 2 * t.engine.geometry.ranks * int(unsafe.Sizeof(kernels.Pause{}))
}

func (t *turns) free() (err error) {
	if t.bellAddress != 0 {
		err = t.engine.device.Unpin(t.bells)
	}
	if t.pauses != nil {
		err = errors.Join(err, process.drop(t.pauses, false))
	}
	return errors.Join(err, memory.Unmap(t.bells))
}

func bellOffset(rank, kind int) int { return rank*kernels.BellBytes + 8*kind }

// release opens the gates at which the rank's streams are waiting. The abort word keeps later ones open.
func (t *turns) release() {
	for _, kind := range [...]int{collectiveLinks, transferLinks} {
		memory.At[atomic.Uint64](t.bells, bellOffset(t.engine.rank, kind)).Store(1)
	}
}

func (t *turns) of(kind int) kernels.Turn {
	return kernels.Turn{Bells: t.bellAddress + uintptr(bellOffset(0, kind)), Pauses: t.pauses.address + uintptr(kind*t.pauseBytes())}
}

func (t *turns) launchPlan(args *kernels.PlanArgs, program *plan.Program, blocks int, stream driver.Stream) error {
	steps, lanes := 0, len(program.Channels)
	for _, lane := range program.Channels {
		steps = max(steps, len(lane))
	}
	pieces := call.CeilDiv(int(args.Pieces), max(1, blocks/lanes))
	t.plan.Args, t.end = *args, kernels.TurnEnd{Comm: args.Comm, Blocks: uint32(blocks), Collective: 1}
	rounds := (max(pieces, 1) + max(steps, 2) - 2) * call.CeilDiv(lanes, blocks)
	return t.launch(collectiveLinks, t.kernels.Plan, &t.plan.Turn, argument(&t.plan), rounds, stream)
}

// launchTransfers takes the most pieces that one link has to carry.
func (t *turns) launchTransfers(args *kernels.TransferArgs, blocks, pieces int, stream driver.Stream) error {
	t.transfers.Args, t.end = *args, kernels.TurnEnd{Comm: args.Comm, Blocks: uint32(blocks)}
	rounds := call.CeilDiv(pieces, plan.Depth)
	return t.launch(transferLinks, t.kernels.Transfers, &t.transfers.Turn, argument(&t.transfers), rounds, stream)
}

// launch queues a turn for each round, and spares: one for a bell left from the call before, one for each peer that
// rings while another is still late, and the last.
func (t *turns) launch(kind int, kernel driver.Kernel, turn *kernels.Turn, args []byte, rounds int, stream driver.Stream) error {
	e := t.engine
	count := min(rounds+e.geometry.ranks+1, maxTurns)
	*turn = t.of(kind)
	for left := count; ; left-- {
		turn.First, turn.Last = flag(left == count), flag(left == 1)
		t.end.Turn = *turn
		if err := e.device.Launch(kernel, int(t.end.Blocks), e.geometry.threads, args, stream); err != nil {
			return err
		}
		if err := e.device.Launch(t.kernels.End, 1, e.geometry.threads, argument(&t.end), stream); err != nil || left == 1 {
			return err
		}
		if err := t.gates.Gate(t.bellAddress+uintptr(bellOffset(e.rank, kind)), stream); err != nil {
			return err
		}
	}
}

// ringPeers follows a collective's kernel that took no turns.
func (t *turns) ringPeers(comm kernels.Comm, stream driver.Stream) error {
	t.end = kernels.TurnEnd{Turn: t.of(collectiveLinks), Comm: comm}
	return t.engine.device.Launch(t.kernels.RingPeers, 1, t.engine.geometry.threads, argument(&t.end), stream)
}

func flag(set bool) uint32 {
	if set {
		return 1
	}
	return 0
}

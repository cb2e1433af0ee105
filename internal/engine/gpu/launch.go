package gpu

import (
	"cmp"
	"context"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
)

// arguments is where kernel arguments are built, so that a launch allocates nothing.
type arguments struct {
	plan     kernels.PlanArgs
	await    kernels.Collective
	exchange kernels.ExchangeArgs
	hosts    kernels.HostsArgs
	inline   kernels.InlineArgs
	epilogue epilogueArguments
	compress kernels.CompressArgs
	store    kernels.StoreArgs
	follow   [1]driver.WordOp
	words    kernels.WordOps
	few      kernels.FewTransfers
	many     kernels.ManyTransfers
	pending  []pendingTransfer
	group    kernels.GroupArgs
	fused    []call.Call
	// waves counts a group's sends to each rank, and its receives. It is zero between groups.
	waves [][2]int32
}

// Launch queues calls that progress together. They follow the work on all the streams, and later work
// on any of them follows the calls. The context bounds the making of queues that no earlier call has used.
func (e *Engine) Launch(ctx context.Context, calls []call.Call, streams []driver.Stream) error {
	if err := checkSelfTransfers(calls, e.rank); err != nil {
		return err
	}
	if err := e.checkBranching(calls, streams[0]); err != nil {
		return err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := cmp.Or(e.connect(ctx, calls), e.monitor.Err()); err != nil {
		return err
	}
	// The peers make their calls whether or not this one was queued, so an error is for all of them.
	if err := e.launch(calls, streams[0], streams[1:]); err != nil {
		return e.monitor.Fail(err)
	}
	if e.table.Proxy != nil {
		e.table.Proxy.Rouse()
	}
	return nil
}

func (e *Engine) launch(calls []call.Call, stream driver.Stream, others []driver.Stream) error {
	o, err := e.begin(stream)
	if err != nil {
		return err
	}
	return e.amid(others, o, func() error {
		e.backlog.note(calls, o.capture != 0)
		e.registry.BeginLaunch(o.capture != 0)
		return cmp.Or(e.launchTogether(calls, o), e.registry.EndLaunch(stream))
	})
}

// amid queues work that follows the other streams and that they follow, and ends the order.
func (e *Engine) amid(others []driver.Stream, o *order, queue func() error) error {
	for _, other := range others {
		if err := e.chain(o.stream, other); err != nil {
			return err
		}
	}
	if err := queue(); err != nil {
		return err
	}
	for _, other := range others {
		if err := e.chain(other, o.stream); err != nil {
			return err
		}
	}
	return e.end(o)
}

func kindsOf(calls []call.Call) (transfers, collectives bool) {
	for i := range calls {
		transfers, collectives = transfers || calls[i].IsTransfer(), collectives || !calls[i].IsTransfer()
	}
	return transfers, collectives
}

// launchTogether runs the collectives in order, and the transfers beside them.
func (e *Engine) launchTogether(calls []call.Call, o *order) error {
	transferStream := o.stream
	if transfers, collectives := kindsOf(calls); transfers {
		if collectives {
			transferStream = e.side
		}
		if err := e.chain(transferStream, o.stream); err != nil {
			return err
		}
		if err := e.launchTransfers(calls, transferStream); err != nil {
			return err
		}
	}
	for i := range calls {
		var err error
		switch c := &calls[i]; {
		case c.IsTransfer():
		case c.Kernel == call.Grouped:
			err = e.launchFused(c, o)
		default:
			if err = e.launchCollective(c, o); err == nil {
				err = e.followUp(c, o.stream)
			}
		}
		if err != nil {
			return err
		}
	}
	return e.chain(o.stream, transferStream)
}

// comm gives a block's table the ranks of the machine.
func (e *Engine) comm(use conn.Use) kernels.Comm {
	return kernels.Comm{
		Columns: e.table.Columns(use), Blocks: e.state.blocks[use], Troubled: e.state.troubled, Status: e.pinned.Address,
		Rank: uint32(e.table.Seat), Size: uint32(e.width), Members: uint32(e.width), Width: uint32(e.width), MaxBlocks: uint32(e.sizes.WideBlocks),
	}
}

func flag(set bool) uint32 {
	if set {
		return 1
	}
	return 0
}

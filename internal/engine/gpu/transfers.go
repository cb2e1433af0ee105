package gpu

import (
	"slices"
	"time"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan"
)

type pendingTransfer struct {
	kernels.Transfer
	bytes int
	// wave counts the earlier transfers with the same peer and direction.
	wave int
}

// selfPairs calls pair with the indices of each send of a rank to itself and the receive that it meets.
func selfPairs(calls []call.Call, rank int, pair func(send, recv int) error) error {
	next := func(from int, direction plan.Collective) int {
		for from < len(calls) && (calls[from].Collective != direction || int(calls[from].Root) != rank) {
			from++
		}
		return from
	}
	for send, recv := next(0, plan.Send), next(0, plan.Recv); send < len(calls) || recv < len(calls); {
		if send == len(calls) || recv == len(calls) {
			return fault.Invalidf("on a GPU, a rank's send to itself and its receive must be in one group")
		}
		if err := pair(send, recv); err != nil {
			return err
		}
		send, recv = next(send+1, plan.Send), next(recv+1, plan.Recv)
	}
	return nil
}

func checkSelfTransfers(calls []call.Call, rank int) error {
	return selfPairs(calls, rank, func(i, j int) error {
		send, recv := &calls[i], &calls[j]
		if send.Type != recv.Type || send.Count != recv.Count {
			return fault.Invalidf("%v meets %v; give both the same count and type", send.Shape, recv.Shape)
		}
		return nil
	})
}

func (e *Engine) launchTransfers(calls []call.Call, stream driver.Stream) error {
	err := selfPairs(calls, e.rank, func(i, j int) error {
		send, recv := &calls[i], &calls[j]
		if send.Src.Bytes == 0 || send.Src.Device == recv.Dst.Device {
			return nil
		}
		return e.device.Copy(recv.Dst.Device, send.Src.Device, send.Src.Bytes, stream)
	})
	// What does not fit one kernel goes in waves, so that a send and its receive share a kernel's turn.
	pending := e.listTransfers(calls)
	for len(pending) > 0 && err == nil {
		count := min(len(pending), kernels.ManyCapacity)
		for count < len(pending) && pending[count].wave == pending[count-1].wave {
			count--
		}
		err = e.launchWaves(pending[:count], stream)
		pending = pending[count:]
	}
	return err
}

func (e *Engine) listTransfers(calls []call.Call) []pendingTransfer {
	e.transfers.Lock()
	defer e.transfers.Unlock()
	var waves [kernels.InRecv + 1][kernels.MaxRanks]int
	pending, queued := e.args.pending[:0], uint64(time.Now().UnixNano())
	for i := range calls {
		c := &calls[i]
		if !c.IsTransfer() {
			continue
		}
		e.transfers.calls++
		e.transfers.journal.Record(e.transfers.calls, c.Pack())
		entry := e.transfers.journal.At(e.transfers.calls)
		entry.Started, entry.Finished = queued, queued
		if int(c.Root) == e.rank {
			continue
		}
		t := kernels.Transfer{
			Data: c.Src.Device, Signature: call.TransferSignature(c.Type, c.PartBytes()),
			Peer: uint32(c.Root), Activity: kernels.InSend,
		}
		if c.Collective == plan.Recv {
			t.Data, t.Activity = c.Dst.Device, kernels.InRecv
		}
		pending = append(pending, pendingTransfer{t, c.PartBytes(), waves[t.Activity][t.Peer]})
		waves[t.Activity][t.Peer]++
	}
	slices.SortStableFunc(pending, func(a, b pendingTransfer) int { return a.wave - b.wave })
	e.args.pending = pending
	return pending
}

func (e *Engine) launchWaves(pending []pendingTransfer, stream driver.Stream) error {
	slotsAt, slotBytes := e.geometry.transferSlots()
	args := &e.args.transfers
	args.Comm, args.Count, args.Misaligned = e.comm(transferLinks, slotsAt, slotBytes), uint32(len(pending)), 0
	blocks := 1
	for i, t := range pending {
		args.Transfers[i] = t.Transfer
		blocks = max(blocks, min(e.geometry.blocksOf(transferLinks), call.CeilDiv(t.bytes, slotBytes)))
		if t.Data%call.ChunkAlignment != 0 {
			args.Misaligned = 1
		}
	}
	if e.turns != nil {
		return e.turns.launchTransfers(args, blocks, longestQueue(pending, e.geometry.blocks*slotBytes), stream)
	}
	if len(pending) <= kernels.FewCapacity {
		return e.device.Launch(e.device.kernels.FewTransfers, blocks, e.geometry.threads, argument(args)[:kernels.FewTransfersBytes], stream)
	}
	return e.device.Launch(e.device.kernels.ManyTransfers, blocks, e.geometry.threads, argument(args), stream)
}

// longestQueue returns the most pieces that block 0 carries for one peer in one direction.
func longestQueue(pending []pendingTransfer, stride int) (longest int) {
	var pieces [kernels.InRecv + 1][kernels.MaxRanks]int
	for _, t := range pending {
		pieces[t.Activity][t.Peer] += max(1, call.CeilDiv(t.bytes, stride))
		longest = max(longest, pieces[t.Activity][t.Peer])
	}
	return longest
}

package gpu

import (
	"slices"
	"time"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan"
)

const (
	// A receiver reads a registered send of minDirectSendBytes or more where it is. A shorter one goes through the
	// slots, so that the sender need not wait for the receiver.
	minDirectSendBytes = 1 << 20
	maxLongWaits       = 2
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
	// What does not fit one kernel goes in waves, so that a send and its receive are in the same one.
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
		e.transfers.recorder.Record(e.transfers.calls, c.Pack())
		entry := e.transfers.recorder.At(e.transfers.calls)
		entry.Started, entry.Finished = queued, queued
		if int(c.Root) == e.rank {
			continue
		}
		t := e.describeTransfer(c)
		pending = append(pending, pendingTransfer{t, c.PartBytes(), waves[t.Activity][t.Peer]})
		waves[t.Activity][t.Peer]++
	}
	slices.SortStableFunc(pending, func(a, b pendingTransfer) int { return a.wave - b.wave })
	e.args.pending = pending
	return pending
}

func (e *Engine) describeTransfer(c *call.Call) kernels.Transfer {
	blocks, sliceBytes := divideTransfer(e.sizes.Transfers[e.table.To(int(c.Root))], c.PartBytes())
	t := kernels.Transfer{
		Data: c.Src.Device, Signature: call.TransferSignature(c.Type, c.PartBytes()), Peer: uint8(c.Root), Activity: kernels.InSend,
		Blocks: uint16(blocks), SliceGrains: uint16(sliceBytes / kernels.SliceGrain), Row: kernels.Unregistered,
	}
	if c.Collective == plan.Recv {
		t.Data, t.Activity = c.Dst.Device, kernels.InRecv
	} else if c.PartBytes() >= minDirectSendBytes {
		t.Row = e.registry.Row(&c.Src, false)
	}
	return t
}

func (e *Engine) launchWaves(pending []pendingTransfer, stream driver.Stream) error {
	all := &e.args.transfers
	all.Comm, all.Shifts, all.Count = e.comm(conn.Transfers), e.registry.Shifts(), uint32(len(pending))
	blocks, wide := 1, 0
	for i, t := range pending {
		if all.List[i] = t.Transfer; t.Blocks > 1 {
			blocks, wide = max(blocks, int(t.Blocks)), wide+1
		}
	}
	kernel, args := e.device.kernels.ManyTransfers, kernels.Argument(all)
	if len(pending) <= kernels.FewCapacity {
		kernel, args = e.device.kernels.FewTransfers, args[:unsafe.Sizeof(kernels.FewTransfers{})]
	}
	if e.streamWaits != nil {
		return e.streamWaits.launchTransfers(kernel, &all.Transfers, args, blocks, longestQueue(pending), stream)
	}
	// Each further launch lets the call shrink to one block for one more long wait.
	launches := 1 + min(wide, maxLongWaits)
	for i := range launches {
		all.Launch = kernels.Launch{Pauses: e.state.pauses[conn.Transfers], First: flag(i == 0), Last: flag(i == launches-1)}
		if err := e.device.Launch(kernel, blocks, e.sizes.Threads, args, stream); err != nil {
			return err
		}
	}
	return nil
}

// longestQueue returns the most slices that block 0 carries for one peer in one direction.
func longestQueue(pending []pendingTransfer) (longest int) {
	var slices [kernels.InRecv + 1][kernels.MaxRanks]int
	for _, t := range pending {
		slices[t.Activity][t.Peer] += max(1, call.CeilDiv(t.bytes, int(t.Blocks)*int(t.SliceGrains)*kernels.SliceGrain))
		longest = max(longest, slices[t.Activity][t.Peer])
	}
	return longest
}

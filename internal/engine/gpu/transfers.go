package gpu

import (
	"slices"
	"time"

	"github.com/shoal/shoal/internal/algo"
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
	// A group can shrink to one block for one long wait, and for up to maxLongWaits if as many of its transfers have over
	// manyWaitsBytes, which repay the further launches.
	maxLongWaits   = 2
	manyWaitsBytes = 1 << 20

	// A send of up to narrowBytes has one block, and a longer one gives each block at least minTransferSlice. A fabric is
	// faster than one block, which copies for all peers in turn. So there the peers share narrowBytes, and slices are shorter.
	narrowBytes      = 128 << 10
	minTransferSlice = 64 << 10
	mostFabricPeers  = 8
	minFabricSlice   = 8 << 10
	transferGrain    = 4 << 10
	// A kernel makes a rank's copy to itself of up to maxOwnCopyBytes sooner than the driver would, if its other
	// transfers are about as long, and so give it blocks enough.
	maxOwnCopyBytes = 16 << 20
	// Flags double a message, and one block may have to copy for all peers. So they share flaggedBytes.
	flaggedBytes = 256 << 10
)

// ownCopy is a rank's send to itself and the receive that it meets.
type ownCopy struct {
	from, to driver.Ptr
	bytes    int
}

type pendingTransfer struct {
	kernels.Transfer
	rank, bytes int
	// Both ends give a transfer the same turn. A rank's launches take whole turns in order, so the earliest unfinished
	// turn is always running at both.
	turn int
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
	pending := e.listTransfers(calls)
	var own ownCopy
	err := selfPairs(calls, e.rank, func(i, j int) error {
		from, to, bytes := calls[i].Src.Device, calls[j].Dst.Device, calls[i].Src.Bytes
		switch {
		case bytes == 0 || from == to:
		case own.bytes == 0 && len(pending) > 0 && bytes <= min(maxOwnCopyBytes, 2*pending[0].bytes+minFabricSlice):
			own = ownCopy{from, to, bytes}
		default:
			return e.device.Copy(to, from, bytes, stream)
		}
		return nil
	})
	for len(pending) > 0 && err == nil {
		count, members := e.enrol(pending)
		err = e.launchTurns(pending[:count], members, own, stream)
		pending, own = pending[count:], ownCopy{}
	}
	return err
}

// mostPeers is for one launch, whose blocks have a thread for each peer and direction.
func (e *Engine) mostPeers() int { return min(kernels.MaxMembers, e.sizes.Threads/2) }

// listTransfers puts a pair's n-th transfer in each direction into the n-th wave. A wave has as many turns as it takes
// launches to reach every rank, and the sum of the pair's ranks picks one.
func (e *Engine) listTransfers(calls []call.Call) []pendingTransfer {
	e.transfers.Lock()
	defer e.transfers.Unlock()
	ranks := e.sizes.Ranks
	if e.args.waves == nil {
		e.args.waves = make([][2]int32, ranks)
	}
	pending, now := e.args.pending[:0], time.Now()
	for i := range calls {
		c := &calls[i]
		if !c.IsTransfer() {
			continue
		}
		e.recordQueued(c.Pack(), now)
		peer := int(c.Root)
		if peer == e.rank {
			continue
		}
		wave := &e.args.waves[peer][flag(c.Collective == plan.Recv)]
		turn := int(*wave)*ranks + (e.rank+peer)%ranks/e.mostPeers()
		pending = append(pending, pendingTransfer{e.describeTransfer(c), peer, c.PartBytes(), turn})
		*wave++
	}
	for i := range pending {
		e.args.waves[pending[i].rank] = [2]int32{}
	}
	slices.SortStableFunc(pending, func(a, b pendingTransfer) int { return a.turn - b.turn })
	e.args.pending = pending
	return pending
}

// recordQueued notes a call that no kernel records. The caller holds the lock of transfers.
func (e *Engine) recordQueued(shape call.Packed, now time.Time) {
	e.transfers.calls++
	e.transfers.recorder.Record(e.transfers.calls, shape)
	entry, queued := e.transfers.recorder.At(e.transfers.calls), uint64(now.UnixNano())
	entry.Started, entry.Finished = queued, queued
}

// enrol takes as many whole turns as fit one launch, and puts their peers in the argument.
func (e *Engine) enrol(pending []pendingTransfer) (count, members int) {
	roster := e.args.many.Ranks[:0]
	for i := range pending {
		t := &pending[i]
		if i > 0 && t.turn != pending[i-1].turn {
			count, members = i, len(roster)
		}
		place := slices.Index(roster, uint16(t.rank))
		if i == kernels.ManyCapacity || place < 0 && len(roster) == e.mostPeers() {
			return count, members
		}
		if place < 0 {
			place, roster = len(roster), append(roster, uint16(t.rank))
		}
		t.Peer = uint8(place)
	}
	return len(pending), len(roster)
}

// divideTransfer gives the same answer at both ends. A message that has one block is cut as the host engine cuts it.
// A flagged one is not cut, and gets no length of slice.
func (e *Engine) divideTransfer(c *call.Call) (blocks, sliceBytes int) {
	transport, bytes := e.table.To(int(c.Root)), c.PartBytes()
	queue, narrow, least := e.sizes.Transfers[transport], narrowBytes, minTransferSlice
	if transport == algo.Fabric && e.streamWaits == nil {
		if e.sizes.FlaggedSlotBytes > 0 && bytes <= min(e.sizes.FlaggedSlotBytes/2, flaggedBytes/(e.width-1)) {
			return 1, 0
		}
		narrow, least = narrowBytes/min(e.width-1, mostFabricPeers), minFabricSlice
	}
	if blocks = min(queue.Blocks, call.CeilDiv(bytes, least)); blocks <= 1 || bytes <= narrow {
		return 1, queue.SlotBytes
	}
	rounds := call.CeilDiv(bytes, blocks*queue.SlotBytes)
	sliceBytes = min(queue.SlotBytes, call.RoundUp(call.CeilDiv(bytes, blocks*rounds), transferGrain))
	return min(blocks, call.CeilDiv(bytes, sliceBytes)), sliceBytes
}

func (e *Engine) describeTransfer(c *call.Call) kernels.Transfer {
	blocks, sliceBytes := e.divideTransfer(c)
	t := kernels.Transfer{
		Data: c.Src.Device, Signature: call.TransferSignature(c.Type, c.PartBytes()), Activity: kernels.InSend,
		Blocks: uint16(blocks), SliceGrains: uint16(sliceBytes / kernels.SliceGrain), Row: kernels.Unregistered,
	}
	if c.Collective == plan.Recv {
		t.Data, t.Activity = c.Dst.Device, kernels.InRecv
	} else if c.PartBytes() >= minDirectSendBytes {
		t.Row = e.registry.Row(&c.Src, false)
	}
	return t
}

func (e *Engine) launchTurns(pending []pendingTransfer, members int, own ownCopy, stream driver.Stream) error {
	many, few := &e.args.many, &e.args.few
	kernel, args, all, list := e.device.kernels.ManyTransfers, kernels.Argument(many), &many.Transfers, many.List[:]
	if len(pending) <= kernels.FewCapacity {
		kernel, args, all, list = e.device.kernels.FewTransfers, kernels.Argument(few), &few.Transfers, few.List[:]
		copy(few.Ranks[:], many.Ranks[:])
	}
	all.Comm, all.Shifts, all.Count = e.comm(conn.Transfers), e.registry.Shifts(), uint32(len(pending))
	all.Roster, all.Rank, all.Size, all.Members = e.table.Directory(), uint32(e.rank), uint32(members), uint32(members)
	all.OwnFrom, all.OwnTo, all.OwnBytes = own.from, own.to, uint32(own.bytes)
	all.SlotsAt, all.SlotBytes = uint32(e.sizes.FlaggedSlotsAt()), uint32(e.sizes.FlaggedSlotBytes)
	blocks, long, short := 1, 0, len(pending) <= kernels.FewCapacity
	for i, t := range pending {
		list[i], blocks = t.Transfer, max(blocks, int(t.Blocks))
		long += int(flag(t.bytes > manyWaitsBytes))
		short = short && t.SliceGrains == 0 && t.turn < e.sizes.Ranks // the first wave
	}
	if each := len(pending) + int(flag(own.bytes > 0)); short && each <= e.sizes.Blocks {
		return e.device.Launch(e.device.kernels.ShortTransfers, each, e.sizes.Threads, args, stream)
	}
	if e.streamWaits != nil {
		return e.streamWaits.launchTransfers(kernel, all, args, blocks, longestQueue(pending), stream)
	}
	// Each further launch lets the call shrink to one block for one more long wait.
	launches := 1
	if blocks > 1 {
		launches += min(max(long, 1), maxLongWaits)
	}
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
	var slices [kernels.InRecv + 1][kernels.MaxMembers]int
	for _, t := range pending {
		slices[t.Activity][t.Peer] += max(1, call.CeilDiv(t.bytes, int(t.Blocks)*int(t.SliceGrains)*kernels.SliceGrain))
		longest = max(longest, slices[t.Activity][t.Peer])
	}
	return longest
}

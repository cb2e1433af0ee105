package sim

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/engine/gpu"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/plan"
)

// twoShot is the model of the kernel in hosts.cu, on buffers that are not registered. Its steps are that kernel's rounds.
type twoShot struct {
	roster              []int
	rails               [2]kernels.Rail
	seat, size          int // in the host
	channels, ringHosts int // a tree has one hop, as a ring of one host would
	sums, spreads       bool
}

func newTwoShot(s *conn.Sizes, c *call.Call, rank int, p *plan.Program) *twoShot {
	k := &twoShot{seat: rank % s.HostRanks, size: s.HostRanks, channels: len(p.Channels), ringHosts: 1}
	k.sums, k.spreads = c.Collective != plan.AllGather, c.Collective != plan.ReduceScatter
	if k.roster, k.rails = gpu.RailsOf(s, rank, p); c.Algorithm == plan.Ring {
		k.ringHosts = s.Hosts
	}
	return k
}

func (k *twoShot) peers() []int { return k.roster }

func (k *twoShot) lag() int { return int(max(k.rails[0].Lag, k.rails[1].Lag)) }

func (k *twoShot) steps(f *gpu.Forecast) int { return f.Blocks * k.hops() * f.Group }

func (k *twoShot) hops() int {
	if k.sums && k.spreads {
		return 2*k.ringHosts - 1
	}
	return k.ringHosts
}

// A piece is one round's share of a message on the rail.
type piece struct {
	taken, unfinished bool
	hop               int
	bytes, whole      float64
}

// piece returns the piece that a block moves in a round. The messages of two passes alternate.
func (k *twoShot) piece(f *gpu.Forecast, block, index int) piece {
	if index < 0 || index >= f.Passes*k.hops()*f.Group {
		return piece{}
	}
	message, share, together := index/f.Group, index%f.Group, 2-f.Passes%2
	pass, hop := message/together/k.hops()*together+message%together, message/together%k.hops()
	if !k.sums {
		hop += k.ringHosts - 1
	}
	skipped, length := (block+pass*f.Blocks)/k.channels*f.SliceBytes, f.SliceBytes/f.Group
	return piece{true, share < f.Group-1, hop, inChunk(f, skipped+share*length, length), inChunk(f, skipped, f.SliceBytes)}
}

func (k *twoShot) next(f *gpu.Forecast, block int, at *cursor, s *blockStep) bool {
	rail, round := &k.rails[block%k.channels%2], at.step
	lag := min(int(rail.Lag), f.Passes)
	count := (f.Passes*k.hops() + lag) * f.Group
	if at.step++; round >= count+2 {
		return false
	}
	toSum := func(index int) piece {
		if p := k.piece(f, block, index); k.sums && p.hop < k.ringHosts {
			return p
		}
		return piece{}
	}
	toSpread := func(index int) piece {
		if p := k.piece(f, block, index-lag*f.Group); k.spreads && p.hop >= k.ringHosts-1 {
			return p
		}
		return piece{}
	}
	// What the rank fetches from a peer counts as sent, since that peer fetches as much.
	bytes := toSum(round).bytes + toSpread(round-2).bytes
	for i := 1; i < k.size; i++ {
		peer := (k.seat + i) % k.size
		if s.moved += bytes; round > 0 {
			s.receives = append(s.receives, message{peer: peer})
		}
		s.sends = append(s.sends, message{peer: peer, bytes: bytes, unfinished: round > count})
	}
	k.alongRail(s, rail, toSum(round-1), toSpread(round-1))
	return true
}

func (k *twoShot) alongRail(s *blockStep, rail *kernels.Rail, summed, spread piece) {
	add := func(messages *[]message, when bool, p piece, first, count int) {
		for i := 0; i < count && when && p.taken; i++ {
			*messages = append(*messages, message{int(rail.Places[first+i]), p.whole, p.unfinished})
			s.moved += p.bytes / 2
		}
	}
	tree, lastHop := k.ringHosts == 1, 2*k.ringHosts-2
	add(&s.receives, tree || summed.hop > 0, summed, kernels.TermFrom, int(rail.Terms))
	add(&s.sends, summed.hop < k.ringHosts-1 || rail.Lag != 0, summed, kernels.SumTo, 1)
	add(&s.receives, spread.hop >= k.ringHosts || rail.Lag != 0, spread, kernels.ResultFrom, 1)
	add(&s.sends, tree || spread.hop < lastHop, spread, kernels.ResultTo, int(rail.Targets))
}

package gpu

import (
	"cmp"
	"math/bits"
	"slices"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/plan"
)

// This file runs the two-shot kernel across hosts. kernels/hosts.cu says how that works.

func acrossHosts(s *conn.Sizes, c *call.Call) bool {
	return c.Kernel == call.TwoShot && s.HostRanks > 0
}

// dealAcrossHosts gives sliceBytes for a message on a rail. Passes come in pairs, which a block overlaps.
func (d *division) dealAcrossHosts(s *conn.Sizes, c *call.Call) {
	channels, row := len(c.Route.Program.Channels), s.RowBytes()
	stripes := s.Blocks / channels
	d.passes = max(1, call.CeilDiv(d.chunkBytes, stripes*s.NetworkSlotBytes))
	if c.Algorithm == plan.Tree { // its levels work at the same time only on different passes
		d.passes = max(d.passes, min(4*bits.Len(uint(s.Hosts)), d.chunkBytes/(stripes*s.MinSliceBytes)))
	}
	if d.passes > 1 {
		d.passes = call.RoundUp(d.passes, 2)
	}
	message := max(call.CeilDiv(d.chunkBytes, stripes*d.passes), min(s.MinSliceBytes, d.chunkBytes), 1)
	d.group = call.CeilDiv(message, min(s.SlotBytes, twoShotSliceBytes))
	d.sliceBytes = d.group * call.RoundUp(call.CeilDiv(message, d.group), row)
	d.slices = max(1, call.CeilDiv(d.chunkBytes, d.sliceBytes))
	d.blocks = channels * call.CeilDiv(d.slices, d.passes)
}

// joinRails reads the rank's place in a ring or in each tree from the plan. The roster starts with the host's ranks.
func (p *program) joinRails(s *conn.Sizes, rank int, source *plan.Program) {
	roster := make([]int, s.HostRanks)
	for seat := range roster {
		roster[seat] = rank/s.HostRanks*s.HostRanks + seat
	}
	// join gives the distant ranks among some operands to the next of the ends, and returns how many there are.
	join := func(ends []uint8, refs []plan.Ref) (count uint8) {
		for _, ref := range refs {
			if ref.Place != plan.Wire || ref.Index/s.HostRanks == rank/s.HostRanks {
				continue
			}
			if !slices.Contains(roster, ref.Index) {
				roster = append(roster, ref.Index)
			}
			ends[count] = uint8(slices.Index(roster, ref.Index))
			count++
		}
		return count
	}
	for i := range p.rails {
		rail, sumLag := &p.rails[i], 0
		for _, step := range source.Channels[i%len(source.Channels)] {
			for _, move := range step.Moves {
				sums := len(move.From) > 1
				if sums {
					rail.Terms, sumLag = max(rail.Terms, join(rail.Places[kernels.TermFrom:], move.From)), step.Lag
				} else if join(rail.Places[kernels.ResultFrom:], move.From) > 0 {
					// Twice the plan's lag leaves a round for each hop to take, and still fits the queues.
					rail.Lag = uint32(2 * (step.Lag - sumLag))
				}
				if sums && !move.Final {
					join(rail.Places[kernels.SumTo:], move.To)
				} else {
					rail.Targets = max(rail.Targets, join(rail.Places[kernels.ResultTo:], move.To))
				}
			}
		}
	}
	p.rosters = [][]int{roster}
}

func (e *Engine) launchAcrossHosts(c *call.Call, common *kernels.Collective, d division, o *order) error {
	p, size := e.programOf(c), e.sizes.HostRanks
	if err := e.install(p, &common.Comm, o); err != nil {
		return err
	}
	common.Rank, common.Size, common.SliceBytes = uint32(e.rank%size), uint32(size), uint32(d.sliceBytes/d.group)
	args := &e.args.hosts
	*args = kernels.HostsArgs{
		Rails: p.rails, Pattern: cmp.Or(patterns[c.Collective], kernels.SendsEach|kernels.KeepsEach|kernels.Reduces),
		Channels: uint32(len(p.channels)), Hosts: 1, Passes: uint32(d.passes), Group: uint32(d.group),
	}
	if args.Collective = *common; c.Algorithm == plan.Ring {
		args.Hosts, args.Home = uint32(e.sizes.Hosts), uint32(e.rank/size)
	}
	for i := range args.Rails {
		args.Rails[i].Lag = min(args.Rails[i].Lag, args.Passes)
	}
	if patterns[c.Collective] == 0 {
		args.Buffers = e.describeBuffers(&c.Src, &c.Dst)
	} else {
		args.Buffers = e.describeDirect(c)
	}
	return e.device.Launch(e.acrossHosts.TwoShot(&c.Shape), d.blocks, d.threads, kernels.Argument(args), o.stream)
}

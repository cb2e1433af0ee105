package msccl

import (
	"cmp"
	"maps"
	"slices"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/verify"
)

// Lower verifies the file and returns a verified plan that sends the same data over the same
// links. Unlike the file, the plan never writes its input, and is right in both placements.
func (f *File) Lower() (*plan.Plan, error) {
	r, err := f.verifiedRun()
	if err != nil {
		return nil, err
	}
	p, err := r.lower(true)
	if err == nil {
		return p, nil
	}
	if r.differing != nil {
		return nil, r.differing
	}
	// Wide sums can need more scratch, or regroup a sum on some ranks only.
	return r.lower(false)
}

func (r *run) lower(widen bool) (*plan.Plan, error) {
	packer := packer{firstFree: map[slot]int{}}
	for _, flow := range r.flows(widen) {
		flow.assignStages()
		fragment := flow.emit(r.call)
		for _, t := range flow {
			if chunks := fragment.scratch[t.rank]; chunks > MaxChannelScratch && !t.isInput() {
				return nil, r.fault(t.origin.position, "its rank must hold %d copies and partial sums of this chunk "+
					"at once, more than the limit of %d", chunks, MaxChannelScratch)
			}
		}
		packer.add(fragment)
	}
	p := &plan.Plan{Name: r.Name, Collective: r.Collective, Root: r.call.Root, EqualChunks: true}
	p.Programs = packer.programs(r.Ranks, r.ChunksPerPart)
	if err := verify.Plan(p); err != nil {
		return nil, r.File.fault(nowhere, "it is right as written, but its plan is not: %v", err)
	}
	return p, nil
}

// A bundle is a set of fragments that never want the same link at the same stage, and so can share
// steps.
type bundle struct {
	moves   []stagedMove
	taken   map[slot]bool
	scratch map[int]int // chunks used, by rank
}

// A packer puts each fragment into the first bundle that has room for it.
type packer struct {
	bundles []*bundle
	// firstFree counts the leading bundles in which a slot is known to be taken.
	firstFree map[slot]int
}

// maxTries keeps packing linear in the size of the file.
const maxTries = 64

func (p *packer) add(f fragment) {
	start := 0
	for _, s := range f.slots {
		start = max(start, p.firstFree[s])
	}
	candidates := p.bundles[start:min(start+maxTries, len(p.bundles))]
	chosen := start + slices.IndexFunc(candidates, func(b *bundle) bool { return b.fits(f) })
	if chosen < start {
		chosen = len(p.bundles)
		p.bundles = append(p.bundles, &bundle{taken: map[slot]bool{}, scratch: map[int]int{}})
	}
	p.bundles[chosen].add(f)
	for _, s := range f.slots {
		for p.firstFree[s] < len(p.bundles) && p.bundles[p.firstFree[s]].taken[s] {
			p.firstFree[s]++
		}
	}
}

func (b *bundle) fits(f fragment) bool {
	for rank, chunks := range f.scratch {
		if b.scratch[rank]+chunks > MaxChannelScratch {
			return false
		}
	}
	return !slices.ContainsFunc(f.slots, func(s slot) bool { return b.taken[s] })
}

func (b *bundle) add(f fragment) {
	for _, move := range f.moves {
		for _, refs := range [][]plan.Ref{move.From, move.To} {
			for i := range refs {
				if refs[i].Place == plan.Scratch {
					refs[i].Index += b.scratch[move.rank]
				}
			}
		}
	}
	b.moves = append(b.moves, f.moves...)
	for _, s := range f.slots {
		b.taken[s] = true
	}
	for rank, chunks := range f.scratch {
		b.scratch[rank] += chunks
	}
}

// programs makes a channel of each bundle. Beyond the most channels that a ring has, bundles follow one
// another in a channel, and reuse its scratch.
func (p *packer) programs(ranks, chunksPerPart int) []*plan.Program {
	scratch := 0
	for _, b := range p.bundles {
		scratch = slices.Max(slices.AppendSeq([]int{scratch}, maps.Values(b.scratch)))
	}
	channels := min(len(p.bundles), plan.MaxChannels)
	programs := make([]*plan.Program, ranks)
	for rank := range programs {
		programs[rank] = &plan.Program{ChunksPerPart: chunksPerPart, Scratch: scratch, Channels: make([]plan.Channel, channels)}
	}
	for i, b := range p.bundles {
		slices.SortStableFunc(b.moves, func(x, y stagedMove) int { return cmp.Or(x.rank-y.rank, x.stage-y.stage) })
		for j, move := range b.moves {
			channel := &programs[move.rank].Channels[i%channels]
			if j == 0 || move.rank != b.moves[j-1].rank || move.stage != b.moves[j-1].stage {
				*channel = append(*channel, plan.Step{})
			}
			step := &(*channel)[len(*channel)-1]
			step.Moves = append(step.Moves, move.Move)
		}
	}
	return programs
}

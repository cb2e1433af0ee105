package msccl

import (
	"maps"
	"slices"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/symbolic"
)

// A fragment is a flow as moves. Its scratch chunks are numbered from 0 on each rank.
type fragment struct {
	moves   []stagedMove
	slots   []slot
	scratch map[int]int // chunks used, by rank
}

type stagedMove struct {
	plan.Move
	rank, stage int
}

// An emitter turns a flow, its stages assigned, into a fragment.
type emitter struct {
	fragment
	call symbolic.Call
	home map[*task]plan.Ref // where each value can be read
	// inputRead holds the last reader's stage for each input, by the name that it has in place.
	inputRead map[rankChunk]inputRead
	busyUntil map[int][]int // by rank and scratch chunk, the stage of the last read
}

type rankChunk struct {
	rank int
	ref  plan.Ref
}

type inputRead struct {
	stage  int
	reader *task // the only one at that stage, or nil
}

func (f flow) emit(call symbolic.Call) fragment {
	e := emitter{
		fragment:  fragment{scratch: map[int]int{}},
		call:      call,
		home:      map[*task]plan.Ref{},
		inputRead: map[rankChunk]inputRead{},
		busyUntil: map[int][]int{},
	}
	for _, t := range f {
		if t.isInput() {
			e.noteInput(t)
		} else if t.isMessage() {
			e.slots = append(e.slots, t.slotAt(t.stage))
		}
	}
	// Scratch is handed out in order of time. The sort is stable, so sources still come first.
	slices.SortStableFunc(f, func(a, b *task) int { return a.stage - b.stage })
	for _, t := range f {
		e.emitTask(t)
	}
	return e.fragment
}

func (e *emitter) noteInput(t *task) {
	ref := plan.Ref{Place: plan.Input, Index: t.value.Chunk}
	last := inputRead{stage: none}
	for _, user := range t.users {
		if user.readStage() > last.stage {
			last = inputRead{user.readStage(), user}
		} else if user.readStage() == last.stage {
			last.reader = nil
		}
	}
	e.home[t] = ref
	e.inputRead[rankChunk{t.rank, e.call.InPlace(t.rank, ref)}] = last
}

// emitTask adds the move that produces the task's value, and those that pass it on later.
func (e *emitter) emitTask(t *task) {
	if t.feedsSumDirectly() {
		e.home[t] = link(t.sources[0].rank)
		return
	}
	targets, lastRead := map[int][]plan.Ref{}, t.stage // the targets by stage
	for _, user := range t.users {
		lastRead = max(lastRead, user.readStage())
		if user.isMessage() {
			targets[user.readStage()] = append(targets[user.readStage()], link(user.rank))
		}
	}
	result, stored := plan.Ref{Place: plan.Output, Index: t.output}, none
	if t.output != none {
		stored = e.outputStage(t, result, lastRead)
		targets[stored] = append(targets[stored], result)
	}
	switch lastRead = max(lastRead, stored); {
	case t.isInput():
	case stored == t.stage:
		e.home[t] = result
	case lastRead > t.stage:
		e.home[t] = e.allocate(t, lastRead)
		targets[t.stage] = append(targets[t.stage], e.home[t])
	}
	for _, stage := range slices.Sorted(maps.Keys(targets)) {
		move := plan.Move{From: []plan.Ref{e.home[t]}, To: targets[stage]}
		if stage == t.stage && !t.isInput() {
			move.From = e.sourcesOf(t)
		}
		// An input is a complete sum where there is only one rank.
		move.Final = stage == t.stage && !t.isMessage() && e.call.Collective.Reduces() && e.call.Complete(t.value)
		e.moves = append(e.moves, stagedMove{move, t.rank, stage})
	}
}

// outputStage returns the first stage at which the value can go to its output chunk without
// overwriting an input that an in-place call still has to read.
func (e *emitter) outputStage(t *task, result plan.Ref, lastRead int) int {
	if t.isInput() {
		return lastRead // in the move that reads it last
	}
	last, aliased := e.inputRead[rankChunk{t.rank, result}]
	if !aliased || last.reader == t {
		return t.stage
	}
	return max(t.stage, last.stage+1)
}

func (e *emitter) sourcesOf(t *task) []plan.Ref {
	if t.isMessage() {
		return []plan.Ref{link(t.sources[0].rank)}
	}
	refs := make([]plan.Ref, len(t.sources))
	for i, source := range t.sources {
		refs[i] = e.home[source]
	}
	return refs
}

func (e *emitter) allocate(t *task, lastRead int) plan.Ref {
	busy := e.busyUntil[t.rank]
	chunk := slices.IndexFunc(busy, func(until int) bool { return until < t.stage })
	if chunk < 0 {
		chunk, busy = len(busy), append(busy, 0)
	}
	busy[chunk] = lastRead
	e.busyUntil[t.rank], e.scratch[t.rank] = busy, len(busy)
	return plan.Ref{Place: plan.Scratch, Index: chunk}
}

func link(peer int) plan.Ref { return plan.Ref{Place: plan.Wire, Index: peer} }

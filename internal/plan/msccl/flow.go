package msccl

import (
	"slices"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/symbolic"
)

// A task makes a node's value available on its rank.
type task struct {
	*node
	sources []*task // the node's operands, less the sums folded into this one
	users   []*task
	output  int // the chunk that it must end up in, or none
	// stage is when the value appears. A message is sent one stage before it appears.
	stage int
}

func (t *task) isInput() bool   { return len(t.sources) == 0 }
func (t *task) isMessage() bool { return len(t.sources) == 1 }
func (t *task) isSum() bool     { return len(t.sources) > 1 }

// soleUser returns the only task that needs the value, if nothing else does.
func (t *task) soleUser() *task {
	if len(t.users) == 1 && t.output == none {
		return t.users[0]
	}
	return nil
}

// A flow is a set of tasks, each after its sources, that shares neither data nor memory with the rest.
type flow []*task

// flows splits what the outputs depend on into independent flows. Local copies leave no trace here.
// With widen set, a chain of sums on one rank becomes one sum, which rounds once.
func (r *run) flows(widen bool) []flow {
	tasks := r.liveTasks()
	if widen {
		tasks = foldSums(tasks)
	}
	var flows []flow
	numbers := map[datum]int{}
	for _, t := range tasks {
		key := r.datumOf(t.value)
		if _, known := numbers[key]; !known {
			numbers[key] = len(flows)
			flows = append(flows, nil)
		}
		flows[numbers[key]] = append(flows[numbers[key]], t)
	}
	return flows
}

// A datum names the data of one flow.
type datum struct{ rank, chunk int }

func (r *run) datumOf(v *symbolic.Value) datum {
	if r.Collective.Reduces() {
		return datum{symbolic.Everyone, v.Chunk}
	}
	// In place, the two chunks that a pair of ranks swap overwrite each other.
	if peer := v.Chunk / r.ChunksPerPart; r.Collective == plan.AllToAll && peer < v.Lowest {
		return datum{peer, v.Lowest*r.ChunksPerPart + v.Chunk%r.ChunksPerPart}
	}
	return datum{v.Lowest, v.Chunk}
}

func (r *run) liveTasks() []*task {
	byNode := make(map[*node]*task, len(r.nodes))
	for _, o := range r.outputs {
		byNode[o.node] = &task{node: o.node, output: o.chunk}
	}
	var tasks []*task
	for _, n := range slices.Backward(r.nodes) {
		t := byNode[n]
		if t == nil {
			continue
		}
		tasks = append(tasks, t)
		for _, operand := range n.operands {
			if byNode[operand] == nil {
				byNode[operand] = &task{node: operand, output: none}
			}
			source := byNode[operand]
			t.sources, source.users = append(t.sources, source), append(source.users, t)
		}
	}
	slices.Reverse(tasks)
	return tasks
}

// foldSums merges each sum that only feeds another sum into it.
func foldSums(tasks []*task) []*task {
	var kept []*task
	for _, t := range tasks {
		outer := t.soleUser()
		if !t.isSum() || outer == nil || !outer.isSum() {
			kept = append(kept, t)
			continue
		}
		for _, source := range t.sources {
			source.users[slices.Index(source.users, t)] = outer
		}
		at := slices.Index(outer.sources, t)
		outer.sources = slices.Replace(outer.sources, at, at+1, t.sources...)
		slices.SortFunc(outer.sources, func(a, b *task) int { return byLowestRank(a.node, b.node) })
	}
	return kept
}

// A slot is one message's use of a link.
type slot struct{ stage, from, to int }

func (t *task) slotAt(stage int) slot { return slot{stage, t.sources[0].rank, t.rank} }

// assignStages times the flow so that every message is received one stage after it is sent, and a
// link carries one message a stage. Whatever flows then share a channel, their messages arrive in the
// order in which they are taken, and no link holds more than two.
func (f flow) assignStages() {
	taken := map[slot]bool{}
	for _, t := range f {
		t.stage = t.earliestStage()
		if t.isMessage() {
			for taken[t.slotAt(t.stage)] {
				t.stage++
			}
			taken[t.slotAt(t.stage)] = true
		}
	}
	// A value that appears before its only use would have to be stored, so it is delayed until then.
	for _, t := range slices.Backward(f) {
		user := t.soleUser()
		switch {
		case user == nil:
		case t.isMessage() && !taken[t.slotAt(user.readStage())]:
			delete(taken, t.slotAt(t.stage))
			t.stage = user.readStage()
			taken[t.slotAt(t.stage)] = true
		case t.isSum() && user.isMessage():
			t.stage = user.readStage()
		}
	}
}

func (t *task) earliestStage() int {
	if t.isMessage() {
		return t.sources[0].stage + 1
	}
	stage := 0
	for _, source := range t.sources {
		if source.isInput() || source.isMessage() && source.soleUser() != nil {
			stage = max(stage, source.stage)
		} else {
			stage = max(stage, source.stage+1) // it has to be stored first
		}
	}
	return stage
}

// readStage returns the stage at which the task reads its sources.
func (t *task) readStage() int {
	if t.isMessage() {
		return t.stage - 1
	}
	return t.stage
}

// feedsSumDirectly reports whether a sum takes this message straight from the link.
func (t *task) feedsSumDirectly() bool {
	user := t.soleUser()
	return t.isMessage() && user != nil && user.isSum() && user.stage == t.stage
}

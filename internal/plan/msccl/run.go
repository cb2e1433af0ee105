package msccl

import (
	"fmt"
	"slices"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/symbolic"
)

// A run executes a file on symbolic data, in one placement, and records how the data flows.
type run struct {
	*File
	*schedule
	call    symbolic.Call
	inPlace bool

	memory   []map[plan.Ref]content // by rank
	messages [][]*node              // by sending step
	nodes    []*node                // each after its operands
	outputs  []output
	// differing is set if ranks add in different orders. Lowering may yet make them agree.
	differing error
}

// A node is a value that a rank comes to hold: an input chunk, a message or a sum.
type node struct {
	rank     int
	value    *symbolic.Value
	operands []*node // none for an input; one, on another rank, for a message; several for a sum
	origin   *step   // the step that receives, adds or first reads it
}

type content struct {
	node   *node
	writer *step // nil for an input
}

type output struct {
	node  *node
	chunk int
}

// Verify proves that the file, as written, is right in each placement that it declares: that it
// neither deadlocks nor races, and leaves each contribution exactly once in each output.
func (f *File) Verify() error {
	_, err := f.verifiedRun()
	return err
}

func (f *File) verifiedRun() (*run, error) {
	s, err := f.schedule()
	if err != nil {
		return nil, err
	}
	r := &run{call: symbolic.Call{Collective: f.Collective, Ranks: f.Ranks, Root: f.likelyRoot(s), ChunksPerPart: f.ChunksPerPart}}
	for _, inPlace := range []bool{true, false} {
		if inPlace && !f.InPlace || !inPlace && !f.OutOfPlace {
			continue
		}
		r = &run{File: f, schedule: s, call: r.call, inPlace: inPlace}
		for _, check := range []func() error{r.checkRaces, r.execute, r.checkResult} {
			if err := check(); err != nil {
				return nil, err
			}
		}
	}
	return r, nil
}

func (f *File) endsAtRoot() bool { return f.Collective == plan.Reduce || f.Collective == plan.Gather }

// likelyRoot returns the rank where data starts, or ends, since the format does not state the root.
func (f *File) likelyRoot(s *schedule) int {
	steps := slices.All(s.sorted)
	if f.endsAtRoot() {
		steps = slices.Backward(s.sorted)
	}
	for _, index := range steps {
		if f.Collective.Rooted() && f.steps[index].count > 0 {
			return f.steps[index].rank
		}
	}
	return 0
}

// fault names the placement where the file declares both.
func (r *run) fault(at position, format string, args ...any) error {
	if r.inPlace && r.OutOfPlace {
		format += " (found with the call in place)"
	} else if !r.inPlace && r.InPlace {
		format += " (found with the call out of place)"
	}
	return r.File.fault(at, format, args...)
}

func (r *run) memoryOf(rank int, ref plan.Ref) plan.Ref {
	if r.inPlace {
		return r.call.InPlace(rank, ref)
	}
	return ref
}

func (r *run) execute() error {
	r.messages = make([][]*node, len(r.steps))
	r.memory = make([]map[plan.Ref]content, r.Ranks)
	for rank := range r.memory {
		r.memory[rank] = map[plan.Ref]content{}
	}
	for _, index := range r.sorted {
		s := r.steps[index]
		for i := range s.count {
			result, err := r.result(s, i)
			if err != nil {
				return r.fault(s.position, "%v", err)
			}
			if s.stores {
				r.memory[s.rank][r.memoryOf(s.rank, offset(s.dst, i))] = content{result, s}
			}
			if s.sends {
				r.messages[index] = append(r.messages[index], result)
			}
		}
	}
	return nil
}

// result returns what a step makes of its i-th chunk.
func (r *run) result(s *step, i int) (*node, error) {
	var operands []*node
	if s.receives {
		sent := r.messages[r.sender[s.index]][i]
		operands = append(operands, r.newNode(s.rank, s, sent.value, sent))
	}
	for _, source := range []struct {
		used bool
		ref  plan.Ref
	}{{s.readsSrc, s.src}, {s.readsDst, s.dst}} {
		if !source.used {
			continue
		}
		held := r.load(s.rank, offset(source.ref, i), s).node
		if held == nil {
			return nil, fmt.Errorf("it reads %s before anything is written there", spell(offset(source.ref, i)))
		}
		operands = append(operands, held)
	}
	if len(operands) == 1 {
		return operands[0], nil
	}
	// Two operands commute, so one fixed order lets ranks that add each other's data agree.
	slices.SortFunc(operands, byLowestRank)
	sum, err := r.call.Reduce([]*symbolic.Value{operands[0].value, operands[1].value}, false)
	if err != nil {
		return nil, err
	}
	return r.newNode(s.rank, s, sum, operands...), nil
}

// load returns what a chunk holds. Inputs become nodes only when read, as most buffers are large.
func (r *run) load(rank int, ref plan.Ref, reader *step) content {
	key := r.memoryOf(rank, ref)
	if held, found := r.memory[rank][key]; found || !r.call.Has(rank, plan.Input) {
		return held
	}
	// An output chunk can coincide only with the input chunk of the same number, give or take the rank's part.
	for _, shift := range []int{0, rank * r.ChunksPerPart, -rank * r.ChunksPerPart} {
		input := plan.Ref{Place: plan.Input, Index: key.Index + shift}
		if input.Index >= 0 && input.Index < r.call.Chunks(plan.Input) && r.memoryOf(rank, input) == key {
			r.memory[rank][key] = content{node: r.newNode(rank, reader, symbolic.Input(rank, input.Index))}
			break
		}
	}
	return r.memory[rank][key]
}

func (r *run) newNode(rank int, origin *step, value *symbolic.Value, operands ...*node) *node {
	n := &node{rank: rank, value: value, operands: operands, origin: origin}
	r.nodes = append(r.nodes, n)
	return n
}

// checkResult also tries the other ranks as the root, as a needless last step can point to the wrong one.
func (r *run) checkResult() error {
	err := r.checkOutputs()
	for root := 0; err != nil && r.endsAtRoot() && root < r.Ranks; root++ {
		if r.call.Root = root; r.checkOutputs() == nil {
			return nil
		}
	}
	return err
}

func (r *run) checkOutputs() error {
	r.outputs = nil
	for rank := range r.Ranks {
		for chunk := 0; r.call.Has(rank, plan.Output) && chunk < r.call.Chunks(plan.Output); chunk++ {
			held := r.load(rank, plan.Ref{Place: plan.Output, Index: chunk}, nil)
			at, value := position{0, rank, none, none}, (*symbolic.Value)(nil)
			if held.writer != nil {
				at = held.writer.position
			}
			if held.node != nil {
				value = held.node.value
			}
			if err := r.call.Delivered(value, rank, chunk); err != nil {
				return r.fault(at, "%v", err)
			}
			r.outputs = append(r.outputs, output{held.node, chunk})
			if r.Collective == plan.AllReduce && r.differing == nil && !value.SameBits(r.outputs[chunk].node.value) {
				r.differing = r.fault(at, "output chunk %d is added up in another order than on rank 0, "+
					"so their bits may differ", chunk)
			}
		}
	}
	return nil
}

func byLowestRank(a, b *node) int { return a.value.Lowest - b.value.Lowest }

func offset(first plan.Ref, chunks int) plan.Ref {
	return plan.Ref{Place: first.Place, Index: first.Index + chunks}
}

// spell names a chunk as the file does.
func spell(ref plan.Ref) string { return fmt.Sprintf("%c[%d]", "ios"[ref.Place], ref.Index) }

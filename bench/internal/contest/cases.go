package contest

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/tools/bench"
)

// The kinds of case that are not one collective of that name.
const (
	GroupedSends = "sends" // an all-to-all, written as a group of sends and receives
	UniformGroup = "group" // a group of calls that are all alike
	MixedGroup   = "mixed" // a group of different collectives, types, operations and sizes
)

// Collectives returns the kinds of case that are one call.
func Collectives() []string {
	return []string{"allreduce", "allgather", "reducescatter", "broadcast", "reduce", "alltoall", "gather", "scatter", "sendrecv"}
}

// Case is one piece of work that a wide comparison times.
type Case struct {
	Number  int              `json:"number"`
	Kind    string           `json:"kind"`
	Ranks   int              `json:"ranks"`
	Calls   []bench.Workload `json:"-"`       // several are one group
	Buffers int              `json:"buffers"` // sets of buffers, which the repetitions use in turn
	Offset  int              `json:"offset"`  // elements between an aligned address and each buffer
	InPlace bool             `json:"in_place"`
	Memory  string           `json:"memory,omitempty"`
	Mode    string           `json:"mode,omitempty"`
}

// Bytes returns the sum of the calls' sizes.
func (c Case) Bytes() (total int) {
	for _, w := range c.Calls {
		total += w.Bytes()
	}
	return total
}

// String describes the case in one line.
func (c Case) String() string {
	w := c.Calls[0]
	work := fmt.Sprintf("%s %v", bench.CollectiveName(w.Collective), w.Type)
	if w.Collective.Reduces() {
		work += " " + w.Op.String()
	}
	switch work = fmt.Sprintf("%s %d B", work, w.Bytes()); c.Kind {
	case GroupedSends:
		work += " by sends"
	case UniformGroup:
		work = fmt.Sprintf("%d x %s", len(c.Calls), work)
	case MixedGroup:
		work = fmt.Sprintf("%d mixed calls, %d B in all", len(c.Calls), c.Bytes())
	}
	words := []string{work, fmt.Sprint(c.Ranks, " ranks"), c.Mode, c.Memory}
	if c.Buffers > 1 {
		words = append(words, fmt.Sprint(c.Buffers, " buffers"))
	}
	if c.Offset > 0 {
		words = append(words, fmt.Sprint("offset ", c.Offset))
	}
	if c.InPlace {
		words = append(words, "in place")
	}
	return strings.Join(slices.DeleteFunc(words, func(word string) bool { return word == "" }), ", ")
}

// Space is what cases are drawn from. A value that a list repeats is drawn more often.
type Space struct {
	Seed  uint64
	Cases int
	Only  []int // the numbers of the cases to keep, if not all

	Ranks             []int
	Kinds, Types, Ops []string
	Memories, Modes   []string
	GroupCalls        []int
	// Smallest and Largest bound the size of a call, and Largest also that of a group. Sizes are spread evenly over
	// the powers of two between them.
	Smallest, Largest string
	// Footprint bounds the bytes of all of a case's inputs, and so the number of its buffers.
	Footprint int
	// Plain leaves out odd sizes, offsets, calls in place and buffers in turn.
	Plain bool
}

// AddFlags adds the flags that narrow the space, with the fields' values as defaults. The caller sets Ranks and Modes.
func (s *Space) AddFlags() {
	pflag.Uint64Var(&s.Seed, "seed", s.Seed, "with --wide, what the cases are drawn from")
	pflag.IntVar(&s.Cases, "cases", s.Cases, "with --wide, how many cases to draw")
	pflag.IntSliceVar(&s.Only, "only", nil, "with --wide, run only the cases with these numbers")
	pflag.StringSliceVar(&s.Kinds, "kinds", s.Kinds, "with --wide, the kinds of case")
	pflag.StringSliceVar(&s.Types, "types", s.Types, "with --wide, the element types")
	pflag.StringSliceVar(&s.Ops, "ops", s.Ops, "with --wide, the reductions")
	pflag.StringVar(&s.Smallest, "smallest", s.Smallest, "with --wide, the smallest size")
	pflag.StringVar(&s.Largest, "largest", s.Largest, "with --wide, the largest size")
	pflag.BoolVar(&s.Plain, "plain", false, "with --wide, no odd sizes, offsets, calls in place or buffers in turn")
	if len(s.Memories) > 0 {
		pflag.StringSliceVar(&s.Memories, "memories", s.Memories, "with --wide, the kinds of memory")
	}
	if len(s.GroupCalls) > 0 {
		pflag.IntSliceVar(&s.GroupCalls, "group-calls", s.GroupCalls, "with --wide, the numbers of calls in a group")
	}
}

// Draw returns the cases, in the order of their numbers of ranks. The kinds take turns, and the sizes of each are
// spread over the whole range, so that the means of two seeds differ little.
func (s Space) Draw() ([]Case, error) {
	d, err := s.drawer()
	if err != nil {
		return nil, err
	}
	var cases []Case
	strata := (s.Cases + len(s.Kinds) - 1) / len(s.Kinds)
	for number := range s.Cases {
		c := d.draw(s.Kinds[number%len(s.Kinds)], (float64(number/len(s.Kinds))+d.Float64())/float64(strata))
		if c.Number = number; len(s.Only) == 0 || slices.Contains(s.Only, number) {
			cases = append(cases, c)
		}
	}
	if len(cases) == 0 {
		return nil, errors.New("no case is left: give --cases of 1 or more, and numbers below it in --only")
	}
	slices.SortStableFunc(cases, func(a, b Case) int { return a.Ranks - b.Ranks })
	return cases, nil
}

type drawer struct {
	Space
	*rand.Rand
	types             []reduce.Type
	ops               []reduce.Op
	smallest, largest int
}

func (s Space) drawer() (*drawer, error) {
	d := &drawer{Space: s, Rand: rand.New(rand.NewPCG(s.Seed, 0))}
	var errs [5]error
	d.types, errs[0] = parseEach(s.Types, reduce.ParseType)
	d.ops, errs[1] = parseEach(s.Ops, reduce.ParseOp)
	d.smallest, errs[2] = bench.ParseSize(s.Smallest)
	d.largest, errs[3] = bench.ParseSize(s.Largest)
	_, errs[4] = parseEach(s.Kinds, func(kind string) (string, error) {
		known := Collectives()
		if len(s.GroupCalls) > 0 {
			known = append(known, GroupedSends, UniformGroup, MixedGroup)
		}
		if !slices.Contains(known, kind) {
			return "", fmt.Errorf("--kinds %s is none of %s", kind, strings.Join(known, ", "))
		}
		return kind, nil
	})
	switch err := errors.Join(errs[:]...); {
	case err != nil:
		return nil, err
	case min(len(s.Kinds), len(s.Types), len(s.Ops), len(s.Ranks)) == 0:
		return nil, errors.New("--kinds, --types, --ops and --ranks each need a value")
	case d.smallest < 1 || d.smallest > d.largest:
		return nil, errors.New("--smallest must be from 1 to --largest")
	case len(s.GroupCalls) > 0 && slices.Min(s.GroupCalls) < 1:
		return nil, errors.New("--group-calls must be at least 1")
	}
	return d, nil
}

func parseEach[T any](names []string, parse func(string) (T, error)) ([]T, error) {
	values := make([]T, len(names))
	for i, name := range names {
		var err error
		if values[i], err = parse(name); err != nil {
			return nil, err
		}
	}
	return values, nil
}

func pick[T any](d *drawer, values []T) (value T) {
	if len(values) > 0 {
		value = values[d.IntN(len(values))]
	}
	return value
}

// draw makes a case whose size lies that far, from 0 to 1, along the range.
func (d *drawer) draw(kind string, along float64) Case {
	c := Case{Kind: kind, Ranks: pick(d, d.Ranks), Buffers: 1, Memory: pick(d, d.Memories), Mode: pick(d, d.Modes)}
	// These are the collectives that programs put in groups.
	grouped := []plan.Collective{plan.AllReduce, plan.AllReduce, plan.AllGather, plan.ReduceScatter, plan.Broadcast, plan.Reduce}
	switch kind {
	case GroupedSends:
		c.Calls = append(c.Calls, d.call(plan.AllToAll, c.Ranks, along, 1))
	case UniformGroup:
		calls, collective := pick(d, d.GroupCalls), pick(d, grouped)
		if d.Plain {
			collective = plan.AllReduce
		}
		c.Calls = slices.Repeat([]bench.Workload{d.call(collective, c.Ranks, along, calls)}, calls)
	case MixedGroup:
		c.Calls = make([]bench.Workload, pick(d, d.GroupCalls))
		for i := range c.Calls {
			c.Calls[i] = d.call(pick(d, grouped), c.Ranks, along*d.Float64(), len(c.Calls))
		}
	default:
		collective, _ := bench.ParseCollective(kind)
		c.Calls = append(c.Calls, d.call(collective, c.Ranks, along, 1))
	}
	if !d.Plain {
		c.Buffers = max(1, min(pick(d, []int{1, 1, 4, 16}), d.Footprint/c.Bytes()))
		c.Offset = pick(d, []int{0, 0, 0, 0, 0, 0, 1, 3})
		c.InPlace = d.IntN(3) == 0 && c.Calls[0].WorksInPlace() && c.Calls[0].Collective != plan.AllToAll
	}
	return c
}

// call draws one of so many calls of a case. A third have an arbitrary count, and the others a round one.
func (d *drawer) call(collective plan.Collective, ranks int, along float64, calls int) bench.Workload {
	w := bench.Workload{Collective: collective, Type: pick(d, d.types), Ranks: ranks}
	if collective.Reduces() {
		// Libraries may round an average's terms or their sum, so only a division by a power of two has one right result.
		if w.Op = pick(d, d.ops); w.Op == reduce.Avg && (!w.Type.IsFloat() || ranks&(ranks-1) != 0) {
			w.Op = reduce.Sum
		}
	}
	if collective != bench.SendRecv && collective.Rooted() {
		w.Root = d.IntN(ranks)
	}
	largest := max(d.smallest, d.largest/calls)
	w = w.Sized(int(math.Round(float64(d.smallest) * math.Pow(float64(largest)/float64(d.smallest), along))))
	const round = 64
	if odd := d.IntN(3) == 0 && !d.Plain; !odd && w.Count > round {
		w.Count -= w.Count % round
	}
	w.Count = max(1, w.Count)
	return w
}

package bench

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// Registration says what Shoal knows of the buffers. The numbers of the next three types are nccl-tests'.
type Registration int

// The kinds of buffers.
const (
	Ordinary   Registration = iota
	Registered              // ordinary device memory, then Comm.Register
	Allocated               // from Comm.Alloc
)

// Blocking says what follows each timed call.
type Blocking int

// The blocking modes.
const (
	NonBlocking Blocking = iota
	WaitAndBarrier
	WaitOnly
	WaitAndUntimedBarrier
)

// Average says whose time counts.
type Average int

// The ways to combine the ranks' times.
const (
	RankZero Average = iota
	Mean
	Fastest
	Slowest
)

// EveryRoot as Options.Root measures each rank as the root.
const EveryRoot = -1

const (
	maxSizes      = 100_000
	maxLocalRanks = 64
)

// Options describes a sweep. Errors name the fields by their flags.
type Options struct {
	Collective plan.Collective
	Types      []reduce.Type
	Ops        []reduce.Op
	Root       int

	MinBytes, MaxBytes int
	StepBytes          int
	StepFactor         int // used instead of StepBytes if above 1

	Iterations, Warmups, Checks int
	GroupSize                   int
	GraphLaunches               int
	Misalignment                int // in elements
	Registration                Registration
	Blocking                    Blocking
	Average                     Average
	// Median times the iterations several times, unless they are long, and takes the middle result.
	Median bool

	OnGPU     bool
	Touch     bool
	Algorithm plan.Algorithm
	Protocol  plan.Protocol
	// Compression applies at every size. Zero leaves it to the settings.
	Compression shoal.Compression
}

// Validate says what to change if the sweep cannot run on that many ranks, of which the caller
// knows localRanks to be on this host.
func (o *Options) Validate(ranks, localRanks int) error {
	for _, flag := range []struct {
		name             string
		value, low, high int
	}{
		{"--ranks", localRanks, 1, maxLocalRanks},
		{"--root", o.Root, EveryRoot, ranks - 1},
		{"--stepfactor", o.StepFactor, 1, 1 << 12},
		{"--iters", o.Iterations, 1, 1 << 30},
		{"--warmup_iters", o.Warmups, 0, 1 << 30},
		{"--check", o.Checks, 0, 1 << 20},
		{"--agg_iters", o.GroupSize, 1, 1 << 10},
		{"--cudagraph", o.GraphLaunches, 0, 1 << 30},
		{"--unalign", o.Misalignment, 0, 1 << 20},
		{"--local_register", int(o.Registration), 0, int(Allocated)},
		{"--blocking", int(o.Blocking), 0, int(WaitAndUntimedBarrier)},
		{"--average", int(o.Average), 0, int(Slowest)},
	} {
		if flag.value < flag.low || flag.value > flag.high {
			return fmt.Errorf("%s is %d: give a number from %d to %d", flag.name, flag.value, flag.low, flag.high)
		}
	}
	switch {
	case o.MinBytes > o.MaxBytes:
		return fmt.Errorf("--minbytes (%d) is above --maxbytes (%d): swap them", o.MinBytes, o.MaxBytes)
	case o.StepFactor == 1 && (o.MaxBytes-o.MinBytes)/max(o.StepBytes, 1) > maxSizes:
		return fmt.Errorf("the sweep has more than %d sizes: raise --stepbytes, or give --stepfactor 2", maxSizes)
	case o.GraphLaunches > 0 && !o.OnGPU:
		return errors.New("--cudagraph replays GPU work: add --device gpu")
	case o.GraphLaunches > 0 && o.Blocking != NonBlocking:
		return errors.New("a graph cannot wait between its calls: drop --blocking or --cudagraph")
	case o.Touch && o.OnGPU:
		return errors.New("--touch works on host memory: drop it, or use --device cpu")
	case len(o.reductions()) == 0:
		return errors.New("and, or and xor apply to integers: add --datatype int32")
	case o.Compression > shoal.CompressOff && !slices.ContainsFunc(o.reductions(), Workload.compressible):
		return errors.New("--compress applies to allreduce, allgather, reducescatter and alltoall, on float32, bfloat16 " +
			"and float16, with sum or avg: drop it, or choose among those")
	case len(o.workloads(ranks)) == 0:
		return fmt.Errorf("%d bytes are less than an element for each part: raise --maxbytes", o.MaxBytes)
	case o.OnGPU:
		_, _, err := findGPUs()
		return err
	}
	return o.fitsInMemory(localRanks)
}

func (w Workload) compressible() bool {
	return (&call.Shape{Collective: w.Collective, Type: w.Type, Op: w.Op}).Compressible()
}

// fitsInMemory refuses what would end in the kernel's or the runtime's out-of-memory killer.
func (o *Options) fitsInMemory(ranks int) error {
	var system unix.Sysinfo_t
	if err := unix.Sysinfo(&system); err != nil {
		return err
	}
	const gib = 1 << 30
	have := float64(system.Totalram) * float64(system.Unit) / gib
	if need := 2 * float64(o.MaxBytes) * float64(o.GroupSize*ranks) / gib; need > have {
		return fmt.Errorf("the buffers need %.1f GiB and this host has %.1f GiB: lower --maxbytes", need, have)
	}
	return nil
}

// reductions returns a workload for each pair of a type and an operation that applies to it.
func (o *Options) reductions() (all []Workload) {
	ops := o.Ops
	if !o.Collective.Reduces() {
		ops = []reduce.Op{reduce.Sum}
	}
	for _, t := range o.Types {
		for _, op := range ops {
			if op.AppliesTo(t) {
				all = append(all, Workload{Collective: o.Collective, Type: t, Op: op})
			}
		}
	}
	return all
}

// workloads lists the rows of the sweep. Sizes that round to no elements, or to the row before, are left out.
func (o *Options) workloads(ranks int) (all []Workload) {
	for _, w := range o.reductions() {
		w.Ranks = ranks
		for w.Root = range ranks {
			wanted := w.Root == o.Root || o.Root == EveryRoot
			if !o.Collective.Rooted() {
				wanted = w.Root == 0
			}
			for bytes := o.MinBytes; wanted && bytes <= o.MaxBytes; bytes = o.sizeAfter(bytes) {
				if sized := w.Sized(bytes); sized.Count > 0 || bytes == 0 {
					all = append(all, sized)
				}
			}
		}
	}
	return slices.Compact(all)
}

func (o *Options) sizeAfter(bytes int) int {
	if o.StepFactor > 1 {
		return max(1, bytes*o.StepFactor)
	}
	return bytes + max(1, o.StepBytes)
}

package main

import (
	"errors"
	"fmt"
	"strconv"

	"github.com/spf13/pflag"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/tools/bench"
)

// benchFlags has nccl-tests' names for whatever nccl-tests has too.
type benchFlags struct {
	bench.Options
	ranks int
	json  bool

	set                                  *pflag.FlagSet
	minBytes, maxBytes, stepBytes        string
	types, ops, root                     string
	device, algorithm, protocol, binding string
	compression                          string
}

func (f *benchFlags) declare(set *pflag.FlagSet) {
	f.set, set.SortFlags = set, false
	set.IntVar(&f.ranks, "ranks", 2, "processes to start, unless a launcher started this one")
	set.StringVar(&f.device, "device", "cpu", "where the buffers are: cpu or gpu")
	set.StringVar(&f.algorithm, "algo", "auto", "algorithm: auto, dda-flat, dda-tree, ring, tree, pat or rail")
	set.StringVar(&f.protocol, "proto", "auto", "protocol: auto, ll, ll128 or simple")
	set.StringVar(&f.compression, "compress", "", "send in low precision, and report the error: off, fp8, int8, int6, int4 or auto (default as the settings say)")
	set.BoolVar(&f.Touch, "touch", false, "write the input before each timed call and read the output after it")
	set.StringVar(&f.binding, "bind", "", "pin each rank to a core: core or none (default core on cpu, none on gpu)")
	set.BoolVar(&f.json, "json", false, "print JSON instead of the table")

	set.StringVarP(&f.minBytes, "minbytes", "b", "8", "smallest `size`, such as 8, 16K or 4M")
	set.StringVarP(&f.maxBytes, "maxbytes", "e", "32M", "largest `size`")
	set.IntVarP(&f.StepFactor, "stepfactor", "f", 2, "factor between sizes")
	set.StringVarP(&f.stepBytes, "stepbytes", "i", "1M", "`size` to add between sizes, instead of a factor")
	set.IntVarP(&f.Iterations, "iters", "n", 20, "timed iterations; on cpu, unless this is given, the median of up to 9 runs of them counts")
	set.IntVarP(&f.Warmups, "warmup_iters", "w", 5, "untimed iterations before them")
	set.IntVarP(&f.GroupSize, "agg_iters", "m", 1, "calls per iteration, run as one group")
	set.IntVarP(&f.Checks, "check", "c", 1, "rounds that check every element; 0 for none")
	set.StringVarP(&f.ops, "op", "o", "sum", "sum, prod, max, min, avg, and, or, xor, or all")
	set.StringVarP(&f.types, "datatype", "d", "float32", "element type, such as int8, bfloat16 or f8e4m3, or all")
	set.StringVarP(&f.root, "root", "r", "0", "root `rank`, or all")
	set.IntVarP(&f.GraphLaunches, "cudagraph", "G", 0, "capture the iterations in a graph and replay it this many times")
	set.IntVarP(&f.Misalignment, "unalign", "u", 0, "shift the buffers by this many elements")
	set.IntVarP((*int)(&f.Registration), "local_register", "R", 0, "buffers: 0 ordinary, 1 registered, 2 allocated by Shoal")
	set.IntVarP((*int)(&f.Blocking), "blocking", "z", 0, "after each call: 0 nothing, 1 wait and barrier, 2 wait, 3 as 1 with the barrier untimed")
	set.IntVarP((*int)(&f.Average), "average", "a", int(bench.Mean), "time to report: 0 rank 0's, 1 the mean, 2 the least, 3 the most")
}

// parse fills the Options that flags give as text, and returns the first fault.
func (f *benchFlags) parse(args []string) (err error) {
	if len(args) > 0 {
		if f.Collective, err = bench.ParseCollective(args[0]); err != nil {
			return err
		}
	}
	for _, err := range []error{
		parseFlag("minbytes", f.minBytes, &f.MinBytes, bench.ParseSize),
		parseFlag("maxbytes", f.maxBytes, &f.MaxBytes, bench.ParseSize),
		parseFlag("stepbytes", f.stepBytes, &f.StepBytes, bench.ParseSize),
		parseFlag("datatype", f.types, &f.Types, oneOrAll(reduce.ParseType, reduce.NumTypes)),
		parseFlag("op", f.ops, &f.Ops, oneOrAll(reduce.ParseOp, reduce.NumOps)),
		parseFlag("root", f.root, &f.Root, parseRoot),
		parseFlag("device", f.device, &f.OnGPU, parseDevice),
		parseFlag("algo", f.algorithm, &f.Algorithm, plan.ParseAlgorithm),
		parseFlag("proto", f.protocol, &f.Protocol, plan.ParseProtocol),
		parseFlag("compress", f.compression, &f.Compression, parseCompression),
	} {
		if err != nil {
			return err
		}
	}
	f.Median = !f.OnGPU && !f.set.Changed("iters")
	// A default gives way to the flag that contradicts it.
	if !f.set.Changed("maxbytes") {
		f.MaxBytes = max(f.MaxBytes, f.MinBytes)
	}
	if !f.set.Changed("minbytes") {
		f.MinBytes = min(f.MinBytes, f.MaxBytes)
	}
	if f.set.Changed("stepbytes") && !f.set.Changed("stepfactor") {
		f.StepFactor = 1
	}
	return nil
}

func (f *benchFlags) bind() (bool, error) {
	if f.binding == "" {
		return !f.OnGPU, nil
	}
	return parseBind(f.binding)
}

func parseFlag[T any](name, text string, value *T, parse func(string) (T, error)) (err error) {
	if *value, err = parse(text); err != nil {
		return fmt.Errorf("--%s: %w", name, err)
	}
	return nil
}

func oneOrAll[T ~uint8](parse func(string) (T, error), count T) func(string) ([]T, error) {
	return func(text string) (values []T, err error) {
		if text != "all" {
			value, err := parse(text)
			return []T{value}, err
		}
		for value := range uint8(count) {
			values = append(values, T(value))
		}
		return values, nil
	}
}

func parseRoot(text string) (int, error) {
	if text == "all" {
		return bench.EveryRoot, nil
	}
	root, err := strconv.Atoi(text)
	if err != nil {
		return 0, errors.New("give a rank, or all")
	}
	return root, nil
}

func parseCompression(text string) (shoal.Compression, error) {
	if text == "" {
		return 0, nil
	}
	mode, err := config.ParseCompression(text)
	return shoal.Compression(mode), err
}

func parseDevice(text string) (onGPU bool, err error) {
	if text != "cpu" && text != "gpu" {
		return false, fmt.Errorf("unknown device %q: use cpu or gpu", text)
	}
	return text == "gpu", nil
}

package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/tools/bench"
	"github.com/shoal/shoal/internal/tools/benchlog"
	"github.com/shoal/shoal/internal/tools/curves"
	"github.com/shoal/shoal/internal/tools/measure"
	"github.com/shoal/shoal/internal/topo"
	"github.com/shoal/shoal/internal/tune/rules"
)

// The default tolerances, in percent. Measured rules get less, because their times are estimates.
const (
	fromTolerance      = 5
	measuringTolerance = 4
	verifyTolerance    = 10
)

type tuneFlags struct {
	measure.Options
	collectives           []plan.Collective
	from                  []string
	verify, output, chart string
	machine, chartFormat  string
	ranks, nodes          int
	tolerance             float64 // percent
	json                  bool

	set                                  *pflag.FlagSet
	minBytes, maxBytes, datatype, device string
}

func (f *tuneFlags) declare(set *pflag.FlagSet) {
	f.set, set.SortFlags = set, false
	set.StringVarP(&f.output, "output", "o", "tuned.conf", "`file` for the rules; one that exists is kept as FILE.bak")
	set.StringVar(&f.chart, "chart", "", "`file` for the chart, ending in .svg, .png or .pdf, or none (default: the output's name with .svg)")
	set.StringArrayVar(&f.from, "from", nil, "take the times from this `file` and those after it")
	set.StringVar(&f.verify, "verify", "", "write no rules, but check those in this `file`")
	set.StringVar(&f.machine, "machine", "", "predict the times for a built-in host of 8 GPUs: "+topo.BuiltInNames())
	set.Float64Var(&f.tolerance, "tolerance", 0, fmt.Sprintf("`percent` that a choice may lose to the best (default %d; %d with --from; %d with --verify)",
		measuringTolerance, fromTolerance, verifyTolerance))
	set.BoolVar(&f.json, "json", false, "print JSON instead of the table")

	set.IntVar(&f.ranks, "ranks", 2, "processes to start, unless a launcher started this one; with --from, the ranks of files that do not say")
	set.IntVar(&f.nodes, "nodes", 0, "with --from, the hosts of files that do not say; with --machine, the hosts to predict for")
	set.StringVar(&f.device, "device", "cpu", "where the buffers are: cpu or gpu")
	set.StringVarP(&f.minBytes, "minbytes", "b", "8", "smallest `size`, such as 8, 16K or 4M")
	set.StringVarP(&f.maxBytes, "maxbytes", "e", "32M", "largest `size`")
	set.IntVarP(&f.StepFactor, "stepfactor", "f", 2, "factor between sizes")
	set.StringVarP(&f.datatype, "datatype", "d", "float32", "element type")
	set.IntVar(&f.Rounds, "rounds", 11, "times that each close candidate is timed; more follow where noise leaves a doubt")
	set.BoolVar(&f.Touch, "touch", false, "write the input before each timed call and read the output after it")
}

func (f *tuneFlags) parse(args []string) error {
	for _, arg := range args {
		switch c, err := plan.ParseCollective(arg); {
		case err != nil && len(f.from) > 0: // as a shell expands --from *.log
			f.from = append(f.from, arg)
		case err != nil || !slices.Contains(rules.NCCLCollectives, c):
			return fmt.Errorf("cannot tune %q: name allreduce, allgather, reducescatter, broadcast or reduce, or give files after --from", arg)
		case !slices.Contains(f.collectives, c):
			f.collectives = append(f.collectives, c)
		}
	}
	tolerance, mode, foreign := measuringTolerance, "without --from or --machine", []string{"nodes"}
	if len(f.from) > 0 {
		tolerance, mode = fromTolerance, "with --from"
		foreign = []string{"machine", "verify", "device", "minbytes", "maxbytes", "stepfactor", "datatype", "rounds", "touch"}
	} else if f.machine = strings.ToLower(f.machine); f.machine != "" {
		mode, foreign = "with --machine", []string{"verify", "ranks", "device", "datatype", "rounds", "touch"}
	} else if f.Automatic = f.set.Changed("verify"); f.Automatic {
		tolerance, mode, foreign = verifyTolerance, "with --verify", []string{"nodes", "output"}
	}
	if !f.set.Changed("tolerance") {
		f.tolerance = float64(tolerance)
	}
	if f.chart == "" && !f.Automatic {
		f.chart = strings.TrimSuffix(f.output, filepath.Ext(f.output)) + ".svg"
	} else if f.chart == "none" {
		f.chart = ""
	}
	var badChart error
	f.chartFormat, badChart = chartFormat(f.chart)
	switch i := slices.IndexFunc(foreign, f.set.Changed); {
	case i >= 0:
		return fmt.Errorf("--%s has no effect %s: drop it", foreign[i], mode)
	case !(f.tolerance >= 0 && f.tolerance <= 1000):
		return errors.New("--tolerance is a percentage: give a number from 0 to 1000")
	case f.ranks < 2 || f.nodes < 0:
		return errors.New("there is nothing to choose for so few: give --ranks of 2 or more, and --nodes of 1 or more")
	case f.chart != "" && badChart != nil:
		return fmt.Errorf("%w, or write none", badChart)
	case len(f.from) > 0 && len(f.collectives) > 1:
		return errors.New("with --from, name one collective or none")
	case len(f.from) > 0:
		return nil
	}
	return f.parseMeasuring()
}

func (f *tuneFlags) parseMeasuring() error {
	if len(f.collectives) == 0 {
		f.collectives = []plan.Collective{plan.AllReduce}
	}
	for _, err := range []error{
		parseFlag("minbytes", f.minBytes, &f.MinBytes, bench.ParseSize),
		parseFlag("maxbytes", f.maxBytes, &f.MaxBytes, bench.ParseSize),
		parseFlag("datatype", f.datatype, &f.Type, reduce.ParseType),
		parseFlag("device", f.device, &f.OnGPU, parseDevice),
	} {
		if err != nil {
			return err
		}
	}
	if !f.set.Changed("maxbytes") {
		f.MaxBytes = max(f.MaxBytes, f.MinBytes)
	}
	switch {
	case f.StepFactor < 2:
		return errors.New("--stepfactor must be 2 or more")
	case f.Rounds < 1 || f.Rounds > 1000:
		return fmt.Errorf("--rounds is %d: give a number from 1 to 1000", f.Rounds)
	case f.Automatic:
		_, err := rules.Read(f.verify)
		return err
	}
	return nil
}

// validate applies the limits of shoal bench.
func (f *tuneFlags) validate(ranks, localRanks int) error {
	if ranks < 2 {
		return errors.New("there is nothing to choose for one rank: start 2 or more")
	}
	for _, c := range f.collectives {
		sweep := bench.Options{
			Collective: c, Types: []reduce.Type{f.Type}, Ops: []reduce.Op{reduce.Sum}, Iterations: 1, GroupSize: 1,
			MinBytes: f.MinBytes, MaxBytes: f.MaxBytes, StepFactor: f.StepFactor, OnGPU: f.OnGPU, Touch: f.Touch,
		}
		if err := sweep.Validate(ranks, localRanks); err != nil {
			return err
		}
	}
	return nil
}

func (f *tuneFlags) given() curves.Given {
	given := curves.Given{Collective: benchlog.Unknown, Nodes: f.nodes}
	if len(f.collectives) > 0 {
		given.Collective = f.collectives[0]
	}
	if f.set.Changed("ranks") {
		given.Ranks = f.ranks
	}
	return given
}

// checkOutputs refuses, before the long part, to write where that would fail or destroy an input.
func (f *tuneFlags) checkOutputs() error {
	paths := []string{f.output, f.chart}
	if f.Automatic {
		paths[0] = ""
	} else if f.output == "" || filepath.Clean(f.output) == filepath.Clean(f.chart) {
		return errors.New("give --output a name of its own, such as tuned.conf")
	}
	for _, path := range slices.DeleteFunc(paths, func(path string) bool { return path == "" }) {
		info, err := os.Stat(path)
		if err == nil && !info.Mode().IsRegular() {
			return fmt.Errorf("%s is not a plain file: give another name", path)
		}
		if err == nil && path == f.output && info.Size() > rules.MaxFileBytes {
			return fmt.Errorf("%s is too large for a rule file, so no copy of it would be kept: give another name", path)
		}
		for _, input := range append([]string{f.verify}, f.from...) {
			if other, err := os.Stat(input); err == nil && os.SameFile(info, other) {
				return fmt.Errorf("%s is an input: write to another file", path)
			}
		}
		if err := unix.Access(filepath.Dir(path), unix.W_OK); err != nil {
			return fmt.Errorf("cannot write %s: %w; choose another folder", path, err)
		}
	}
	return nil
}

package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/spf13/cobra"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/msccl"
	"github.com/shoal/shoal/internal/textfile"
	"github.com/shoal/shoal/internal/tools/sim"
)

type simFlags struct {
	machineFlags
	hardware              sim.Hardware
	hosts, gpus, channels int
	cpx, blind, asJSON    bool
	engine                bool
	blockGBps             float64
	algorithm, protocol   string
	chart                 string
	bytes, fit            []string
	calibrate, compare    []string
}

func newSimCommand() *cobra.Command {
	var f simFlags
	cmd := &cobra.Command{
		Use:   "sim [COLLECTIVE|FILE]",
		Short: "Predict how long a plan takes on a topology",
		Long: "Prices the built-in plans of a collective, or an MSCCL file, on any number of equal hosts. Messages queue for " +
			"the links that they share. The output is a prediction.",
		Example: `  shoal sim --machine mi300x --hosts 4 --chart prediction.svg
  shoal sim allreduce --file node.xml --hosts 128 --calibrate one-host.log
  shoal sim --file node.xml --calibrate one-host.log --compare two-hosts.log
  shoal sim allreduce --file node.xml --hosts 4 --engine
  shoal sim allreduce-8.xml --file node.xml --bytes 1M,64M`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			report, err := f.simulate(cmd, append(args, plan.AllReduce.String())[0])
			if err != nil {
				return err
			}
			if err := printPlanReport(cmd, report, f.asJSON); err != nil || f.chart == "" {
				return err
			}
			return drawSimulation(f.chart, report)
		},
	}
	f.addTo(cmd)
	set := cmd.Flags()
	set.IntVar(&f.hosts, "hosts", 1, "number of hosts")
	set.IntVar(&f.gpus, "gpus", 0, "ranks on each host, which take its first GPUs (default all)")
	set.BoolVar(&f.cpx, "cpx", false, "divide the topology's GPUs as CPX mode does")
	set.Float64Var(&f.hardware.NICGBps, "nic-gbps", 0, "replace the NICs with one for each GPU package, of so many gigabytes a second")
	set.Float64Var(&f.hardware.RankGBps, "rank-gbps", 0, "the most gigabytes a second that a rank can send (default no limit)")
	set.StringVar(&f.algorithm, "algo", "all", builtInAlgorithms()+" or all")
	set.StringVar(&f.protocol, "proto", "auto", "ll, ll128, simple, or auto for the quickest")
	set.IntVar(&f.channels, "channels", sim.DefaultChannels, "number of channels of a ring")
	set.BoolVar(&f.blind, "ignore-placement", false, "build plans as if a host's GPUs were all equally near")
	set.StringSliceVar(&f.bytes, "bytes", []string{"1K", "16K", "256K", "4M", "64M", "1G"}, "sizes of the larger buffer")
	set.StringArrayVar(&f.calibrate, "calibrate", nil, "fit the figures to a benchmark's `LOG`; give one of one host, one of several, or both")
	set.StringSliceVar(&f.fit, "fit", []string{"1K", "16M", "1G"}, "calibrate on the rows nearest these sizes")
	set.StringArrayVar(&f.compare, "compare", nil, "show the errors on a `LOG`, without fitting to it; with --engine, show its times")
	set.BoolVar(&f.engine, "engine", false, "run Shoal's GPU engine, with its own choices, blocks and queues")
	set.Float64Var(&f.blockGBps, "block-gbps", 0, "with --engine, the gigabytes a second that a block sends (default the cost model's)")
	set.StringVar(&f.chart, "chart", "", "also draw the prediction in this `file`, ending in .svg, .png or .pdf")
	set.BoolVar(&f.asJSON, "json", false, "print JSON")
	return cmd
}

func (f *simFlags) simulate(cmd *cobra.Command, subject string) (fmt.Stringer, error) {
	var sizes []int
	var protocol plan.Protocol
	collective, file, err := parseSubject(subject)
	if err := errors.Join(err, parseSizes("bytes", f.bytes, &sizes), parseFlag("proto", f.protocol, &protocol, plan.ParseProtocol)); err != nil {
		return nil, err
	}
	if _, err := chartFormat(f.chart); f.chart != "" && err != nil {
		return nil, err
	}
	if err := f.checkModes(cmd, file != nil); err != nil {
		return nil, err
	}
	cluster, err := f.cluster()
	if err != nil {
		return nil, err
	}
	if f.engine {
		var algorithm plan.Algorithm
		if f.algorithm != "all" {
			if err := parseFlag("algo", f.algorithm, &algorithm, plan.ParseAlgorithm); err != nil {
				return nil, err
			}
		}
		report, err := cluster.PredictEngine(collective, algorithm, f.blockGBps, sizes)
		for _, log := range f.compare {
			if err == nil {
				err = report.Compare(log)
			}
		}
		return report, err
	}
	report, err := f.calibrated(cluster, collective)
	if err != nil {
		return nil, err
	}
	if file == nil {
		return report, f.addBuiltIn(report, cluster, collective, protocol, sizes)
	}
	profile, err := cluster.ProfileOf(file.Plan)
	if err == nil {
		report.Add(file.Name, profile, cmp.Or(protocol, file.Protocol), sizes)
	}
	return report, err
}

func (f *simFlags) checkModes(cmd *cobra.Command, isFile bool) error {
	for _, mode := range []struct {
		applies bool
		name    string
		without []string
	}{
		{isFile, "to an MSCCL file", []string{"algo", "channels", "ignore-placement", "engine"}},
		{f.engine, "with --engine", []string{"proto", "channels", "ignore-placement", "calibrate", "fit"}},
		{!f.engine, "without --engine", []string{"block-gbps"}},
	} {
		if i := slices.IndexFunc(mode.without, cmd.Flags().Changed); i >= 0 && mode.applies {
			return fmt.Errorf("--%s does not apply %s: leave it out", mode.without[i], mode.name)
		}
	}
	return nil
}

// parseSubject returns a file only if the subject names no collective.
func parseSubject(subject string) (plan.Collective, *msccl.Algorithm, error) {
	collective, notCollective := plan.ParseCollective(subject)
	if notCollective == nil {
		return collective, nil, nil
	}
	file, err := msccl.Open(subject)
	if errors.Is(err, fs.ErrNotExist) {
		return 0, nil, fmt.Errorf("no such file, and %w", notCollective)
	} else if err != nil {
		return 0, nil, err
	}
	return file.Plan.Collective, file, nil
}

func parseSizes(flag string, texts []string, sizes *[]int) error {
	*sizes = make([]int, len(texts))
	for i, text := range texts {
		if err := parseFlag(flag, text, &(*sizes)[i], textfile.ParseSize); err != nil {
			return err
		}
	}
	if len(texts) == 0 || slices.Min(*sizes) < 1 {
		return fmt.Errorf("--%s: give sizes above zero, such as 1K,16M", flag)
	}
	return nil
}

func (f *simFlags) cluster() (_ *sim.Cluster, err error) {
	hosts, _, err := f.read()
	if err != nil {
		return nil, err
	}
	h := f.hardware
	h.Machine = hosts[0].Machine
	if f.cpx {
		if h.Machine, err = h.Machine.AsCPX(); err != nil {
			return nil, fmt.Errorf("--cpx: %w", err)
		}
	}
	return sim.NewCluster(h, f.hosts, cmp.Or(f.gpus, len(h.Machine.GPUs)))
}

func (f *simFlags) calibrated(cluster *sim.Cluster, collective plan.Collective) (*sim.Report, error) {
	var sizes []int
	if err := parseSizes("fit", f.fit, &sizes); err != nil {
		return nil, err
	}
	var logs []*sim.Log
	for _, path := range slices.Concat(f.calibrate, f.compare) {
		log, err := cluster.ReadLog(path, collective)
		if err != nil {
			return nil, err
		}
		logs = append(logs, log)
	}
	fitted, others := logs[:len(f.calibrate)], logs[len(f.calibrate):]
	figures, err := sim.Calibrate(fitted, sizes)
	if err != nil {
		return nil, err
	}
	return sim.NewReport(cluster, collective, figures, fitted, others), nil
}

func (f *simFlags) addBuiltIn(report *sim.Report, cluster *sim.Cluster, c plan.Collective, protocol plan.Protocol, sizes []int) error {
	var algorithms []plan.Algorithm
	if err := parseFlag("algo", f.algorithm, &algorithms, oneOrAll(plan.ParseAlgorithm, plan.NumAlgorithms)); err != nil {
		return err
	}
	if len(algorithms) > 1 {
		algorithms = sim.Algorithms(c)
	}
	for _, algorithm := range algorithms {
		spec := cluster.Spec(c, algorithm, f.channels)
		if f.blind {
			spec.Placement = nil
		}
		profile, err := cluster.Profile(spec)
		if err != nil {
			return err
		}
		report.Add(algorithm.String(), profile, protocol, sizes)
	}
	return nil
}

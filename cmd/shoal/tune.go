package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/shoal/shoal/internal/tools/bench"
	"github.com/shoal/shoal/internal/tools/benchlog"
	"github.com/shoal/shoal/internal/tools/curves"
	"github.com/shoal/shoal/internal/tools/launch"
	"github.com/shoal/shoal/internal/tools/measure"
	"github.com/shoal/shoal/internal/tools/sim"
	"github.com/shoal/shoal/internal/topo"
)

func newTuneCommand() *cobra.Command {
	var flags tuneFlags
	cmd := &cobra.Command{
		Use:   "tune [COLLECTIVE...]",
		Short: "Find the fastest algorithm and protocol for each size, and write rules",
		Long: `Time every algorithm and protocol over a range of sizes, and write rules and a chart.

COLLECTIVE is allreduce (the default), allgather, reducescatter, broadcast or reduce.
NCCL_TUNER_CONFIG_FILE gives the rules to Shoal.

With --from, the times come from logs of nccl-tests, rccl-tests or shoal bench, or from a table with
a header such as bytes,tree_ll_us,ring_simple_us. Such rules also serve NCCL and RCCL, through
libnccl-tuner-shoal.so.

With --machine, the times are the simulator's predictions for a built-in machine.

With --verify, selection under a rule file is timed against every forced choice. The status is 1 if
it loses more than the tolerance at any size.`,
		Example: `  shoal tune allreduce allgather --ranks 8 --device gpu -e 1G
  shoal tune --verify tuned.conf --ranks 8 --device gpu -e 1G
  shoal tune --from tree_ll.log ring_ll128.log ring_simple.log
  shoal tune --machine mi300x -e 1G`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := flags.parse(args); err != nil {
				return err
			}
			if len(flags.from) > 0 {
				return tuneFromFiles(cmd, &flags)
			}
			if flags.machine != "" {
				return tuneByPredicting(cmd, &flags)
			}
			return tuneByMeasuring(cmd, &flags)
		},
	}
	flags.declare(cmd.Flags())
	return cmd
}

func tuneFromFiles(cmd *cobra.Command, flags *tuneFlags) error {
	var runs []benchlog.Run
	for _, path := range flags.from {
		read, err := benchlog.Read(path)
		if err != nil {
			return err
		}
		runs = append(runs, read...)
	}
	sets, err := curves.FromRuns(runs, flags.given())
	if err != nil {
		return err
	}
	if err := flags.checkOutputs(); err != nil {
		return err
	}
	return reportTuning(cmd, flags, sets)
}

func tuneByPredicting(cmd *cobra.Command, flags *tuneFlags) error {
	machine, err := topo.BuiltIn(flags.machine)
	if err != nil {
		return err
	}
	cluster, err := sim.NewCluster(sim.Hardware{Machine: machine}, max(1, flags.nodes), len(machine.GPUs))
	if err := errors.Join(err, flags.checkOutputs()); err != nil {
		return err
	}
	var sets []curves.Set
	for _, c := range flags.collectives {
		var sizes []int
		for _, w := range flags.Workloads(c, cluster.Ranks()) {
			sizes = append(sizes, w.Bytes())
		}
		if len(sizes) == 0 || flags.MinBytes > flags.MaxBytes {
			return errors.New("there is no size to predict: raise --maxbytes above --minbytes, and to an element for each rank")
		}
		set, err := cluster.Curves(c, sizes)
		if err != nil {
			return err
		}
		sets = append(sets, set)
	}
	return reportTuning(cmd, flags, sets)
}

func tuneByMeasuring(cmd *cobra.Command, flags *tuneFlags) error {
	// Rules that are in force would pass for the library's own choice, and their file may not exist yet.
	if err := errors.Join(os.Unsetenv("NCCL_TUNER_CONFIG_FILE"), os.Setenv("SHOAL_TUNER_CONFIG_FILE", flags.verify),
		os.Setenv("SHOAL_TUNER_PLUGIN", "none")); err != nil {
		return err
	}
	place, err := bench.FindPlace(cmd.Context())
	switch {
	case err != nil:
		return err
	case place.Launched && flags.set.Changed("ranks") && flags.ranks != place.Size:
		return fmt.Errorf("the launcher started %d ranks, not %d: drop --ranks", place.Size, flags.ranks)
	case place.Launched:
		return tuneAsRank(cmd, flags, place)
	}
	if err := flags.validate(flags.ranks, flags.ranks); err != nil {
		return err
	}
	if err := flags.checkOutputs(); err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	return runJob(cmd, launch.Job{
		Ranks: flags.ranks, Command: append([]string{self}, os.Args[1:]...), Bind: !flags.OnGPU, Grace: launch.DefaultGrace,
	})
}

func tuneAsRank(cmd *cobra.Command, flags *tuneFlags, place bench.Place) error {
	if err := flags.validate(place.Size, 1); err != nil {
		return err
	}
	if place.Rank != 0 {
		_, err := measureAll(cmd, flags, place, func() {})
		return err
	}
	if err := flags.checkOutputs(); err != nil {
		return err
	}
	steps, names := 0, []string{}
	for _, c := range flags.collectives {
		steps, names = steps+flags.Steps(c, place.Size), append(names, c.String())
	}
	cmd.PrintErrf("Timing %s on %d ranks, in %d rounds\n", strings.Join(names, ", "), place.Size, flags.Rounds)
	progress := newProgress(cmd.ErrOrStderr(), steps)
	sets, err := measureAll(cmd, flags, place, progress.advance)
	if progress.clear(); err != nil {
		return err
	}
	return reportTuning(cmd, flags, sets)
}

func measureAll(cmd *cobra.Command, flags *tuneFlags, place bench.Place, advance func()) (sets []curves.Set, err error) {
	session, err := measure.Join(cmd.Context(), flags.Options, place.Rank)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, session.Close()) }()
	for _, c := range flags.collectives {
		set, err := session.Run(cmd.Context(), c, advance)
		if err != nil {
			return nil, err
		}
		sets = append(sets, set)
	}
	return sets, nil
}

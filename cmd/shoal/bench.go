package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/shoal/shoal/internal/tools/bench"
	"github.com/shoal/shoal/internal/tools/launch"
)

func newBenchCommand() *cobra.Command {
	var flags benchFlags
	cmd := &cobra.Command{
		Use:   "bench [COLLECTIVE]",
		Short: "Time a collective over a range of sizes, and check its results",
		Long: `Time a collective over a range of sizes, and check every element of its results.

COLLECTIVE is allreduce (the default), allgather, reducescatter, broadcast, reduce, alltoall,
gather, scatter or sendrecv. The short flags and the table are those of nccl-tests.
The status is 1 if any element is wrong.

Compressed calls get Gaussian inputs and report their relative L2 error. An element is then
wrong if it breaks the error bound.`,
		Example: `  shoal bench --ranks 4 --touch
  shoal bench allgather --device gpu -b 1K -e 512M -f 4 -d bfloat16 -G 5`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := flags.parse(args); err != nil {
				return err
			}
			place, err := bench.FindPlace(cmd.Context())
			switch {
			case err != nil:
				return err
			case !place.Launched:
				return startBench(cmd, &flags)
			case flags.set.Changed("ranks") && flags.ranks != place.Size:
				return fmt.Errorf("the launcher started %d ranks, not %d: drop --ranks", place.Size, flags.ranks)
			}
			return benchAsRank(cmd, &flags, place)
		},
	}
	flags.declare(cmd.Flags())
	return cmd
}

// startBench runs this same command line as each rank of a job.
func startBench(cmd *cobra.Command, flags *benchFlags) error {
	if err := flags.Validate(flags.ranks, flags.ranks); err != nil {
		return err
	}
	bind, err := flags.bind()
	if err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	return runJob(cmd, launch.Job{
		Ranks: flags.ranks, Command: append([]string{self}, os.Args[1:]...), Bind: bind, Grace: launch.DefaultGrace,
	})
}

func benchAsRank(cmd *cobra.Command, flags *benchFlags, place bench.Place) (err error) {
	ctx := cmd.Context()
	if err := flags.Validate(place.Size, 1); err != nil {
		return err
	}
	sweep, err := bench.Join(ctx, flags.Options, place.Rank)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, sweep.Close()) }()
	if place.Rank != 0 {
		return sweep.Run(ctx, func(bench.Row) {})
	}
	if sweep.SharesGPUWithoutMPS() {
		cmd.PrintErrln("shoal: ranks share a GPU without MPS, so they take turns and a call takes 200 µs or more; " +
			"start it with: nvidia-cuda-mps-control -d")
	}
	return reportSweep(ctx, cmd, sweep, flags.json)
}

func reportSweep(ctx context.Context, cmd *cobra.Command, sweep *bench.Sweep, asJSON bool) error {
	report := newBenchReport(sweep)
	table := benchTable{cmd.OutOrStdout(), report}
	if !asJSON {
		table.printHeader(sweep)
	}
	progress := newProgress(cmd.ErrOrStderr(), len(sweep.Workloads))
	err := sweep.Run(ctx, func(row bench.Row) {
		result := report.add(row)
		progress.clear()
		if !asJSON {
			table.printRow(result)
		}
		progress.advance()
	})
	progress.clear()
	switch {
	case err != nil:
		return err
	case asJSON:
		err = report.writeJSON(cmd.OutOrStdout())
	default:
		table.printFooter()
	}
	if report.Wrong > 0 {
		return fmt.Errorf("%d elements were wrong", report.Wrong)
	}
	return err
}

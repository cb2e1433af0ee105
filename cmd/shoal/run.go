package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/shoal/shoal/internal/tools/launch"
)

func newRunCommand() *cobra.Command {
	var (
		job       launch.Job
		bind      string
		noPrefix  bool
		nccl, mps bool
	)
	cmd := &cobra.Command{
		Use:   "run [-n N] [--nccl] [--mps] [flags] -- COMMAND [ARG...]",
		Short: "Start a program as N ranks on this host, or with Shoal in place of NCCL",
		Long: `Start a program as N ranks on this host.

Each rank gets RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR, MASTER_PORT and
SHOAL_JOB. When one fails, the others are ended and its status is returned.

With --nccl or --mps and no -n, the program is started once, without those variables.`,
		Example: "  shoal run -n 4 -- ./train book.txt\n  shoal run --nccl -- torchrun --nproc-per-node 8 train.py",
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if job.Bare = (nccl || mps) && !cmd.Flags().Changed("ranks"); job.Bare {
				job.Ranks = 1
			}
			switch {
			case job.Ranks < 1:
				return errors.New("give the number of ranks, 1 or more, as in: shoal run -n 4 -- ./program")
			case len(args) == 0:
				return errors.New("give the program to start, as in: shoal run -n 4 -- ./program")
			case job.Grace < 0:
				return errors.New("--grace must not be negative")
			}
			if job.Bind, err = parseBind(bind); err != nil {
				return err
			}
			job.Command, job.Prefix, job.Stdin = args, !noPrefix && !job.Bare, os.Stdin
			return runEquipped(cmd, job, nccl, mps)
		},
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false) // flags after the program's name are its own
	flags.IntVarP(&job.Ranks, "ranks", "n", 0, "number of processes")
	flags.BoolVar(&nccl, "nccl", false, "make the program use Shoal in place of NCCL or RCCL")
	flags.BoolVar(&mps, "mps", false, "run under a private MPS daemon, for ranks that share an NVIDIA GPU")
	flags.StringVar(&bind, "bind", "none", "pin each rank to a core: core or none")
	flags.BoolVar(&noPrefix, "no-prefix", false, "let ranks write straight to the output, without their rank")
	flags.DurationVar(&job.Grace, "grace", launch.DefaultGrace, "time from a failure to SIGTERM, and from then to SIGKILL")
	return cmd
}

// runEquipped runs a job with the drop-in libraries, an MPS daemon, both or neither.
func runEquipped(cmd *cobra.Command, job launch.Job, nccl, mps bool) (err error) {
	if nccl {
		self, failure := os.Executable()
		if failure != nil {
			return failure
		}
		var cleanup func() error
		if job.Env, cleanup, err = launch.DropIn(self); err != nil {
			return err
		}
		if cleanup != nil {
			defer func() { err = errors.Join(err, cleanup()) }()
		} else if job.Bare && !job.Bind && !mps {
			return launch.Become(job)
		}
	}
	if mps {
		daemon, failure := launch.StartMPS(cmd.Context())
		if failure != nil {
			return fmt.Errorf("%w, or leave out --mps", failure)
		}
		defer func() { err = errors.Join(err, daemon.Stop()) }()
		job.Env = append(job.Env, daemon.Env...)
	}
	return runJob(cmd, job)
}

// runJob runs a job that has the command's output and receives its signals.
func runJob(cmd *cobra.Command, job launch.Job) error {
	signals, stop := launch.CatchSignals()
	defer stop()
	job.Signals, job.Stdout, job.Stderr = signals, cmd.OutOrStdout(), cmd.ErrOrStderr()
	return launch.Run(cmd.Context(), job)
}

func parseBind(value string) (bool, error) {
	if value != "core" && value != "none" {
		return false, fmt.Errorf("unknown --bind %q: use core or none", value)
	}
	return value == "core", nil
}

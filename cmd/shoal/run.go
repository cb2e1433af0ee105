package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/shoal/shoal/internal/tools/launch"
)

// replaceable lists the Python backends that a flag of the same name points at Shoal.
var replaceable = []struct{ name, usage string }{
	{"gloo", "make PyTorch's backend gloo mean Shoal"},
	{"rcclx", "make Torchcomms' backend rcclx mean Shoal"},
}

// equipment is what a job gets beside its ranks.
type equipment struct {
	nccl, mps bool
	replaced  []string
}

func newRunCommand() *cobra.Command {
	var (
		job      launch.Job
		bind     string
		noPrefix bool
		with     equipment
	)
	cmd := &cobra.Command{
		Use:   "run [-n N] [--nccl] [--gloo] [--rcclx] [--mps] [flags] -- COMMAND [ARG...]",
		Short: "Start a program as N ranks on this host, or with Shoal in place of NCCL or Gloo",
		Long: `Start a program as N ranks on this host.

Each rank gets RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR, MASTER_PORT and
SHOAL_JOB. When one fails, the others are ended and its status is returned.

With --nccl, --gloo, --rcclx or --mps and no -n, the program is started once, without those variables.`,
		Example: "  shoal run -n 4 -- ./train book.txt\n  shoal run --nccl -- torchrun --nproc-per-node 8 train.py",
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			for _, backend := range replaceable {
				if set, _ := cmd.Flags().GetBool(backend.name); set {
					with.replaced = append(with.replaced, backend.name)
				}
			}
			if job.Bare = (with.nccl || with.mps || with.replaced != nil) && !cmd.Flags().Changed("ranks"); job.Bare {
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
			return runEquipped(cmd, job, with)
		},
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false) // flags after the program's name are its own
	flags.IntVarP(&job.Ranks, "ranks", "n", 0, "number of processes")
	flags.BoolVar(&with.nccl, "nccl", false, "make the program use Shoal in place of NCCL or RCCL")
	for _, backend := range replaceable {
		flags.Bool(backend.name, false, backend.usage)
	}
	flags.BoolVar(&with.mps, "mps", false, "run under a private MPS daemon, for ranks that share an NVIDIA GPU")
	flags.StringVar(&bind, "bind", "none", "pin each rank to a core: core or none")
	flags.BoolVar(&noPrefix, "no-prefix", false, "let ranks write straight to the output, without their rank")
	flags.DurationVar(&job.Grace, "grace", launch.DefaultGrace, "time from a failure to SIGTERM, and from then to SIGKILL")
	return cmd
}

// runEquipped runs a job with any of the drop-in libraries, the start-up hook for Python and an MPS daemon.
func runEquipped(cmd *cobra.Command, job launch.Job, with equipment) (err error) {
	self, err := os.Executable()
	if err != nil && (with.nccl || with.replaced != nil) {
		return err
	}
	if with.replaced != nil {
		if job.Env, err = launch.Replace(self, with.replaced); err != nil {
			return err
		}
	}
	mustOutlive := with.mps
	if with.nccl {
		env, cleanup, failure := launch.DropIn(self)
		if failure != nil {
			return failure
		}
		job.Env = append(job.Env, env...)
		if cleanup != nil {
			mustOutlive = true
			defer func() { err = errors.Join(err, cleanup()) }()
		}
	}
	if job.Bare && !job.Bind && !mustOutlive {
		return launch.Become(job)
	}
	if with.mps {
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

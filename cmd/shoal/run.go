package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/shoal/shoal/internal/launch"
)

func newRunCommand() *cobra.Command {
	var (
		job      launch.Job
		bind     string
		noPrefix bool
	)
	cmd := &cobra.Command{
		Use:   "run -n N [flags] -- COMMAND [ARG...]",
		Short: "Start a program as N ranks on this host",
		Long: `Start a program as N ranks on this host.

Each rank gets RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR, MASTER_PORT and
SHOAL_JOB. When one fails, the others are ended and its status is returned.`,
		Example: "  shoal run -n 4 -- ./train book.txt",
		RunE: func(cmd *cobra.Command, args []string) (err error) {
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
			job.Command, job.Prefix, job.Stdin = args, !noPrefix, os.Stdin
			return runJob(cmd, job)
		},
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false) // flags after the program's name are its own
	flags.IntVarP(&job.Ranks, "ranks", "n", 0, "number of processes")
	flags.StringVar(&bind, "bind", "none", "pin each rank to a core: core or none")
	flags.BoolVar(&noPrefix, "no-prefix", false, "let ranks write straight to the output, without their rank")
	flags.DurationVar(&job.Grace, "grace", launch.DefaultGrace, "time from a failure to SIGTERM, and from then to SIGKILL")
	return cmd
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

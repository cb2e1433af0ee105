package main

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/shoal/shoal/internal/status"
)

func newStatusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status [PID...]",
		Short: "Show what the ranks of running jobs are doing, and who holds them up",
		Long: "Shows every communicator that has a rank in one of your processes on this host, or in the given ones: " +
			"each rank's current call, who is waiting for whom, and who is habitually late.",
	}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	tracePath := cmd.Flags().String("trace", "", "also write the ranks' recent calls to this `file`, for Perfetto")
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		pids := make([]int, len(args))
		for i, arg := range args {
			if pids[i], err = strconv.Atoi(arg); err != nil || pids[i] < 1 {
				return fmt.Errorf("%q is not a pid: give a rank's process number, or nothing for all", arg)
			}
		}
		found, err := status.Find(cmd.Context(), pids...)
		if err != nil {
			return err
		}
		if *tracePath != "" {
			if err := saveTrace(*tracePath, found); err != nil {
				return fmt.Errorf("--trace: %w", err)
			}
		}
		return printPlanReport(cmd, found.Summarize(), *asJSON)
	}
	return cmd
}

func saveTrace(path string, found status.Findings) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(status.WriteTrace(file, found.Surveys...), file.Close())
}

// Shoal starts, measures and inspects jobs that use the Shoal collective communication library.
package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/shoal/shoal/internal/tools/launch"
	"github.com/shoal/shoal/internal/version"
)

func main() {
	err := newRootCommand().Execute()
	if err == nil {
		return
	}
	// The library's errors name it already.
	fmt.Fprintln(os.Stderr, "shoal:", strings.TrimPrefix(err.Error(), "shoal: "))
	if failure, ok := errors.AsType[*launch.Failure](err); ok {
		os.Exit(failure.Status)
	}
	os.Exit(1)
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "shoal",
		Short:         "Collective communication for GPUs and host memory",
		SilenceErrors: true,
		SilenceUsage:  true,
		Version:       version.Number,
	}
	root.SetVersionTemplate(versionLine)
	root.AddCommand(newVersionCommand())
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w (see %s --help)", err, cmd.CommandPath())
	})
	root.AddCommand(
		newRunCommand(), newBenchCommand(), newPlanCommand(), newStatusCommand(), newMetricsCommand(),
		newTopoCommand(), newTuneCommand(), newSimCommand(), newDoctorCommand(), newCompileCommand(),
	)
	return root
}

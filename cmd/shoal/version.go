package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/shoal/shoal/internal/version"
)

var versionLine = "shoal " + version.Number + "\n"

func newVersionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print Shoal's version",
		Args:  cobra.NoArgs,
		Run:   func(cmd *cobra.Command, _ []string) { fmt.Fprint(cmd.OutOrStdout(), versionLine) },
	}
}

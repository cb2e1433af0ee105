package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/tools/bench"
	"github.com/shoal/shoal/internal/tools/explain"
)

func newPlanCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "plan",
		Short: "Verify MSCCL files and explain algorithms",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	asJSON := cmd.PersistentFlags().Bool("json", false, "print JSON")
	cmd.AddCommand(newPlanCheckCommand(asJSON), newPlanShowCommand(asJSON))
	return cmd
}

func newPlanCheckCommand(asJSON *bool) *cobra.Command {
	return &cobra.Command{
		Use:   "check FILE...",
		Short: "Prove that MSCCL files give right results, without deadlock or race",
		Long:  "Verifies each file. A wrong one is reported with its rank, block and step, and the exit status is 1.",
		Args:  cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, paths []string) error {
			verdicts := explain.Check(paths)
			if err := printPlanReport(cmd, verdicts, *asJSON); err != nil {
				return err
			}
			return verdicts.Err()
		},
	}
}

type planShowFlags struct {
	algorithm, bytes string
	hostSizes        []int
	spec             plan.Spec
	view             explain.View
}

func newPlanShowCommand(asJSON *bool) *cobra.Command {
	var flags planShowFlags
	cmd := &cobra.Command{
		Use:   "show COLLECTIVE|FILE",
		Short: "Explain the steps and bytes of a built-in algorithm or an MSCCL file",
		Example: `  shoal plan show allreduce --algo dda-tree --ranks 8 --bytes 64M
  shoal plan show allreduce --algo ring --hosts 8,8,4 --rank 9
  shoal plan show allreduce-8.xml`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			explanation, err := flags.explain(cmd, args[0])
			if err != nil {
				return err
			}
			return printPlanReport(cmd, explanation, *asJSON)
		},
	}
	set := cmd.Flags()
	set.StringVar(&flags.algorithm, "algo", plan.DDAFlat.String(), "one of "+builtInAlgorithms())
	set.IntVar(&flags.spec.Ranks, "ranks", 8, "number of ranks")
	set.IntSliceVar(&flags.hostSizes, "hosts", nil, "number of ranks on each host, such as 8,8,4")
	set.IntVar(&flags.spec.Root, "root", 0, "root of a broadcast, reduce, gather or scatter")
	set.IntVar(&flags.spec.Channels, "channels", 1, "number of lanes of a ring")
	set.StringVar(&flags.bytes, "bytes", "1M", "size of the larger buffer")
	set.IntVar(&flags.view.Rank, "rank", 0, "rank whose steps are listed")
	cmd.MarkFlagsMutuallyExclusive("ranks", "hosts")
	return cmd
}

func builtInAlgorithms() string {
	var names []string
	for entry := range algo.All() {
		names = append(names, entry.Plan.String())
	}
	return strings.Join(names, ", ")
}

func (f *planShowFlags) explain(cmd *cobra.Command, subject string) (_ *explain.Explanation, err error) {
	if err := parseFlag("bytes", f.bytes, &f.view.Bytes, bench.ParseSize); err != nil {
		return nil, err
	}
	if f.spec.Collective, err = plan.ParseCollective(subject); err != nil {
		return f.explainFile(cmd, subject, err)
	}
	if err := parseFlag("algo", f.algorithm, &f.spec.Algorithm, plan.ParseAlgorithm); err != nil {
		return nil, err
	}
	if f.hostSizes != nil {
		if f.spec.Hosts, err = explain.Hosts(f.hostSizes); err != nil {
			return nil, fmt.Errorf("--hosts: %w", err)
		}
		f.spec.Ranks = len(f.spec.Hosts)
	}
	return explain.BuiltIn(f.spec, f.view)
}

func (f *planShowFlags) explainFile(cmd *cobra.Command, path string, notCollective error) (*explain.Explanation, error) {
	explanation, err := explain.File(path, f.view)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("no such file, and %w", notCollective)
	}
	builtInOnly := []string{"algo", "ranks", "hosts", "root", "channels"}
	if i := slices.IndexFunc(builtInOnly, cmd.Flags().Changed); i >= 0 {
		return nil, fmt.Errorf("--%s does not apply to an MSCCL file: leave it out", builtInOnly[i])
	}
	return explanation, err
}

func printPlanReport(cmd *cobra.Command, report fmt.Stringer, asJSON bool) error {
	if !asJSON {
		_, err := fmt.Fprintln(cmd.OutOrStdout(), report)
		return err
	}
	encoder := json.NewEncoder(cmd.OutOrStdout())
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(report)
}

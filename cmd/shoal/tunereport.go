package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/shoal/shoal/internal/textfile"
	"github.com/shoal/shoal/internal/tools/chart"
	"github.com/shoal/shoal/internal/tools/curves"
	"github.com/shoal/shoal/internal/tune/rules"
	"github.com/shoal/shoal/internal/version"
)

// tuneReport is what --json prints, and what the table is made from.
type tuneReport struct {
	Shoal string `json:"shoal_version"`
	// PredictedFor names the built-in machine, if the times are the simulator's.
	PredictedFor string      `json:"predicted_for,omitempty"`
	Sweeps       []tuneSweep `json:"sweeps"`
	Rules        []string    `json:"rules"`
	WorstLoss    float64     `json:"worst_loss_percent"`
	RuleFile     string      `json:"rule_file"`
	Chart        string      `json:"chart,omitempty"`
}

type tuneSweep struct {
	Collective string       `json:"collective"`
	Ranks      int          `json:"ranks"`
	Nodes      int          `json:"nodes"`
	Device     rules.Device `json:"device,omitempty"`
	Results    []tuneResult `json:"results"`

	title string
}

type tuneResult struct {
	Bytes        int                `json:"bytes"`
	Algorithm    string             `json:"algorithm"`
	Protocol     string             `json:"protocol"`
	Microseconds float64            `json:"time_us"`
	Best         string             `json:"best"`
	Loss         float64            `json:"loss_percent"`
	Untuned      float64            `json:"untuned_us,omitempty"`
	Candidates   map[string]float64 `json:"candidates_us"`
	Noisy        bool               `json:"noisy,omitempty"`

	name string
}

func reportTuning(cmd *cobra.Command, flags *tuneFlags, sets []curves.Set) error {
	report := tuneReport{Shoal: version.Number, PredictedFor: flags.machine, Rules: []string{}, RuleFile: flags.verify, Chart: flags.chart}
	var fitted []rules.Rule
	var rows []chart.Row
	for _, set := range sets {
		picks := slices.Repeat([]rules.Choice{curves.Default}, len(set.Sizes))
		if !flags.Automatic {
			picks = set.Pick(flags.tolerance / 100)
			fitted = append(fitted, set.Rules(picks)...)
		}
		report.add(&set, picks, flags.Automatic)
		rows = append(rows, chart.Row{Set: set, Picks: picks})
	}
	refusal := report.checkNoise()
	if refusal != nil {
		fitted = nil
	}
	for _, rule := range fitted {
		report.Rules = append(report.Rules, rule.String())
	}
	// The table is printed even if a file cannot be saved, because the times took long to get.
	var err error
	if !flags.Automatic && refusal == nil {
		report.RuleFile, err = flags.output, saveRules(flags.output, report.heading()+rules.Format(fitted))
	}
	if err == nil && flags.chart != "" {
		err = saveChart(flags, rows)
	}
	if flags.json {
		encoder := json.NewEncoder(cmd.OutOrStdout())
		encoder.SetIndent("", "  ")
		err = errors.Join(err, encoder.Encode(report))
	} else if err = errors.Join(err, report.printTables(cmd.OutOrStdout())); err == nil && refusal == nil {
		report.printSummary(cmd.OutOrStdout(), flags.Automatic)
	}
	if err = errors.Join(err, refusal); err == nil && flags.Automatic && report.WorstLoss > flags.tolerance {
		return fmt.Errorf("%s loses more than %g%%: run shoal tune again with these ranks and sizes, on an idle machine",
			flags.verify, flags.tolerance)
	}
	return err
}

func (r *tuneReport) countSizes() (noisy, all int) {
	for _, sweep := range r.Sweeps {
		for _, result := range sweep.Results {
			if all++; result.Noisy {
				noisy++
			}
		}
	}
	return noisy, all
}

// checkNoise refuses a whole run if most of it was noisy, since the rest is then steady by luck.
func (r *tuneReport) checkNoise() error {
	if noisy, all := r.countSizes(); 2*noisy > all {
		return fmt.Errorf("the timings at %d of %d sizes are too noisy to support a rule or to check one, so no rule file was changed: "+
			"time them again on an idle machine, with a core for each rank", noisy, all)
	}
	return nil
}

// add takes a set in which, when verifying, the default candidate is selection under the rules.
func (r *tuneReport) add(set *curves.Set, picks []rules.Choice, verifying bool) {
	sweep := tuneSweep{Collective: set.Collective.String(), Ranks: set.Ranks, Nodes: set.Nodes, Device: set.Device, title: set.Title()}
	for at, pick := range picks {
		best, least := set.Best(at)
		result := tuneResult{Bytes: set.Sizes[at], Microseconds: set.Time(pick, at), Candidates: map[string]float64{}, Noisy: set.Doubts(at)}
		switch {
		case verifying:
			if pick = set.Usual[at]; best == curves.Default {
				best = pick
			}
		case set.Usual != nil:
			result.Untuned = set.Time(set.Usual[at], at)
		default:
			result.Untuned = set.Time(curves.Default, at)
		}
		result.Algorithm, result.Protocol, result.name = pick.Algorithm.String(), pick.Protocol.String(), curves.Name(pick)
		result.Best, result.Loss = curves.Name(best), 100*(result.Microseconds/least-1)
		for _, curve := range set.Curves {
			if time := curve.Microseconds[at]; time > 0 {
				result.Candidates[curves.Name(curve.Choice)] = time
			}
		}
		if sweep.Results = append(sweep.Results, result); !result.Noisy {
			r.WorstLoss = max(r.WorstLoss, result.Loss)
		}
	}
	r.Sweeps = append(r.Sweeps, sweep)
}

func (r *tuneReport) heading() string {
	text := r.caveat("# ") + "# Written by shoal tune " + r.Shoal + " for:\n"
	for _, sweep := range r.Sweeps {
		text += "#   " + sweep.title + "\n"
	}
	return text
}

func (r *tuneReport) caveat(prefix string) string {
	if r.PredictedFor == "" {
		return ""
	}
	return prefix + "PREDICTION for the built-in machine " + r.PredictedFor + ", not a measurement.\n"
}

func (r *tuneReport) printTables(to io.Writer) error {
	fmt.Fprint(to, r.caveat(""))
	for _, sweep := range r.Sweeps {
		fmt.Fprintf(to, "%s\n", sweep.title)
		table, header := tabwriter.NewWriter(to, 0, 0, 2, ' ', tabwriter.AlignRight), "size\tchoice\tµs\tbest\tloss\t"
		if slices.ContainsFunc(sweep.Results, func(r tuneResult) bool { return r.Untuned > 0 }) {
			header += "untuned µs\tspeed-up\t"
		}
		fmt.Fprintln(table, header)
		for _, result := range sweep.Results {
			fmt.Fprintf(table, "%s\t%s\t%.2f\t%s\t%.1f%%\t", textfile.FormatSize(result.Bytes), result.name, result.Microseconds, result.Best, result.Loss)
			if result.Untuned > 0 {
				fmt.Fprintf(table, "%.2f\t%.2fx\t", result.Untuned, result.Untuned/result.Microseconds)
			}
			if result.Noisy {
				fmt.Fprint(table, " noisy")
			}
			fmt.Fprintln(table)
		}
		if err := table.Flush(); err != nil {
			return err
		}
		fmt.Fprintln(to)
	}
	return nil
}

func (r *tuneReport) printSummary(to io.Writer, verifying bool) {
	if len(r.Rules) > 0 {
		fmt.Fprintf(to, "%s\n\n", strings.Join(r.Rules, "\n"))
	}
	fmt.Fprintf(to, "The largest loss to the best choice is %.1f%%.\n", r.WorstLoss)
	if noisy, all := r.countSizes(); noisy > 0 {
		fmt.Fprintf(to, "That leaves out %d of %d sizes, whose timings are too noisy to support a rule.\n", noisy, all)
	}
	if r.Chart != "" {
		fmt.Fprintf(to, "The chart is in %s.\n", r.Chart)
	}
	switch {
	case verifying:
	case len(r.Rules) == 0:
		fmt.Fprintf(to, "Nothing beats the default by enough, so %s has no rules.\n", r.RuleFile)
	default:
		fmt.Fprintf(to, "To use the rules, set NCCL_TUNER_CONFIG_FILE=%s\n", r.RuleFile)
	}
	if slices.ContainsFunc(r.Sweeps, func(s tuneSweep) bool { return s.Ranks == rules.Any }) {
		fmt.Fprintln(to, "They apply to any number of ranks: give --ranks and --nodes to keep them to what was measured.")
	}
}

// saveRules keeps a copy of the rules that it replaces, which someone may have edited.
func saveRules(path, text string) error {
	if old, err := textfile.ReadBytes(path, rules.MaxFileBytes); err == nil && len(old) > 0 && string(old) != text {
		if err := os.WriteFile(path+".bak", old, 0o666); err != nil {
			return err
		}
	}
	return os.WriteFile(path, []byte(text), 0o666)
}

func saveChart(flags *tuneFlags, rows []chart.Row) error {
	picture, err := chart.Draw(rows, flags.chartFormat)
	if err != nil {
		return err
	}
	return os.WriteFile(flags.chart, picture, 0o666)
}

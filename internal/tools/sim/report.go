package sim

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/textfile"
)

// DefaultChannels is what Shoal's rings have.
const DefaultChannels = algo.RingChannels

// Report is what `shoal sim` prints.
type Report struct {
	Kind         string        `json:"kind"` // always "prediction"
	Collective   string        `json:"collective"`
	Hosts        int           `json:"hosts"`
	Ranks        int           `json:"ranks"`
	Figures      Figures       `json:"figures"`
	Calibrations []*Comparison `json:"calibrations"`
	Comparisons  []*Comparison `json:"comparisons"`
	Plans        []PlanTimes   `json:"plans"`
}

// PlanTimes holds the predictions for one plan.
type PlanTimes struct {
	Name        string   `json:"name"`
	Hops        int      `json:"hops"`
	NetworkHops int      `json:"network_hops"`
	BusiestLink string   `json:"busiest_link"`
	Results     []Result `json:"results"`
}

// Result is the prediction for one size.
type Result struct {
	Bytes     int     `json:"bytes"`
	Predicted float64 `json:"predicted_us"`
	Protocol  string  `json:"protocol"`
}

// Comparison holds the errors on a log. The summaries leave out the rows that were fitted.
type Comparison struct {
	Path        string        `json:"path"`
	Collective  string        `json:"collective"`
	Hosts       int           `json:"hosts"`
	Ranks       int           `json:"ranks"`
	Unseen      int           `json:"unseen_sizes"`
	MedianError float64       `json:"median_error"`
	WorstError  float64       `json:"worst_error"`
	Rows        []ComparedRow `json:"rows"`
}

// ComparedRow is one size of a log.
type ComparedRow struct {
	Result
	Measured float64 `json:"measured_us"`
	Error    float64 `json:"error"` // predicted / measured - 1
	Fitted   bool    `json:"fitted"`
}

// NewReport starts a report with the errors on the logs that the figures were fitted to, and on others.
func NewReport(c *Cluster, collective plan.Collective, f Figures, calibrated, others []*Log) *Report {
	r := &Report{"prediction", collective.String(), c.Hosts, c.Ranks(), f, []*Comparison{}, []*Comparison{}, []PlanTimes{}}
	for _, l := range calibrated {
		r.Calibrations = append(r.Calibrations, l.Compare(f))
	}
	for _, l := range others {
		r.Comparisons = append(r.Comparisons, l.Compare(f))
	}
	return r
}

// Add prices a plan at each size.
func (r *Report) Add(name string, p *Profile, protocol plan.Protocol, sizes []int) {
	times := PlanTimes{Name: name, Hops: int(p.chain.hops), NetworkHops: int(p.chain.networkHops), BusiestLink: p.limit(r.Figures).link}
	for _, bytes := range sizes {
		predicted := p.Predict(r.Figures, protocol, bytes)
		times.Results = append(times.Results, Result{bytes, predicted.Microseconds, predicted.Protocol.String()})
	}
	r.Plans = append(r.Plans, times)
}

// Compare predicts every row of the log.
func (l *Log) Compare(f Figures) *Comparison {
	c := &Comparison{Path: l.run.Path, Collective: l.run.Collective.String(), Hosts: l.cluster.Hosts, Ranks: l.cluster.Ranks()}
	var errors []float64
	for _, row := range l.rows {
		predicted := row.profile.Predict(f, row.protocol, row.Bytes)
		off := predicted.Microseconds/row.Microseconds - 1
		c.Rows = append(c.Rows, ComparedRow{Result{row.Bytes, predicted.Microseconds, predicted.Protocol.String()}, row.Microseconds, off, row.fitted})
		if !row.fitted {
			errors = append(errors, math.Abs(off))
		}
	}
	if c.Unseen = len(errors); c.Unseen > 0 {
		slices.Sort(errors)
		c.MedianError, c.WorstError = (errors[(c.Unseen-1)/2]+errors[c.Unseen/2])/2, errors[c.Unseen-1]
	}
	return c
}

func (c *Comparison) summary() string {
	var fitted []string
	for _, row := range c.Rows {
		if row.Fitted {
			fitted = append(fitted, textfile.FormatSize(row.Bytes))
		}
	}
	text := fmt.Sprintf("%s (%s, %d x %d ranks)", c.Path, c.Collective, c.Hosts, c.Ranks/c.Hosts)
	if fitted != nil {
		text += " at " + strings.Join(fitted, ", ")
	}
	if c.Unseen == 0 {
		return text + ".\n  No size is left to check the fit on."
	}
	return text + fmt.Sprintf(".\n  Error on %d unseen sizes: median %.1f%%, worst %.0f%%.", c.Unseen, 100*c.MedianError, 100*c.WorstError)
}

func (t Tier) describe(where string) string {
	text := fmt.Sprintf("%s: %.2g us a hop under ll, %.3g under simple; links reach %.0f%% of their planning figures.\n",
		where, t.LLHop, t.SimpleHop, 100*t.Efficiency)
	if t.Efficiency > 1.05 {
		text += "  That is more than they can carry: the log's switches add up data, or its machine has other links.\n"
	}
	return text
}

func (r *Report) String() string {
	var text strings.Builder
	out := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	say := func(format string, args ...any) { _, _ = fmt.Fprintf(out, format, args...) } // a builder takes all
	say("PREDICTION, not a measurement.\n")
	if len(r.Calibrations) == 0 {
		say("Not calibrated: give a benchmark's log with --calibrate.\n")
	}
	for _, c := range r.Calibrations {
		say("Calibrated on %s\n", c.summary())
	}
	say("A call starts in %.3g us.\n%s", r.Figures.Start, r.Figures.Inside.describe("Inside a host"))
	if r.Hosts > 1 || slices.ContainsFunc(slices.Concat(r.Calibrations, r.Comparisons), func(c *Comparison) bool { return c.Hosts > 1 }) {
		say("%s", r.Figures.Network.describe("Between hosts"))
	}
	for _, c := range r.Comparisons {
		say("\nCompared with %s\nsize\tmeasured us\tpredicted us\terror\n", c.summary())
		for _, row := range c.Rows {
			say("%s\t%.1f\t%.1f\t%+.0f%%%s\n", textfile.FormatSize(row.Bytes), row.Measured, row.Predicted, 100*row.Error,
				map[bool]string{true: " (fitted)"}[row.Fitted])
		}
	}
	if len(r.Plans) > 0 {
		r.sayPlans(say)
	}
	_ = out.Flush()
	return strings.TrimSuffix(text.String(), "\n")
}

func (r *Report) sayPlans(say func(format string, args ...any)) {
	say("\nPredicted microseconds of %s on %d x %d ranks:\nsize", r.Collective, r.Hosts, r.Ranks/r.Hosts)
	for _, p := range r.Plans {
		say("\t%s", p.Name)
	}
	for i, first := range r.Plans[0].Results {
		say("\n%s", textfile.FormatSize(first.Bytes))
		for _, p := range r.Plans {
			say("\t%.1f %s", p.Results[i].Predicted, p.Results[i].Protocol)
		}
	}
	say("\n\nplan\thops inside\tbetween hosts\tbusiest link\n")
	for _, p := range r.Plans {
		say("%s\t%d\t%d\t%s\n", p.Name, p.Hops, p.NetworkHops, p.BusiestLink)
	}
}

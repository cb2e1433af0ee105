package contest

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strings"
	"text/tabwriter"
)

// Survey is the result of a wide comparison.
type Survey struct {
	Title    string    `json:"title"`
	Seed     uint64    `json:"seed"`
	Findings []Finding `json:"cases"` // the worst first
	Means    []Mean    `json:"means"`
}

// Finding is the result of one case.
type Finding struct {
	Case
	Description string  `json:"description"`
	Ratio       float64 `json:"ratio"` // the best peer's time over Shoal's
	Peer        string  `json:"peer"`
	Ours        *Point  `json:"ours"`
	Theirs      *Point  `json:"theirs"`

	table *Table
}

// Mean sums up the cases that have something in common.
type Mean struct {
	Of            string  `json:"of"`
	Cases         int     `json:"cases"`
	GeometricMean float64 `json:"geometric_mean"`
	Worst         float64 `json:"worst"`
	Behind        int     `json:"behind"` // cases with a ratio under 1
}

// Add takes in a case's table, which has one size. Its first contender is Shoal, and the others are peers.
func (s *Survey) Add(c Case, table *Table) {
	var peers []string
	for _, series := range table.Series[1:] {
		peers = append(peers, series.Name)
	}
	table.Title = fmt.Sprintf("case %d (%v)", c.Number, c)
	table.Compare(table.Series[0].Name, "the best peer", peers...)
	lead := table.Leads[len(table.Leads)-1]
	s.Findings = append(s.Findings, Finding{
		Case: c, Description: c.String(), Ratio: lead.Ratios[0], Peer: lead.Best[0],
		Ours: table.Series[0].Points[0], Theirs: table.Find(lead.Best[0]).Points[0], table: table,
	})
}

// AddSurvey prints the cases, the worst first, and then their means.
func (r *Report) AddSurvey(s *Survey) {
	slices.SortStableFunc(s.Findings, func(a, b Finding) int { return cmp.Compare(a.Ratio, b.Ratio) })
	s.Means = nil
	s.addMeans(func(Case) string { return "all" })
	s.addMeans(func(c Case) string { return c.Kind })
	s.addMeans(func(c Case) string { return fmt.Sprintf("%2d ranks", c.Ranks) })
	s.addMeans(sizeClass)
	s.addMeans(func(c Case) string { return c.Mode })
	s.addMeans(func(c Case) string { return c.Memory })
	for _, finding := range s.Findings {
		r.errs = append(r.errs, finding.table.wrongResults())
	}
	if r.JSON {
		r.errs = append(r.errs, json.NewEncoder(r.To).Encode(s))
	} else {
		r.errs = append(r.errs, s.print(r.To))
	}
}

func sizeClass(c Case) string {
	switch bytes := c.Bytes(); {
	case bytes < 64<<10:
		return "1 B to 64 KiB"
	case bytes < 4<<20:
		return "64 KiB to 4 MiB"
	}
	return "from 4 MiB"
}

// addMeans adds a mean for each class of cases that has a name.
func (s *Survey) addMeans(classOf func(Case) string) {
	classes := map[string][]float64{}
	for _, finding := range s.Findings {
		if class := classOf(finding.Case); class != "" {
			classes[class] = append(classes[class], finding.Ratio)
		}
	}
	for _, class := range slices.Sorted(maps.Keys(classes)) {
		ratios := classes[class]
		mean := Mean{Of: strings.TrimSpace(class), Cases: len(ratios), GeometricMean: 1, Worst: slices.Min(ratios)}
		for _, ratio := range ratios {
			if mean.GeometricMean *= math.Pow(ratio, 1/float64(len(ratios))); ratio < 1 {
				mean.Behind++
			}
		}
		s.Means = append(s.Means, mean)
	}
}

func (s *Survey) print(to io.Writer) error {
	fmt.Fprintf(to, "%s, seed %d\n", s.Title, s.Seed)
	columns := tabwriter.NewWriter(to, 0, 0, 2, ' ', 0)
	fmt.Fprintln(columns, "  ratio\tshoal µs\tpeer µs\tpeer\tcase\twork")
	for _, f := range s.Findings {
		fmt.Fprintf(columns, "  %.2fx\t%s\t%s\t%s\t%d\t%s\n", f.Ratio, f.Ours.describeTime(), f.Theirs.describeTime(), f.Peer, f.Number,
			strings.TrimSuffix(f.Description+"; "+f.Ours.Plan, "; "))
	}
	fmt.Fprintln(columns, "\n  of\tcases\tgeometric mean\tworst\tunder 1x")
	for _, mean := range s.Means {
		fmt.Fprintf(columns, "  %s\t%d\t%.2fx\t%.2fx\t%d\n", mean.Of, mean.Cases, mean.GeometricMean, mean.Worst, mean.Behind)
	}
	return columns.Flush()
}

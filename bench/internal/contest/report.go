package contest

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"strings"
	"text/tabwriter"

	"github.com/shoal/shoal/internal/tools/bench"
)

// Report prints results as they come, so that a failure loses none of those before it. As JSON they
// are one object per line.
type Report struct {
	To   io.Writer
	JSON bool

	errs []error
}

// Add prints a result: as JSON, or as its tables and then its notes.
func (r *Report) Add(result any, tables []*Table, notes ...string) {
	for _, table := range tables {
		r.errs = append(r.errs, table.wrongResults())
	}
	if r.JSON {
		r.errs = append(r.errs, json.NewEncoder(r.To).Encode(result))
		return
	}
	for _, table := range tables {
		r.errs = append(r.errs, table.print(r.To))
	}
	for _, note := range notes {
		fmt.Fprintln(r.To, note)
	}
	if len(notes) > 0 {
		fmt.Fprintln(r.To)
	}
}

// Err reports any wrong element or failure to print.
func (r *Report) Err() error { return errors.Join(r.errs...) }

func (t *Table) wrongResults() (err error) {
	for _, series := range t.Series {
		for _, point := range series.Points {
			if point.Wrong > 0 {
				err = errors.Join(err, fmt.Errorf("%s: %s got %d elements wrong at %s",
					t.Title, series.Name, point.Wrong, bench.FormatSize(point.Bytes)))
			}
		}
	}
	return err
}

func (t *Table) print(to io.Writer) error {
	fmt.Fprintln(to, t.Title)
	columns := tabwriter.NewWriter(to, 0, 0, 2, ' ', 0)
	printRow(columns, "µs per call", t.Series[0].Points, func(p *Point) string { return bench.FormatSize(p.Bytes) }, "")
	for _, series := range t.Series {
		printRow(columns, series.Name, series.Points, (*Point).describeTime, "")
	}
	for _, lead := range t.Leads {
		printRow(columns, lead.Of+" over "+lead.Over, lead.Ratios, func(ratio float64) string { return fmt.Sprintf("%.2fx", ratio) },
			fmt.Sprintf("geometric mean %.2fx", lead.GeometricMean))
	}
	for _, series := range t.Series {
		if series.Points[0].Plan != "" {
			printRow(columns, series.Name+" plan", series.Points, func(p *Point) string { return p.Plan }, "")
		}
		if series.Points[0].Allocations != nil {
			printRow(columns, series.Name+" allocations", series.Points, func(p *Point) string { return fmt.Sprintf("%.3g", *p.Allocations) }, "")
		}
	}
	fmt.Fprintln(columns)
	return columns.Flush()
}

func printRow[T any](to io.Writer, name string, values []T, format func(T) string, remark string) {
	cells := []string{name}
	for _, value := range values {
		cells = append(cells, format(value))
	}
	fmt.Fprintf(to, "  %s\t%s\n", strings.Join(cells, "\t"), remark)
}

func (p *Point) describeTime() string {
	decimals := min(3, max(0, 2-math.Floor(math.Log10(p.Microseconds))))
	text := fmt.Sprintf("%.*f", int(decimals), p.Microseconds)
	if p.Wrong > 0 {
		text += " WRONG"
	}
	return text
}

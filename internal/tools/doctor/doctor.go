// Package doctor finds what keeps collectives slow or stuck, in a machine or in a job's logs, and says what to do.
package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/version"
)

// reportVersion changes when a key of the JSON changes its meaning.
const reportVersion = 1

// Severity says whether a finding needs action.
type Severity string

// The severities.
const (
	Problem Severity = "problem"
	Note    Severity = "note"
)

// Finding is one diagnosis.
type Finding struct {
	Check    string   `json:"check"`
	Severity Severity `json:"severity"`
	Cause    string   `json:"cause"`
	Fix      string   `json:"fix"`
}

// Report is what was seen, and what is wrong with it.
type Report struct {
	Version  int       `json:"version"`
	Shoal    string    `json:"shoal_version,omitempty"`
	Facts    []string  `json:"facts"`
	Findings []Finding `json:"findings"`

	added map[Finding]bool
}

func newReport() *Report {
	return &Report{Version: reportVersion, Shoal: version.Number, Facts: []string{}, Findings: []Finding{}}
}

// Add records a finding, once.
func (r *Report) Add(severity Severity, check, cause, fix string) {
	if r.added == nil {
		r.added = map[Finding]bool{}
	}
	if f := (Finding{check, severity, cause, fix}); !r.added[f] {
		r.Findings, r.added[f] = append(r.Findings, f), true
	}
}

func (r *Report) state(format string, args ...any) {
	r.Facts = append(r.Facts, fmt.Sprintf(format, args...))
}

// Problems counts the findings that need action.
func (r *Report) Problems() (count int) {
	for _, f := range r.Findings {
		if f.Severity == Problem {
			count++
		}
	}
	return count
}

// String puts the problems last, where a terminal shows them.
func (r *Report) String() string {
	lines := append([]string{strings.TrimSpace("Shoal " + r.Shoal)}, r.Facts...)
	for _, severity := range []Severity{Note, Problem} {
		for _, f := range r.Findings {
			if f.Severity == severity {
				lines = append(lines, fmt.Sprintf("\n%s [%s]\n  cause: %s\n  fix:   %s", strings.ToUpper(string(severity)), f.Check, f.Cause, f.Fix))
			}
		}
	}
	if r.Problems() == 0 {
		lines = append(lines, "\nNo problem found.")
	}
	return strings.Join(lines, "\n")
}

// some joins the first few items.
func some(items []string) string {
	const most = 8
	if len(items) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(items[:most], ", "), len(items)-most)
	}
	return strings.Join(items, ", ")
}

// counted writes "1 GPU" or "2 GPUs".
func counted(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

// spans writes numbers as 0-3,7.
func spans(numbers []int) string {
	numbers = slices.Compact(slices.Sorted(slices.Values(numbers)))
	var parts []string
	for first := 0; first < len(numbers); {
		last := first
		for last+1 < len(numbers) && numbers[last+1] == numbers[last]+1 {
			last++
		}
		part := fmt.Sprint(numbers[first])
		if last > first {
			part += fmt.Sprint("-", numbers[last])
		}
		parts, first = append(parts, part), last+1
	}
	return some(parts)
}

package main

import (
	"encoding/json"
	"fmt"
	"io"

	"github.com/shoal/shoal/internal/tools/bench"
	"github.com/shoal/shoal/internal/version"
)

// benchReport is what --json prints, and what the table is made from.
type benchReport struct {
	Collective   string        `json:"collective"`
	Ranks        int           `json:"ranks"`
	Device       string        `json:"device"`
	Shoal        string        `json:"shoal_version"`
	Checked      bool          `json:"checked"`
	Results      []benchResult `json:"results"`
	Wrong        int           `json:"wrong"`
	AverageBusBW float64       `json:"avg_busbw_gbps"`

	timings int
}

type benchResult struct {
	Bytes     int    `json:"bytes"`
	Count     int    `json:"count"`
	Type      string `json:"type"`
	Op        string `json:"op"`
	Root      int    `json:"root"`
	Algorithm string `json:"algorithm"`
	Protocol  string `json:"protocol"`
	// Compression is absent if the calls were exact.
	Compression string `json:"compression,omitempty"`
	// These are absent on the host. Transports are those of rank 0.
	Kernel     string `json:"kernel,omitempty"`
	Transports string `json:"transports,omitempty"`
	benchTiming
	InPlace *benchTiming `json:"in_place,omitempty"`
}

type benchTiming struct {
	Microseconds float64 `json:"time_us"`
	AlgBW        float64 `json:"algbw_gbps"`
	BusBW        float64 `json:"busbw_gbps"`
	Wrong        int     `json:"wrong"`
	Error        float64 `json:"relative_l2_error,omitempty"`
}

func newBenchReport(sweep *bench.Sweep) *benchReport {
	report := &benchReport{
		Collective: bench.CollectiveName(sweep.Collective), Ranks: len(sweep.Members),
		Device: "cpu", Shoal: version.Number, Checked: sweep.Checks > 0,
	}
	if sweep.OnGPU {
		report.Device = "gpu"
	}
	return report
}

func (r *benchReport) add(row bench.Row) benchResult {
	result := benchResult{
		Bytes: row.Bytes(), Count: row.Count, Type: row.Type.String(), Op: "none", Root: -1,
		Algorithm: row.Choice.Algorithm.String(), Protocol: row.Choice.Protocol.String(),
		Kernel: row.Choice.Kernel, Transports: row.Choice.Transports,
		benchTiming: *r.addTiming(row.Workload, row.OutOfPlace),
	}
	if row.Choice.Compression != 0 {
		result.Compression = row.Choice.Compression.String()
	}
	if row.Collective.Reduces() {
		result.Op = row.Op.String()
	}
	if row.Collective.Rooted() {
		result.Root = row.Root
	}
	if row.InPlace != nil {
		result.InPlace = r.addTiming(row.Workload, *row.InPlace)
	}
	r.Results = append(r.Results, result)
	return result
}

func (r *benchReport) addTiming(w bench.Workload, measured bench.Timing) *benchTiming {
	timing := &benchTiming{Microseconds: measured.Microseconds, Wrong: measured.Wrong, Error: measured.Loss.Relative()}
	if measured.Microseconds > 0 {
		timing.AlgBW = float64(w.Bytes()) / measured.Microseconds / 1e3
		timing.BusBW = timing.AlgBW * w.BusFactor()
	}
	r.timings++
	r.AverageBusBW += (timing.BusBW - r.AverageBusBW) / float64(r.timings)
	r.Wrong += timing.Wrong
	return timing
}

func (r *benchReport) writeJSON(to io.Writer) error {
	encoder := json.NewEncoder(to)
	encoder.SetIndent("", "  ")
	return encoder.Encode(r)
}

// benchTable keeps nccl-tests' columns in their places, for scripts that read them, and adds one.
type benchTable struct {
	to     io.Writer
	report *benchReport
}

func (t benchTable) printHeader(s *bench.Sweep) {
	step := fmt.Sprintf("%d(bytes)", s.StepBytes)
	if s.StepFactor > 1 {
		step = fmt.Sprintf("%d(factor)", s.StepFactor)
	}
	fmt.Fprintf(t.to, "# %s ranks %d minBytes %d maxBytes %d step: %s warmup iters: %d iters: %d agg iters: %d validation: %d graph: %d\n",
		t.report.Collective, t.report.Ranks, s.MinBytes, s.MaxBytes, step, s.Warmups, s.Iterations, s.GroupSize, s.Checks, s.GraphLaunches)
	fmt.Fprintf(t.to, "# Shoal %s\n# Using devices\n", t.report.Shoal)
	for rank, member := range s.Members {
		fmt.Fprintf(t.to, "#  Rank %2d Pid %7d %s\n", rank, member.PID, member.Device())
	}
	fmt.Fprint(t.to, `#
#                                                              out-of-place                       in-place
#       size         count      type   redop    root     time   algbw   busbw #wrong     time   algbw   busbw #wrong  plan
#        (B)    (elements)                               (us)  (GB/s)  (GB/s)            (us)  (GB/s)  (GB/s)
`)
}

func (t benchTable) printRow(r benchResult) {
	plan := r.Algorithm + "/" + r.Protocol
	if r.Compression != "" {
		if plan += "/" + r.Compression; t.report.Checked {
			plan += fmt.Sprintf("  error %.2f%%", 100*r.Error)
		}
	}
	if r.Kernel != "" {
		plan += "  " + r.Kernel
	}
	if r.Transports != "" {
		plan += " over " + r.Transports
	}
	fmt.Fprintf(t.to, "%12d  %12d  %8s  %6s  %6d%s%s  %s\n",
		r.Bytes, r.Count, r.Type, r.Op, r.Root, t.columns(&r.benchTiming), t.columns(r.InPlace), plan)
}

func (t benchTable) columns(timing *benchTiming) string {
	const layout, absent = "  %7s  %6s  %6s  %5s", "N/A"
	if timing == nil {
		return fmt.Sprintf(layout, absent, absent, absent, absent)
	}
	decimals := 2
	switch {
	case timing.Microseconds >= 10000:
		decimals = 0
	case timing.Microseconds >= 100:
		decimals = 1
	}
	wrong := absent
	if t.report.Checked {
		wrong = fmt.Sprint(timing.Wrong)
	}
	return fmt.Sprintf(layout, fmt.Sprintf("%.*f", decimals, timing.Microseconds),
		fmt.Sprintf("%.2f", timing.AlgBW), fmt.Sprintf("%.2f", timing.BusBW), wrong)
}

func (t benchTable) printFooter() {
	verdict := "OK"
	switch {
	case !t.report.Checked:
		verdict = "NOT CHECKED"
	case t.report.Wrong > 0:
		verdict = "FAILED"
	}
	fmt.Fprintf(t.to, "# Out of bounds values : %d %s\n# Avg bus bandwidth    : %.3f\n#\n", t.report.Wrong, verdict, t.report.AverageBusBW)
}

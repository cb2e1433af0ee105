package main

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/tools/bench"
	"github.com/shoal/shoal/internal/tools/chart"
	"github.com/shoal/shoal/internal/tools/sim"
)

// chartFormat returns what a chart's name asks for.
func chartFormat(path string) (string, error) {
	format := strings.ToLower(strings.TrimPrefix(filepath.Ext(path), "."))
	if !slices.Contains([]string{"svg", "png", "pdf"}, format) {
		return "", fmt.Errorf("--chart %s: end the name in .svg, .png or .pdf", path)
	}
	return format, nil
}

// newSeries takes a collective's name from a report.
func newSeries(name, collective string, ranks int, times map[int]float64) chart.Series {
	c, _ := plan.ParseCollective(collective)
	s := chart.Series{Name: name, BusFactor: bench.Workload{Collective: c, Ranks: ranks}.BusFactor(), Sizes: slices.Sorted(maps.Keys(times))}
	for _, size := range s.Sizes {
		s.Microseconds = append(s.Microseconds, times[size])
	}
	return s
}

func timesOf[T any](results []T, point func(T) (int, float64)) map[int]float64 {
	times := map[int]float64{}
	for _, result := range results {
		if bytes, time := point(result); time > 0 {
			times[bytes] = time
		}
	}
	return times
}

func drawSimulation(path string, report fmt.Stringer) error {
	const title = "PREDICTION: %s on %d x %d ranks"
	var heading string
	var all []chart.Series
	switch r := report.(type) {
	case *sim.EngineReport:
		heading = fmt.Sprintf(title, r.Collective, r.Hosts, r.Ranks/r.Hosts)
		all = append(all, newSeries("Shoal", r.Collective, r.Ranks, timesOf(r.Results, func(p sim.EngineResult) (int, float64) { return p.Bytes, p.Predicted })))
	case *sim.Report:
		heading = fmt.Sprintf(title, r.Collective, r.Hosts, r.Ranks/r.Hosts)
		for _, p := range r.Plans {
			all = append(all, newSeries(p.Name, r.Collective, r.Ranks, timesOf(p.Results, func(p sim.Result) (int, float64) { return p.Bytes, p.Predicted })))
		}
		for _, log := range slices.Concat(r.Calibrations, r.Comparisons) {
			measured := newSeries(fmt.Sprintf("measured, %d x %d", log.Hosts, log.Ranks/log.Hosts), log.Collective, log.Ranks,
				timesOf(log.Rows, func(row sim.ComparedRow) (int, float64) { return row.Bytes, row.Measured }))
			measured.Measured = true
			all = append(all, measured)
		}
	}
	format, err := chartFormat(path)
	if err != nil {
		return err
	}
	picture, err := chart.DrawPrediction(heading, all, format)
	if err != nil {
		return err
	}
	return os.WriteFile(path, picture, 0o666)
}

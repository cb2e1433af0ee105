package contest

import (
	"io"
	"math"
	"slices"
	"testing"
)

// scripted returns a contender whose batches at each size take the given times.
func scripted(name string, sizes ...[]float64) *Series {
	series := &Series{Name: name}
	for _, times := range sizes {
		point := &Point{Bytes: 8}
		point.Batch = func() (float64, error) { return times[len(point.Samples)], nil }
		series.Points = append(series.Points, point)
	}
	return series
}

func TestLeadIsOverTheBestPeerInPairedRounds(t *testing.T) {
	// The machine is four times slower in the second round, and one sample is an outlier.
	table := Table{Series: []*Series{
		scripted("own", []float64{1, 4, 9}, []float64{1, 4, 1}),
		scripted("a", []float64{2, 8, 2}, []float64{9, 36, 9}),
		scripted("b", []float64{3, 12, 3}, []float64{8, 32, 8}),
	}}
	if err := table.Alternate(3); err != nil {
		t.Fatal(err)
	}
	table.Compare("own", "best", "a", "b", "absent")
	table.Compare("own", "nobody", "absent")
	lead := table.Leads[0]
	if len(table.Leads) != 1 || !slices.Equal(lead.Ratios, []float64{2, 8}) ||
		!slices.Equal(lead.Best, []string{"a", "b"}) || math.Abs(lead.GeometricMean-4) > 1e-9 {
		t.Errorf("got %+v", table.Leads)
	}
}

func TestWrongElementsFailTheReport(t *testing.T) {
	table := &Table{Series: []*Series{{Name: "own", Points: []*Point{{Bytes: 8, Microseconds: 1, Wrong: 1}}}}}
	for _, asJSON := range []bool{false, true} {
		report := Report{To: io.Discard, JSON: asJSON}
		if report.Add(table, []*Table{table}); report.Err() == nil {
			t.Errorf("JSON %v: no error", asJSON)
		}
	}
}

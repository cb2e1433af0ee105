package contest

import (
	"math"
	"slices"
)

// Table is one comparison: the same sizes for each contender.
type Table struct {
	Title  string    `json:"title"`
	Series []*Series `json:"contenders"`
	Leads  []Lead    `json:"leads"`
}

// Series is one contender's measurements, by size.
type Series struct {
	Name   string   `json:"name"`
	Points []*Point `json:"results"`
}

// Point is one contender at one size.
type Point struct {
	Bytes        int       `json:"bytes"`
	Microseconds float64   `json:"time_us"` // the median of the samples
	Samples      []float64 `json:"samples_us"`
	Wrong        int64     `json:"wrong"`
	Plan         string    `json:"plan,omitempty"`
	Allocations  *float64  `json:"allocations_per_call,omitempty"`

	// Batch returns the slowest rank's time per call in one more batch.
	Batch func() (float64, error) `json:"-"`
}

// Lead says how many times faster a contender is than the best of some others.
type Lead struct {
	Of            string    `json:"of"`
	Over          string    `json:"over"`
	Ratios        []float64 `json:"ratios"` // by size: the median of the rounds' ratios
	Best          []string  `json:"best"`   // by size: whom the ratio is against
	GeometricMean float64   `json:"geometric_mean"`
}

// Alternate times every point once per round. The contenders at one size follow each other closely,
// so that they meet the machine in the same state, and take turns at going first.
func (t *Table) Alternate(rounds int) error {
	for round := range rounds {
		for size := range t.Series[0].Points {
			for turn := range t.Series {
				point := t.Series[(turn+round)%len(t.Series)].Points[size]
				sample, err := point.Batch()
				if err != nil {
					return err
				}
				point.Samples = append(point.Samples, sample)
				point.Microseconds = median(point.Samples)
			}
		}
	}
	return nil
}

// Compare adds the lead of a contender over the best of the named ones, as far as they took part.
func (t *Table) Compare(of, label string, over ...string) {
	own := t.Find(of)
	over = slices.DeleteFunc(slices.Clone(over), func(name string) bool { return t.Find(name) == nil })
	if own == nil || len(over) == 0 {
		return
	}
	lead := Lead{Of: of, Over: label, GeometricMean: 1}
	for size, point := range own.Points {
		least, best := math.Inf(1), ""
		for _, name := range over {
			if ratio := pairedRatio(t.Find(name).Points[size].Samples, point.Samples); ratio < least {
				least, best = ratio, name
			}
		}
		lead.Ratios, lead.Best = append(lead.Ratios, least), append(lead.Best, best)
		lead.GeometricMean *= math.Pow(least, 1/float64(len(own.Points)))
	}
	t.Leads = append(t.Leads, lead)
}

// Find returns a contender's series, or nil.
func (t *Table) Find(name string) *Series {
	for _, series := range t.Series {
		if series.Name == name {
			return series
		}
	}
	return nil
}

func pairedRatio(theirs, ours []float64) float64 {
	ratios := make([]float64, len(ours))
	for round := range ratios {
		ratios[round] = theirs[round] / ours[round]
	}
	return median(ratios)
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[len(sorted)/2] + sorted[(len(sorted)-1)/2]) / 2
}

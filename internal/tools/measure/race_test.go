package measure

import "testing"

func TestNoisyRaces(t *testing.T) {
	for name, c := range map[string]struct {
		first, second []float64
		noisy         bool
	}{
		"a clear lead":                 {[]float64{1, 1.1, 1, 1, 1.1}, []float64{2, 2, 9, 2, 2}, false},
		"a steady tie":                 {[]float64{1, 1.02, 1, 1, 1}, []float64{1.01, 1, 1, 1.02, 1}, false},
		"a leader that is often late":  {[]float64{1, 400, 1, 1, 300}, []float64{2, 2, 2, 2, 2}, true},
		"a rival that may be as quick": {[]float64{1, 1, 1, 1, 1}, []float64{0.7, 3, 2, 0.8, 2}, true},
	} {
		r := race{entrants: []*entrant{{times: c.first}, {times: c.second}}}
		if r.noisy() != c.noisy {
			t.Errorf("%s: noisy is %t", name, !c.noisy)
		}
	}
}

func TestNoEstimateIsBelowTheBestTime(t *testing.T) {
	r := race{entrants: []*entrant{{times: []float64{900, 800, 1, 1, 1}}, {times: []float64{8, 9, 8}, out: true}}}
	if got := r.estimates(); got[0] != 1 || got[1] != 8 || !r.noisy() {
		t.Errorf("got %v; want 1 and 8, from a noisy race", got)
	}
}

package reduce

import "testing"

func TestLimitOnlyLowersTheLevel(t *testing.T) {
	for _, c := range []struct {
		best  level
		limit string
		want  level
	}{
		{avx512, "", avx512},
		{avx512, "avx512", avx512},
		{avx512, "avx2", avx2},
		{avx512, "portable", portable},
		{avx2, "avx512", avx2},
		{avx2, "neon", avx2},
		{portable, "avx2", portable},
	} {
		if got := capLevel(c.best, c.limit); got != c.want {
			t.Errorf("capLevel(%v, %q) = %v, want %v", c.best, c.limit, got, c.want)
		}
	}
}

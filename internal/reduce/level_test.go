package reduce

import "testing"

func TestLimitOnlyLowersTheLevel(t *testing.T) {
	for best := range level(len(levelNames)) {
		limits := map[string]level{"": best, "avx512": best, "avx2": best, "neon": best}
		for l, name := range levelNames {
			limits[name] = min(best, level(l))
		}
		for limit, want := range limits {
			if got := capLevel(best, limit); got != want {
				t.Errorf("capLevel(%v, %q) = %v, want %v", best, limit, got, want)
			}
		}
	}
}

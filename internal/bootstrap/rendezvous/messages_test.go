package rendezvous

import (
	"errors"
	"slices"
	"testing"
)

func TestMissingRanksAreListedBriefly(t *testing.T) {
	for want, ranks := range map[string][]int{"rank 3": {3}, "ranks 0, 2-5, 9": {0, 2, 3, 4, 5, 9}} {
		if got := NameRanks(ranks); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func FuzzMessages(f *testing.F) {
	const header, size = 5, 4
	f.Add(Claim{1, 2, "who"}.frame()[header:])
	f.Add(departed(3).frame()[header:])
	f.Add(fault{causeMissing, []int{1, 2}, "hint"}.frame()[header:])
	f.Fuzz(func(t *testing.T, body []byte) {
		if c, err := decodeClaim(body); err == nil && (c.Rank < 0 || c.Rank >= c.Size) {
			t.Errorf("accepted %+v", c)
		}
		var missing *MissingError
		var gone *DepartedError
		err := decodeFault(body, size)
		if err == nil || errors.As(err, &gone) && gone.Rank >= size ||
			errors.As(err, &missing) && slices.ContainsFunc(missing.Ranks, func(rank int) bool { return rank >= size }) {
			t.Errorf("decoded %v", err)
		}
	})
}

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
	f.Add(hello{route: Route{Hops: []Hop{{Rank: NoRank}}}, claim: Claim{1, 2, "who"}}.frame()[header:])
	f.Add(answerFrames(map[int][]byte{0: {1}, 1: {}, 2: {1}})[0][header:])
	f.Add(departed(3).frame()[header:])
	f.Add(fault{causeMissing, []int{1, 2}, "hint"}.frame()[header:])
	f.Fuzz(func(t *testing.T, body []byte) {
		if h, err := decodeHello(body); err == nil && h.claims() && (h.claim.Rank < 0 || h.claim.Rank >= h.claim.Size) {
			t.Errorf("accepted %+v", h)
		}
		if parts, _ := appendAnswer(nil, body, size); len(parts) > size {
			t.Errorf("decoded %d messages", len(parts))
		}
		var missing *MissingError
		var gone *DepartedError
		err := decodeFault(body, size).err()
		if err == nil || errors.As(err, &gone) && gone.Rank >= size ||
			errors.As(err, &missing) && slices.ContainsFunc(missing.Ranks, func(rank int) bool { return rank >= size }) {
			t.Errorf("decoded %v", err)
		}
	})
}

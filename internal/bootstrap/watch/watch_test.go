package watch

import (
	"slices"
	"testing"
)

func TestNeighbours(t *testing.T) {
	if got, want := Neighbours(250, 256), []int{251, 252, 253, 254, 2, 10, 26, 58, 122}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	odd := func(rank int) bool { return rank%2 == 1 }
	if got, want := neighboursAmong(1, 32, odd), []int{3, 5, 7, 9, 17}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestParseStatus(t *testing.T) {
	line := func(state, flags, threads string) []byte {
		return []byte("7 (a) Z (b) " + state + " 1 7 7 0 -1 " + flags + " 0 0 0 0 0 0 0 0 20 0 " + threads + " 0 555 0")
	}
	for _, c := range []struct {
		line  []byte
		dying bool
	}{{line("T", "0", "5"), false}, {line("Z", "4", "3"), false}, {line("Z", "4", "1"), true}, {line("R", "1028", "5"), true}} {
		if got, ok := parseStatus(c.line); !ok || string(got.started) != "555" || got.dying != c.dying {
			t.Errorf("%s: got %+v, %v", c.line, got, ok)
		}
	}
}

func TestAReusedPIDIsAnotherProcess(t *testing.T) {
	self := Self()
	earlier := Process{self.PID, "earlier", self.Namespace}
	if !self.visible(self) || self.follow().ended() || !earlier.follow().ended() {
		t.Errorf("%+v is taken for %+v", earlier, self)
	}
}

func TestFollowingAProcessAllocatesNothing(t *testing.T) {
	process := new(Self()).follow()
	if allocations := testing.AllocsPerRun(10, func() { process.ended() }); allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}

func TestHistoryForgetsOnlyOldAnnouncements(t *testing.T) {
	var h history
	h.add(Departure{Rank: 1}.frame())
	for number := range uint64(3 * keptAnnouncements) {
		h.add(announcement{number: number}.frame())
	}
	if len(h.frames) != 1+keptAnnouncements || h.frames[0][0] != departureFrame {
		t.Errorf("%d frames are left", len(h.frames))
	}
}

func FuzzNews(f *testing.F) {
	const header, size = 5, 4
	f.Add(Departure{Rank: 3, Connection: "from a to b"}.frame()[header:])
	f.Add(announcement{2, 9, 0, "news"}.frame()[header:])
	f.Fuzz(func(t *testing.T, body []byte) {
		d, _ := decodeDeparture(body, size)
		a, _ := decodeAnnouncement(body, size)
		if min(d.Rank, a.origin) < 0 || max(d.Rank, a.origin) >= size {
			t.Errorf("decoded %+v and %+v", d, a)
		}
	})
}

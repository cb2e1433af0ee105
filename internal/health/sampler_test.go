package health

import (
	"testing"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

func TestAGPUsClockIsMovedToTheHosts(t *testing.T) {
	const start, period = 1 << 60, 1000
	for _, lead := range []int64{0, 5_000_000, 7 - start} {
		c := deviceClock{lastSample: start}
		var entries []Entry
		for i := range int64(period) { // calls fall anywhere between two samples
			at := start + i*period + i*37%period
			entries = []Entry{{Started: uint64(at + lead), Finished: uint64(at + lead)}}
			c.adjust(entries, start+(i+1)*period, start+(i+1)*period)
			if c.toHost(entries); max(int64(entries[0].Started)-at, at-int64(entries[0].Started)) > period {
				t.Fatalf("with a lead of %d, %d became %d", lead, at, entries[0].Started)
			}
		}
		if miss := c.offset + lead; miss < -2 || miss > 2 {
			t.Errorf("a lead of %d is missed by %d", lead, miss)
		}
	}
}

func TestCallsBetweenSamplesCountAsThoseThatWereSeen(t *testing.T) {
	sum := new(call.Shape{Collective: plan.AllReduce, Type: reduce.Int32, Count: 2}).Pack()
	barrier := new(call.Shape{Collective: plan.Barrier}).Pack()
	var s sampler
	entries := []Entry{{1000, sum, 0, 1, 2}, {1001, barrier, 0, 2, 3}, {1002, sum, 0, 3, 0}}
	for range 2 {
		s.count(int(DeviceCollectives), entries)
	}
	if got := *s.tallies.Of(sum); got != (Tally{Calls: 500, Bytes: 4000, Time: 500}) || s.tallies.Of(barrier).Calls != 501 {
		t.Errorf("got %+v and %+v", got, s.tallies.Of(barrier))
	}
}

func TestACallLogKeepsTheLatest(t *testing.T) {
	l := CallLog{Limit: 3}
	for _, number := range []uint64{1, 2, 3, 4, 4, 5} {
		l.Add(Entry{Number: number})
	}
	if got := l.Entries(); len(got) != 3 || got[0].Number != 3 || got[2].Number != 5 {
		t.Errorf("got %v", got)
	}
}

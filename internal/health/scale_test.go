package health

import (
	"encoding/json"
	"slices"
	"testing"

	"github.com/shoal/shoal/internal/bootstrap"
)

func TestTheBriefsOf16384RanksAreSmallAndNameTheLateOne(t *testing.T) {
	const size, late = 16384, 9000
	counts := make([]int, FlightRecorderLength)
	all := briefs{Ranks: make([]*brief, size), Common: map[string]json.RawMessage{}}
	for rank := range size {
		r := reportOf(1, counts...)
		r.Waits = []Wait{{Number: FlightRecorderLength, Peer: (rank + 1) % size, Progress: uint64(rank)}}
		if rank == late {
			r = reportOf(1, counts[1:]...)
		}
		for i := range r.Calls[HostCollectives] { // no two ranks have the same times
			entry := &r.Calls[HostCollectives][i]
			entry.Started, entry.Finished = uint64(1+rank), uint64(2+rank)
		}
		all.add(rank, briefOf(r))
	}
	if encoded := encodeShared(all); len(all.Common) != 2 || len(encoded) > 32*size || len(encoded) > bootstrap.MaxMessage {
		t.Errorf("%d lists of calls, in %d bytes", len(all.Common), len(encoded))
	}
	reports := all.reports()
	graph := reports.WaitGraph()
	everyone := make([]int, size)
	for rank := range everyone {
		everyone[rank] = rank
	}
	if idle, blocked := graph.follow(everyone...); !slices.Equal(idle, []int{late}) || len(blocked) != size-1 || len(graph.lacking) != 1 {
		t.Errorf("%v are idle, and %d blocked", idle, len(blocked))
	}
	if d := findDispute(reports); d != nil {
		t.Errorf("found %+v", d)
	}
}

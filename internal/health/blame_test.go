package health

import (
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/fault"
)

// reportOf has made collectives of the given counts, the first with the given number.
func reportOf(first uint64, counts ...int) *Report {
	var recorder FlightRecorder
	for i, count := range counts {
		recorder.Record(first+uint64(i), new(call.Shape{Count: count}).Pack())
	}
	return &Report{Calls: Calls{HostCollectives: recorder.RecentInto(nil)}}
}

func TestTheEarliestDisputeIsFoundAcrossTheWrap(t *testing.T) {
	const last = ^uint64(0)
	d := findDispute(Reports{reportOf(last, 1, 2), reportOf(last, 7, 8), reportOf(last, 1), nil})
	if d == nil || d.number != last || !slices.Equal(d.largest().ranks, []int{0, 2}) || !slices.Equal(d.absent, []int{3}) {
		t.Errorf("got %+v", d)
	}
}

func TestAWaitWithoutAPeerIsForWhoeverIsSilent(t *testing.T) {
	reports := Reports{reportOf(1, 4), reportOf(1, 4), reportOf(1, 4)}
	reports[0].Waits = []Wait{{Number: 1, Peer: 0}}
	if awaited := reports.WaitGraph().Awaited(0, MostAwaited); len(awaited) > 0 {
		t.Errorf("got %v", awaited)
	}
	reports[2] = nil
	if idle, _ := reports.WaitGraph().follow(0); !slices.Equal(idle, []int{2}) {
		t.Errorf("got %v", idle)
	}
}

func TestAChildsFaultGetsItsParentsNumbers(t *testing.T) {
	err := fault.Rename(Explain(&bootstrap.DepartedError{Rank: 1}, nil), func(c fault.Culprit) fault.Culprit {
		return fault.Culprit{Rank: 4 * c.Rank, JobRank: 4 * c.Rank, Host: "b", PID: 11}
	})
	if failure, ok := errors.AsType[*fault.Error](err); !ok || failure.Culprits[0].Rank != 4 || !strings.Contains(err.Error(), "rank 4 (b, pid 11)") {
		t.Errorf("got %v", err)
	}
}

func TestNewsOfManyCulpritsFits(t *testing.T) {
	news := encodeNews(Report{Fault: &fault.Error{Kind: fault.Timeout, Culprits: make([]fault.Culprit, bootstrap.MaxRanks)}})
	var r Report
	if err := json.Unmarshal(news, &r); err != nil || len(news) > bootstrap.MaxNews || len(r.Fault.Culprits) == 0 {
		t.Errorf("got %d bytes: %v", len(news), err)
	}
}

func TestAFullFinalStatusFits(t *testing.T) {
	const most = ^uint64(0)
	entries := slices.Repeat([]Entry{{most, new(call.Shape{Root: -1, Count: -1}).Pack(), most, most, most}}, FlightRecorderLength)
	if finalStatus := encode(Report{Calls: Calls{entries, entries, entries, entries}}); len(finalStatus) > bootstrap.MaxNews*7/8 {
		t.Errorf("%d bytes leave no room for a fault", len(finalStatus))
	}
}

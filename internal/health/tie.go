package health

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"sync"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/fault"
)

// In a pair, which many meshes are made of, a mismatch has no majority. Both sides stay the culprits, but the rest of
// the job often shows which of them has gone astray.

// twinCall asks a worker which call it made under a number, in a group like the one that is in dispute.
type twinCall struct {
	Label  string
	Size   int
	Track  Track
	Number uint64
	Except string // the name of the one in dispute
}

// breakTie returns the side that most likely differs from what the program means to do, or nil.
func (m *Monitor) breakTie(d *dispute) *fault.Error {
	if len(d.groups) != 2 || len(d.groups[0].ranks) != len(d.groups[1].ranks) || len(m.siblings()) == 0 {
		return nil
	}
	odd, why := oddSide(d, m.twinCalls(d)), "other groups of that name made the other call"
	if odd == nil {
		odd, why = oddSide(d, m.earlierCalls(d)), "the group has made the other call before, and this one not"
	}
	if odd == nil {
		return nil
	}
	origin := &fault.Error{Kind: fault.Mismatch}
	for _, rank := range odd.ranks {
		origin.Culprits = append(origin.Culprits, m.culprit(rank, odd.String()))
	}
	origin.Detail = fmt.Sprintf("%s is most likely the one that differs, because %s", fault.JoinSome(origin.Culprits, ", "), why)
	return origin
}

// oddSide returns the side whose call is not among the usual ones, if the other's is.
func oddSide(d *dispute, usual []call.Packed) *callGroup {
	isUsual := func(side int) bool { return d.groups[side].step == "" && slices.Contains(usual, d.groups[side].shape) }
	for side := range 2 {
		if !isUsual(side) && isUsual(1-side) && d.groups[side].step == "" {
			return &d.groups[side]
		}
	}
	return nil
}

func (m *Monitor) earlierCalls(d *dispute) (shapes []call.Packed) {
	for _, entry := range m.Report().Calls[d.track] {
		if int64(entry.Number-d.number) < 0 {
			shapes = append(shapes, entry.Shape)
		}
	}
	return shapes
}

// twinCalls asks a few of the ranks that this worker meets elsewhere. A mesh gives the groups of an axis one name.
func (m *Monitor) twinCalls(d *dispute) (shapes []call.Packed) {
	if m.group.Label() == "" {
		return nil
	}
	q := encode(question{Want: wantTwinCall, Twin: twinCall{m.group.Label(), m.Size(), d.track, d.number, m.Name()}})
	asked := map[string]bool{m.group.Worker(m.group.Rank()): true}
	var mu sync.Mutex
	var asking sync.WaitGroup
	for _, other := range m.siblings() {
		var ranks []int
		for rank := 0; rank < other.Size() && len(asked) <= 2*mostSuspects; rank++ {
			if worker := other.group.Worker(rank); !asked[worker] {
				asked[worker], ranks = true, append(ranks, rank)
			}
		}
		asking.Go(func() {
			other.askEach(m.healthy, ranks, answerTime, func(ctx context.Context, rank int) {
				var theirs []call.Packed
				if answer, err := other.ask(ctx, rank, q); err == nil && json.Unmarshal(answer, &theirs) == nil {
					mu.Lock()
					defer mu.Unlock()
					shapes = append(shapes, theirs...)
				}
			})
		})
	}
	asking.Wait()
	return shapes
}

func (m *Monitor) answerTwinCall(t twinCall) (shapes []call.Packed) {
	for _, twin := range append(m.siblings(), m) {
		if twin.group.Label() == t.Label && twin.Size() == t.Size && twin.Name() != t.Except && t.Track.collective() {
			if entry, found := findEntry(twin.Report().Calls[t.Track], t.Number); found {
				shapes = append(shapes, entry.Shape)
			}
		}
	}
	return shapes
}

package health

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan"
)

// The ranks that are yet to make a disputed call get this long to show which side is the odd one out.
const (
	voteTime  = 300 * time.Millisecond
	votePause = 20 * time.Millisecond
)

// compareWith returns a fault if one of the ranks made a different call from this one's.
func (m *Monitor) compareWith(ranks ...int) *fault.Error {
	found := findDispute(m.collect(m.healthy, ranks...))
	if found == nil {
		return nil
	}
	return m.settle(found)
}

// settle asks all ranks about a dispute that some have shown.
func (m *Monitor) settle(found *dispute) *fault.Error {
	return cmp.Or(m.settleDispute(), m.blameMinority(found))
}

// settleDispute compares the calls of all ranks, and returns nil if they agree.
func (m *Monitor) settleDispute() *fault.Error {
	for start := time.Now(); ; time.Sleep(votePause) {
		d := findDispute(m.collectAll(m.healthy))
		if d == nil {
			return nil
		}
		decided := len(d.absent) == 0 || 2*len(d.largest().ranks) > m.group.Size()
		if decided || time.Since(start) > voteTime || m.Err() != nil {
			return m.blameMinority(d)
		}
	}
}

// dispute is a collective on which ranks differ.
type dispute struct {
	track  Track
	number uint64
	groups []callGroup // smallest first
	absent []int       // ranks whose call is not known
}

func (d *dispute) largest() callGroup { return d.groups[len(d.groups)-1] }

// callGroup is the ranks that made the same call.
type callGroup struct {
	choice
	ranks []int
}

// choice is the call that a rank made: a collective, or a step in its place.
type choice struct {
	shape call.Packed
	step  string
}

func (c choice) String() string {
	if c.step != "" {
		return c.step
	}
	return c.shape.Unpack().String()
}

func sortGroups(groups []callGroup) {
	slices.SortStableFunc(groups, func(a, b callGroup) int { return len(a.ranks) - len(b.ranks) })
}

// findDispute returns the earliest collective on which the reports differ, or nil.
func findDispute(reports Reports) *dispute {
	for track := Track(0); track.collective(); track++ {
		byNumber := map[uint64][]callGroup{}
		var d *dispute
		for rank, r := range reports {
			if r == nil {
				continue
			}
			for _, entry := range r.Calls[track] {
				groups := addToGroup(byNumber[entry.Number], choice{shape: entry.Shape}, rank)
				byNumber[entry.Number] = groups
				if len(groups) > 1 && (d == nil || int64(entry.Number-d.number) < 0) {
					d = &dispute{track: track, number: entry.Number}
				}
			}
		}
		if d != nil {
			d.groups, d.absent = byNumber[d.number], reports.without(track, d.number)
			sortGroups(d.groups)
			return d
		}
	}
	return findStepDispute(reports)
}

func (reports Reports) without(track Track, number uint64) (ranks []int) {
	for rank, r := range reports {
		if r == nil || !slices.ContainsFunc(r.Calls[track], func(e Entry) bool { return e.Number == number }) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

func addToGroup(groups []callGroup, made choice, rank int) []callGroup {
	i := slices.IndexFunc(groups, func(f callGroup) bool { return f.choice == made })
	if i < 0 {
		return append(groups, callGroup{made, []int{rank}})
	}
	groups[i].ranks = append(groups[i].ranks, rank)
	return groups
}

func (m *Monitor) blameMinority(d *dispute) *fault.Error {
	failure, findings := m.blameGroups(d.groups)
	var absent string
	if len(d.absent) > 0 {
		absent = fmt.Sprintf(" (no such call is known of rank %s)", fault.JoinSome(m.jobRanks(d.absent), ", "))
	}
	failure.Detail = fmt.Sprintf("as %v %d, %s%s; every rank must make the same calls in the same order", d.track, d.number, findings, absent)
	if odd := m.breakTie(d); odd != nil {
		odd.Detail = fmt.Sprintf("%s: %s", odd.Detail, failure.Detail)
		failure.Origin, failure.Detail = odd, odd.Detail
	}
	return failure
}

// blameGroups blames every rank outside the largest group, and all of them if there is a tie.
func (m *Monitor) blameGroups(groups []callGroup) (_ *fault.Error, findings string) {
	largest := len(groups) - 1
	tie := len(groups[largest].ranks) == len(groups[largest-1].ranks)
	failure := &fault.Error{Kind: fault.Mismatch}
	var each []string
	for i, f := range groups {
		members := make([]fault.Culprit, len(f.ranks))
		for j, rank := range f.ranks {
			members[j] = m.culprit(rank, f.String())
		}
		if i < largest || tie {
			failure.Culprits = append(failure.Culprits, members...)
		}
		each = append(each, fmt.Sprintf("%s called %v", fault.JoinSome(members, ", "), f.choice))
	}
	return failure, fault.JoinSome(each, ", but ")
}

// BlameSteps returns the mismatch of ranks that have met in steps with these names, or nil if all are the same.
func (m *Monitor) BlameSteps(names []string) error {
	var groups []callGroup
	for rank, name := range names {
		if name != "" { // nothing is known of the rank
			groups = addToGroup(groups, choice{step: name}, rank)
		}
	}
	if len(groups) == 1 {
		return nil
	}
	sortGroups(groups)
	failure, findings := m.blameGroups(groups)
	failure.Detail = findings + "; every rank must make the same calls in the same order"
	return failure
}

// diagnoseRejection explains a message whose signature was not the expected one.
func (m *Monitor) diagnoseRejection(w Wait) *fault.Error {
	shape := w.Shape.Unpack()
	self, peer := m.culprit(m.group.Rank(), m.spell(shape)), m.culprit(w.Peer, "")
	var detail string
	if shape.IsTransfer() {
		sent := call.TransferShape(w.Got)
		sent.Collective, sent.Root = plan.Send, int32(self.Rank)
		peer.Call = m.spell(sent)
		detail = fmt.Sprintf("%v called %s, but %v called %s; give both the same count and type",
			peer, peer.Call, self, self.Call)
	} else if failure := m.settleDispute(); failure != nil {
		return failure
	} else if shape.Form&call.PerRankCounts != 0 {
		// A message's signature is the call's plus the length of its part.
		signature, size := w.Shape.Signature(w.Number), int64(shape.Type.Size())
		peer.Call = self.Call
		detail = fmt.Sprintf("in %v, %v has a count of %d where %v has %d; make the ranks' counts agree",
			w, peer, int64(w.Got-signature)/size, self, int64(w.Want-signature)/size)
	} else {
		detail = fmt.Sprintf("in %v, %v got a message that %v sent in another call", w, self, peer)
	}
	return &fault.Error{Kind: fault.Mismatch, Culprits: slices.CompactFunc([]fault.Culprit{peer, self}, sameRank), Detail: detail}
}

func sameRank(a, b fault.Culprit) bool {
	return a.Rank == b.Rank
}

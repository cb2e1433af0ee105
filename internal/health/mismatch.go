package health

import (
	"context"
	"fmt"
	"slices"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
)

// compareWith returns a fault if one of the ranks made a different call from this one's.
func (m *Monitor) compareWith(ctx context.Context, ranks ...int) *Fault {
	reports := m.collect(ctx, ranks...)
	fault := m.findMismatch(reports)
	if fault == nil {
		return nil
	}
	// Only the other ranks' calls can tell which side is the odd one out.
	if wider := m.findMismatch(m.collectAll(ctx)); wider != nil {
		return wider
	}
	return fault
}

// faction is the ranks that made the same call.
type faction struct {
	shape call.Packed
	ranks []int
}

// findMismatch returns a fault for the earliest collective on which the reports differ, or nil.
func (m *Monitor) findMismatch(reports []*report) *Fault {
	for track := Track(0); track.collective(); track++ {
		byNumber := map[uint64][]faction{}
		var earliest uint64
		found := false
		for rank, r := range reports {
			if r == nil {
				continue
			}
			for _, entry := range r.Calls[track] {
				factions := enlist(byNumber[entry.Number], entry.Shape, rank)
				byNumber[entry.Number] = factions
				if len(factions) > 1 && (!found || int64(entry.Number-earliest) < 0) {
					earliest, found = entry.Number, true
				}
			}
		}
		if found {
			return m.blameMinority(track, earliest, byNumber[earliest])
		}
	}
	return nil
}

func enlist(factions []faction, shape call.Packed, rank int) []faction {
	i := slices.IndexFunc(factions, func(f faction) bool { return f.shape == shape })
	if i < 0 {
		return append(factions, faction{shape, []int{rank}})
	}
	factions[i].ranks = append(factions[i].ranks, rank)
	return factions
}

// blameMinority blames every rank outside the largest faction, and all of them if there is a tie.
func (m *Monitor) blameMinority(track Track, number uint64, factions []faction) *Fault {
	slices.SortStableFunc(factions, func(a, b faction) int { return len(a.ranks) - len(b.ranks) })
	largest := len(factions) - 1
	tie := len(factions[largest].ranks) == len(factions[largest-1].ranks)
	fault := &Fault{Kind: Mismatch}
	var findings []string
	for i, f := range factions {
		shape := f.shape.Unpack().String()
		members := make([]Culprit, len(f.ranks))
		for j, rank := range f.ranks {
			members[j] = m.culprit(rank, shape)
		}
		if i < largest || tie {
			fault.Culprits = append(fault.Culprits, members...)
		}
		findings = append(findings, fmt.Sprintf("%s called %s", joinSome(members, ", "), shape))
	}
	fault.Detail = fmt.Sprintf("as %s %d, %s; every rank must make the same calls in the same order",
		trackNames[track], number, joinSome(findings, ", but "))
	return fault
}

// diagnoseRejection explains a message whose signature was not the expected one.
func (m *Monitor) diagnoseRejection(ctx context.Context, w Wait) *Fault {
	shape := w.Shape.Unpack()
	self, peer := m.culprit(m.group.Rank(), shape.String()), m.culprit(w.Peer, "")
	var detail string
	if shape.IsTransfer() {
		sent := call.TransferShape(w.Got)
		sent.Collective, sent.Root = plan.Send, int32(self.Rank)
		peer.Call = sent.String()
		detail = fmt.Sprintf("%v called %s, but %v called %s; give both the same count and type",
			peer, peer.Call, self, self.Call)
	} else if fault := m.findMismatch(m.collectAll(ctx)); fault != nil {
		return fault
	} else if shape.Form&call.PerRankCounts != 0 {
		// A message's signature is the call's plus the length of its part.
		signature, size := w.Shape.Signature(w.Number), int64(shape.Type.Size())
		peer.Call = self.Call
		detail = fmt.Sprintf("in %v, %v has a count of %d where %v has %d; make the ranks' counts agree",
			w, peer, int64(w.Got-signature)/size, self, int64(w.Want-signature)/size)
	} else {
		detail = fmt.Sprintf("in %v, %v got a message that %v sent in another call", w, self, peer)
	}
	return &Fault{Kind: Mismatch, Culprits: []Culprit{peer, self}, Detail: detail}
}

package host

import (
	"unsafe"

	"github.com/shoal/shoal/internal/call"
)

// routing is the words of a caller's routing. Package call explains them.
type routing struct {
	set   *call.ExpertSet
	words []uint32
}

func (r routing) tokens(rank int) int {
	return min(int(r.words[call.RoutingTokens+rank]), r.set.MaxTokens)
}

// own returns the experts of this rank's entries.
func (r routing) own() []uint32 { return r.words[r.set.Own:][:r.tokens(r.set.Rank)*r.set.TopK] }

// places returns those of a rank's entries in an order.
func (r routing) places(order, rank int) []uint32 {
	first := r.set.Places[order]
	if order < call.TokensOut {
		first += rank * r.set.MaxEntries()
	}
	return r.words[first:][:r.tokens(rank)*r.set.TopK]
}

func (r routing) starts(order int) []uint32 { return r.words[r.set.Starts[order]:][:r.set.Ranks+1] }

func (r routing) check(c *call.ExpertCall) error {
	switch rows, tokens := int(r.words[call.RoutingRows]), r.tokens(r.set.Rank); {
	case r.words[call.RoutingSeal] != r.set.Seal:
		return call.ExpertError(call.NoRouting, 0, 0, 0)
	case tokens != c.TokenCount:
		return call.ExpertError(call.OtherTokenCount, 0, int64(c.TokenCount), int64(tokens))
	case rows > c.RowLimit:
		return call.ExpertError(call.TooManyRows, 0, int64(rows), int64(c.RowLimit))
	}
	return nil
}

// entriesOf returns a rank's count of tokens and its entries, as they travel.
func (x *Experts) entriesOf(rank int) (tokens *uint32, entries []uint16) {
	header := unsafe.Add(x.at(x.set.Entries), rank*x.set.EntriesBytes())
	return (*uint32)(header), unsafe.Slice((*uint16)(unsafe.Add(header, call.EntriesHeaderBytes)), (x.set.EntriesBytes()-call.EntriesHeaderBytes)/2)
}

func listEntries[ID int32 | int64](x *Experts, c *call.ExpertCall) error {
	set, local := x.set, x.set.Local()
	tokens, entries := x.entriesOf(set.Rank)
	*tokens = uint32(c.TokenCount)
	ids := elementsOf[ID](c.IDs)
	for entry, expert := range ids {
		if expert == -1 {
			entries[entry] = call.DroppedEntry
			continue
		}
		if expert < 0 || expert >= ID(set.Experts) {
			return call.ExpertError(call.ExpertOutOfRange, int64(entry/set.TopK), int64(expert), int64(set.Experts))
		}
		entries[entry] = uint16(expert)
		lowest := expert - expert%ID(local)
		for _, earlier := range ids[entry-entry%set.TopK : entry] {
			if uint(earlier-lowest) < uint(local) {
				entries[entry] |= call.RepeatedRank
			}
		}
	}
	// Kernels read whole packs.
	for entry := len(ids); entry%(call.ChunkAlignment/2) != 0; entry++ {
		entries[entry] = call.DroppedEntry
	}
	return nil
}

// keyOf returns what an order sorts an entry by, or -1 if it leaves the entry out.
func (x *Experts) keyOf(order, rank int, entry uint16) int {
	set, expert := x.set, int(entry&^call.RepeatedRank)
	switch local := expert - set.Rank*x.local; {
	case expert >= set.Experts || entry&call.RepeatedRank != 0 && (order == call.TokensIn || order == call.TokensOut):
		return -1
	case order >= call.TokensOut:
		return expert / x.local
	case local < 0 || local >= x.local:
		return -1
	case order == call.ByExpert:
		return local
	}
	return rank
}

// sort writes the places of an order, and returns where each key starts and the last ends.
func (x *Experts) sort(r routing, order int) []uint32 {
	first, end, keys := 0, x.set.Ranks, x.set.Ranks
	if order == call.ByExpert {
		keys = x.local
	} else if order >= call.TokensOut {
		first, end = x.set.Rank, x.set.Rank+1
	}
	// A key's count is kept two places up, so that placing its entries leaves each start in its own place.
	next := x.sorting[:keys+2]
	clear(next)
	for rank := first; rank < end; rank++ {
		_, entries := x.entriesOf(rank)
		for i, places := 0, r.places(order, rank); i < len(places); i++ {
			key := x.keyOf(order, rank, entries[i])
			if places[i] = uint32(key); key >= 0 {
				next[key+2]++
			}
		}
	}
	for key := 2; key < len(next); key++ {
		next[key] += next[key-1]
	}
	for rank := first; rank < end; rank++ {
		places := r.places(order, rank)
		for i, key := range places {
			if key != call.Nowhere {
				places[i] = next[key+1]
				next[key+1]++
			}
		}
	}
	return next[:keys+1]
}

// route writes the routing and the counts, from all ranks' entries.
func (x *Experts) route(r routing, c *call.ExpertCall) error {
	for rank := range x.set.Ranks {
		tokens, _ := x.entriesOf(rank)
		r.words[call.RoutingTokens+rank] = *tokens
	}
	_, entries := x.entriesOf(x.set.Rank)
	for i, own := 0, r.own(); i < len(own); i++ {
		if own[i] = uint32(entries[i] &^ call.RepeatedRank); own[i] == call.DroppedEntry {
			own[i] = call.Nowhere
		}
	}
	starts := x.sort(r, call.ByExpert)
	r.words[call.RoutingSeal], r.words[call.RoutingCall], r.words[call.RoutingRows] = x.set.Seal, 0, starts[x.local]
	for i, counts := 0, elementsOf[uint32](c.Counts); i < len(counts); i++ {
		counts[i] = starts[i+1] - starts[i]
	}
	for order := call.ByExpert + 1; order < call.NumOrders; order++ {
		copy(r.starts(order), x.sort(r, order))
	}
	return r.check(c)
}

// writeLayouts gives the all-to-all that follows its counts and offsets. Nothing goes to the rank itself.
func (x *Experts) writeLayouts(r routing, c *call.ExpertCall, out, in int) {
	ranks, elements := x.set.Ranks, x.set.WireBytes(c.RowType)/c.RowType.Size()
	layouts := unsafe.Slice((*int)(x.at(x.set.Layouts)), 4*ranks)
	for side, order := range [...]int{out, in} {
		counts, offsets, starts := layouts[2*side*ranks:], layouts[(2*side+1)*ranks:], r.starts(order)
		for peer := range ranks {
			counts[peer], offsets[peer] = int(starts[peer+1]-starts[peer])*elements, int(starts[peer])*elements
		}
		counts[x.set.Rank] = 0
	}
}

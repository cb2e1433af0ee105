package mem

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
)

func TestARegionFindsARegistrationThatCoversIt(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		place := rapid.UintptrRange(0, 30)
		var r Registry
		for row := range rapid.IntRange(0, 8).Draw(t, "registrations") {
			start := place.Draw(t, "start")
			r.insert(&Registration{start: start, end: start + place.Draw(t, "bytes"), row: row, complete: rapid.Bool().Draw(t, "complete")})
		}
		region, collective := call.Region{Device: place.Draw(t, "address"), Bytes: int(place.Draw(t, "length"))}, rapid.Bool().Draw(t, "collective")
		covers := func(g *Registration) bool {
			return g.start <= region.Device && region.Device+uintptr(region.Bytes) <= g.end && (g.complete || !collective)
		}
		row := r.Row(&region, collective)
		found := slices.ContainsFunc(r.usable, func(g *Registration) bool { return covers(g) && g.row == int(row) })
		if !found && (row != kernels.Unregistered || slices.ContainsFunc(r.usable, covers)) {
			t.Fatalf("got row %d", row)
		}
	})
}

func TestASpanSetHoldsWhatWasAddedAndNotRemoved(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var set spanSet
		var held [40]bool
		draw := func() span {
			start := rapid.UintptrRange(0, 30).Draw(t, "start")
			return span{start, start + rapid.UintptrRange(1, 9).Draw(t, "bytes")}
		}
		for range 12 {
			changed, add := draw(), rapid.Bool().Draw(t, "add")
			if add {
				set = set.with(changed)
			} else {
				set = set.without(changed)
			}
			for address := changed.start; address < changed.end; address++ {
				held[address] = add
			}
			if asked := draw(); set.contains(asked) == slices.Contains(held[asked.start:asked.end], false) {
				t.Fatalf("%v is wrong about %v", set, asked)
			}
		}
	})
}

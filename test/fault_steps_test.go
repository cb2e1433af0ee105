package test

import (
	"testing"
	"time"

	"github.com/shoal/shoal"
)

func TestSplitAgainstAnotherCallIsAMismatch(t *testing.T) {
	inVenues(t, func(t *testing.T, v venue) {
		for name, odd := range map[string]cue{"a collective": {Act: sumOnce, Count: 8}, "another step": {Act: allocate}} {
			for _, oddFirst := range []bool{true, false} {
				t.Run(name, func(t *testing.T) {
					c := v.open(t, 4)
					c.succeed(cue{Act: sumOnce, Count: 5})
					starts := []func() func() map[int]ending{
						func() func() map[int]ending { return c.start(odd, 2) },
						func() func() map[int]ending { return c.start(cue{Act: pairUp}, 0, 1, 3) },
					}
					if !oddFirst {
						starts[0], starts[1] = starts[1], starts[0]
					}
					early := starts[0]()
					time.Sleep(500 * time.Millisecond)
					for _, wait := range []func() map[int]ending{starts[1](), early} {
						endings := c.within(time.Second, wait)
						c.wantBlame(endings, shoal.ErrMismatch, 2)
						c.wantWords(endings, "called Split")
					}
				})
			}
		}
	}, overSharedMemory, inOneGPUContext)
}

// sumThenSplit has the sum under way while the rank waits in Split, which is no mismatch.
var sumThenSplit = defineAct("sum, then split", func(a *actor, c cue) (err error) {
	time.Sleep(c.Delay)
	var sum shoal.Handle
	data := a.fill(8, 1)
	if err := a.AllReduce(a.ctx, data, data, shoal.Sum, shoal.Async(&sum)); err != nil {
		return err
	}
	if a.other, err = a.Split(a.ctx, -1, 0); err != nil {
		return err
	}
	return sum.Wait(a.ctx)
})

func TestACollectiveUnderWayDuringSplitIsNoMismatch(t *testing.T) {
	inVenues(t, func(t *testing.T, v venue) {
		c := v.open(t, 3)
		wait := c.start(cue{Act: sumThenSplit}, 0, 1)
		c.succeed(cue{Act: sumThenSplit, Delay: time.Second}, 2)
		c.wantSuccess(wait())
	}, overSharedMemory, inOneGPUContext)
}

// shrinkWithout excludes the ranks whose bits are set in Count.
var shrinkWithout = defineAct("shrink without", func(a *actor, c cue) error {
	var excluded []int
	for rank := range a.Size() {
		if c.Count>>rank&1 != 0 {
			excluded = append(excluded, rank)
		}
	}
	smaller, err := a.Shrink(a.ctx, excluded)
	if err != nil {
		return err
	}
	defer smaller.Close()
	return smaller.Barrier(a.ctx)
})

func TestShrinkWithDifferentListsIsAMismatch(t *testing.T) {
	t.Parallel()
	for name, failed := range map[string]bool{"healthy": false, "after a failure": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := overSharedMemory.open(t, 5)
			if failed {
				c.processes[4].kill()
				c.wantBlame(c.start(cue{Act: awaitError}, 0, 1, 2, 3)(), shoal.ErrRankLost, 4)
			}
			odd := c.start(cue{Act: shrinkWithout, Count: 1<<4 | 1<<3}, 1)
			for _, wait := range []func() map[int]ending{c.start(cue{Act: shrinkWithout, Count: 1 << 4}, 0, 2, 3), odd} {
				endings := c.within(time.Second, wait)
				c.wantBlame(endings, shoal.ErrMismatch, 1)
				c.wantWords(endings, "without ranks [3 4]", "without ranks [4]")
			}
			c.succeed(cue{Act: shrinkWithout, Count: 1 << 4}, 0, 1, 2, 3)
		})
	}
}

func TestSplitAgainstShrinkIsAMismatch(t *testing.T) {
	t.Parallel()
	c := overSharedMemory.open(t, 4)
	shrinking := c.start(cue{Act: shrinkWithout, Count: 1 << 3}, 1, 2)
	endings := c.within(time.Second, c.start(cue{Act: pairUp}, 0))
	c.wantBlame(endings, shoal.ErrMismatch, 0)
	c.wantWords(endings, "called Split", "called Shrink")
	c.succeed(cue{Act: shrinkWithout, Count: 1 << 3}, 0)
	c.wantSuccess(shrinking())
}

func TestShrinksOneAfterAnotherAreNoMismatch(t *testing.T) {
	t.Parallel()
	c := overSharedMemory.open(t, 3)
	withRank2 := c.start(cue{Act: shrinkWithout, Count: 1 << 1}, 2)
	withRank1 := c.start(cue{Act: shrinkWithout, Count: 1 << 2}, 0)
	time.Sleep(time.Second)
	c.succeed(cue{Act: shrinkWithout, Count: 1 << 2}, 1)
	c.wantSuccess(withRank1())
	c.succeed(cue{Act: shrinkWithout, Count: 1 << 1}, 0)
	c.wantSuccess(withRank2())
}

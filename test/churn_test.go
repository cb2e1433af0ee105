package test

import (
	"errors"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/shoal/shoal"
)

// churn has three threads, whose communicators overlap, each make, abort and close Count more.
var churn = defineAct("churn", func(a *actor, c cue) error {
	var lanes errgroup.Group
	for axis := range 3 {
		lane, err := a.Split(a.ctx, a.Rank()>>axis&1, 0)
		if err != nil {
			return err
		}
		lanes.Go(func() (err error) {
			for round := 0; round < c.Count && err == nil; round++ {
				err = a.abortBesideACall(lane, round)
			}
			return errors.Join(err, lane.Close())
		})
	}
	return errors.Join(a.Close(), lanes.Wait())
})

func (a *actor) abortBesideACall(lane *shoal.Comm, round int) error {
	doomed, err := lane.Split(a.ctx, 0, 0)
	if err != nil {
		return err
	}
	half, err := lane.Split(a.ctx, (lane.Rank()+round)%2, 0)
	if err != nil {
		return err
	}
	if lane.Rank() == round%lane.Size() {
		doomed.Abort()
	}
	return errors.Join(half.Barrier(a.ctx), lane.Barrier(a.ctx), half.Close(), doomed.Close())
}

func TestCommunicatorsThatShareConnectionsEndIndependently(t *testing.T) {
	inVenues(t, func(t *testing.T, v venue) {
		t.Parallel()
		c := v.open(t, 6)
		before := c.highest(cue{Act: countDescriptors})
		c.succeed(cue{Act: churn, Count: 8})
		if after := c.highest(cue{Act: countDescriptors}); after >= before {
			t.Errorf("%.0f descriptors are open, and one communicator took %.0f", after, before)
		}
	}, overSharedMemory, overBoth)
}

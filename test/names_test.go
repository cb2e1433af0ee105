package test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/health"
)

var (
	makeID = defineAct("make ID", func(*actor, cue) error {
		id, err := shoal.NewID()
		if err == nil {
			err = fmt.Errorf("%x", id) // an ending has no other text
		}
		return err
	})

	// joinAside joins a pair that has nothing to do with any other communicator.
	joinAside = defineAct("join aside", func(a *actor, c cue) (err error) {
		var id []byte
		if _, err = fmt.Sscanf(c.Name, "%x", &id); err == nil {
			a.other, err = shoal.Join(a.ctx, shoal.ID(id), c.Rank, 2, shoal.Named(`rank 0's "pair"`))
		}
		return err
	})
)

func TestAJoinedGroupTakesItsRanksFromTheLauncher(t *testing.T) {
	t.Parallel()
	c := &cast{t: t, processes: actorRole.startJob(t, 4)}
	id := c.start(cue{Act: makeID}, 3)()[3].Message
	first := c.start(cue{Act: joinAside, Name: id}, 3)
	c.succeed(cue{Act: joinAside, Name: id, Rank: 1}, 2)
	c.wantSuccess(first())
	endings := c.start(cue{Act: meetPartner, Deadline: deadline}, 2)()
	c.wantWords(endings, `timed out: rank 3 (group "rank 0's \"pair\"", member 0, `, `Rank 2 (group "rank 0's \"pair\"", member 1) gave up`)
	if got := endings[2].Culprits; len(got) != 1 || got[0].Rank != 0 || got[0].JobRank != 3 {
		t.Errorf("got %+v", got)
	}
}

func TestAnEnginesErrorGetsTheJobsRanks(t *testing.T) {
	comms, err := shoal.Local(background, 2)
	must(t, err)
	reversed := make(chan *shoal.Comm, len(comms))
	for rank, comm := range comms {
		defer comm.Close()
		go func() {
			child, _ := comm.Split(background, 0, -rank)
			reversed <- child
		}()
	}
	for range comms {
		child := <-reversed
		defer child.Close()
		child.SetName(t.Name())
	}
	for _, m := range health.Monitors() {
		if u := m.Usage(); u.Group == t.Name() && u.Rank == 0 {
			err = m.Fail(fmt.Errorf("rank 1 sent too much"))
		}
	}
	if want := fmt.Sprintf("failed: rank 0 (group %q, member 1) sent too much", t.Name()); err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v", err)
	}
}

func TestLongTracesAndTallies(t *testing.T) {
	inVenues(t, func(t *testing.T, v venue) {
		const calls, kept = 80, 70
		c := v.open(t, 2, fmt.Sprint("SHOAL_TRACE_CALLS=", kept))
		comm := c.actors[0].Comm
		comm.SetName(t.Name())
		for range calls {
			c.succeed(cue{Act: sumOnce, Count: 5})
			comm.Stats() // which samples a GPU's recorder, however busy the machine is
		}
		if spans := traceSpans(t, comm); len(spans["allreduce"]) != kept {
			t.Errorf("the trace has %d calls", len(spans["allreduce"]))
		}
		var got health.CallUsage
		for _, m := range health.Monitors() {
			if u := m.Usage(); u.Group == t.Name() {
				got = u.Calls["allreduce"]
			}
		}
		if got.Calls != calls || got.Bytes != calls*5*4 || got.Seconds <= 0 || got.Seconds > processPatience.Seconds() {
			t.Errorf("got %+v", got)
		}
	}, inOneProcess, inOneGPUContext)
}

package bootstrap

import (
	"testing"
	"time"

	"github.com/shoal/shoal/internal/bootstrap/socket"
)

const cameLate = "came after the rendezvous had failed (timed out waiting for ranks 1-2"

func TestALateProcessIsToldOfTheFailure(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"launcher", "ID"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			n, id := newNetwork(t, 2), ""
			job := n.start([]int{0, 0, 1}, n.place()...)
			if kind == "ID" {
				job[0].tell("id")
				id = receive(t, job[0].lines)
			}
			job[0].tell("fail " + id)
			job[0].says("timed out")
			time.Sleep(200 * time.Millisecond) // an ID's diagnostic socket opens after its ranks have been answered
			job[1:].tell("join " + id)
			job[1].says("error:", job[1].name(), cameLate)
			job[2].says("error:", job[2].name(), cameLate)
		})
	}
}

func TestAFailureLeavesThePortFreeAndSparesTheNextRun(t *testing.T) {
	t.Parallel()
	n := newNetwork(t, 2)
	old := n.start([]int{0, 1}, n.place()...)[0]
	old.tell("fail")
	old.says("timed out")
	old.tell("squat")
	old.says("listening")
	next := rankProcesses{n.join(0, 0, 2), n.join(1, 1, 2)}
	next.expect("joined 2 hosts")
	next[0].tell("close")
	next[1].says("0 closed")
	early := n.join(1, 1, 2)
	rankProcesses{early}.expectNothing(3 * time.Second)
	rankProcesses{early, n.join(0, 0, 2)}.expect("joined 2 hosts")
}

func TestOnlyAbsentRanksAreToldAndOnlyOnce(t *testing.T) {
	t.Parallel()
	id := addressedID(t, settings())
	attempt := func(rank int) error {
		_, err := Join(within(t, time.Second), settings(), id, rank, 4)
		return err
	}
	for _, err := range together(2, func(i int) error { return attempt(3 * i) }) {
		wantMissing(t, err, 1, 2)
	}
	wantMissing(t, attempt(3), 0)
	wantText(t, attempt(1), cameLate)
	wantMissing(t, attempt(1), 0)
	wantText(t, attempt(2), cameLate)
}

func TestADiagnosticSocketClosesWhenAllKnow(t *testing.T) {
	t.Parallel()
	id := newID(t, settings())
	_, err := Join(within(t, 100*time.Millisecond), settings(), id, 0, 3)
	wantMissing(t, err, 1, 2)
	time.Sleep(time.Second)
	for rank := 1; rank <= 2; rank++ {
		_, err = Join(t.Context(), settings(), id, rank, 3)
		wantText(t, err, cameLate)
	}
	places := fromElsewhere(t, id).diagnostics.failed.all()
	listeners := listenOnEach(places, len(places))
	if socket.CloseAll(listeners); len(listeners) != len(places) {
		t.Errorf("only %d of %v are free again", len(listeners), places)
	}
}

package gather

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// stragglerTime is how long a table that ended in a conflict stays to tell the ranks that are yet to come.
const stragglerTime = 2 * time.Second

// Table collects a message from every rank and sends all of them to each, round after round. It learns the
// number of ranks from the first that comes, and ends at the first fault or when a rank leaves.
type Table struct {
	// OnFull, if set, runs when the last rank has come and before any is answered.
	OnFull func()
	// Trouble, if set, may know why a rank is missing.
	Trouble func() error

	ended, attended chan struct{}
	allCame         func()

	mu       sync.Mutex
	first    Claim
	seated   map[int]Claim
	guests   []*wire.Outbox // everyone who came, seated or not
	expected int            // the largest size that anyone claimed
	parts    map[int][]byte // of the current round
	fault    *fault
}

// NewTable returns an empty table.
func NewTable() *Table {
	t := &Table{
		ended: make(chan struct{}), attended: make(chan struct{}),
		seated: map[int]Claim{}, parts: map[int][]byte{},
	}
	t.allCame = sync.OnceFunc(func() { close(t.attended) })
	return t
}

// Serve attends to one rank until it leaves, the table is closed or ctx ends. It closes conn.
func (t *Table) Serve(ctx context.Context, conn net.Conn) {
	in, out := bufio.NewReader(conn), wire.NewOutbox(conn)
	defer out.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()

	kind, body, err := wire.ReadFrame(in, 4096)
	if err != nil || kind != claimFrame {
		return
	}
	claim, err := decodeClaim(body)
	if err != nil {
		return
	}
	if !t.seat(claim, out) {
		<-out.Finish()
		return
	}
	for {
		kind, body, err := wire.ReadFrame(in, MaxMessage)
		switch {
		case ctx.Err() != nil: // this end hung up, so the rank is not to blame
			return
		case err != nil:
			t.Abandon(claim.Rank)
			return
		case kind == partFrame:
			t.contribute(claim.Rank, body)
		case kind == expiredFrame:
			t.expire()
		case kind == inquiryFrame:
			t.mu.Lock()
			out.Send(wire.Frame(inquiryFrame, t.missing().encode()))
			t.mu.Unlock()
		default:
			t.end(fault{cause: causeOther, text: fmt.Sprintf("%s failed: %s", claim.Who, body)})
		}
	}
}

// seat reports false if the rank was sent a fault instead.
func (t *Table) seat(claim Claim, out *wire.Outbox) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.guests) == 0 {
		t.first = claim
	}
	if conflict := t.conflict(claim); conflict != nil && t.fault == nil {
		if len(t.seated) == t.first.Size { // too late to be the others' problem
			out.Send(conflict.frame())
			return false
		}
		t.endLocked(*conflict)
	}
	t.guests = append(t.guests, out)
	t.expected = max(t.expected, claim.Size)
	if len(t.guests) >= t.expected {
		t.allCame()
	}
	if t.fault != nil {
		out.Send(t.fault.frame())
		return false
	}
	t.seated[claim.Rank] = claim
	if len(t.seated) == t.first.Size && t.OnFull != nil {
		t.OnFull()
	}
	return true
}

func (t *Table) conflict(claim Claim) *fault {
	if claim.Size != t.first.Size {
		return &fault{cause: causeConflict, text: fmt.Sprintf(
			"%s counts %d ranks but %s counts %d: give every rank the same size",
			t.first.Who, t.first.Size, claim.Who, claim.Size)}
	}
	if holder, taken := t.seated[claim.Rank]; taken {
		return &fault{cause: causeConflict, text: fmt.Sprintf(
			"both %s and %s joined: give every process its own rank, and every job its own port",
			holder.Who, claim.Who)}
	}
	return nil
}

func (t *Table) contribute(rank int, part []byte) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.fault != nil {
		return
	}
	t.parts[rank] = part
	if len(t.parts) < t.first.Size {
		return
	}
	var answer []byte
	for rank := range t.first.Size {
		answer = append(answer, wire.Frame(partFrame, t.parts[rank])...)
	}
	clear(t.parts)
	for _, guest := range t.guests {
		guest.Send(answer)
	}
}

// expire ends the table by naming the ranks that the round still lacks.
func (t *Table) expire() {
	t.mu.Lock()
	defer t.mu.Unlock()
	missing := t.missing()
	if t.Trouble != nil {
		if err := t.Trouble(); err != nil {
			missing.text = "a connection was turned away: " + err.Error()
		}
	}
	t.endLocked(missing)
}

// Abandon ends the table because a rank is gone. Rounds that have completed still reach every rank.
func (t *Table) Abandon(rank int) { t.end(departed(rank)) }

func (t *Table) end(f fault) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.endLocked(f)
}

// endLocked queues the fault behind the last answer, so a rank that has all it needs never reads it.
func (t *Table) endLocked(f fault) {
	if t.fault != nil {
		return
	}
	t.fault = &f
	frame := f.frame()
	for _, guest := range t.guests {
		guest.Send(frame)
	}
	close(t.ended)
}

// Ended is closed when no further round can complete.
func (t *Table) Ended() <-chan struct{} { return t.ended }

// Close ends the table and waits until its answers are written, or until shortly after ctx ends. It reports
// whether every rank came. Those that come later are still told why the table ended.
func (t *Table) Close(ctx context.Context) (allCame bool) {
	t.expire()
	if t.fault.cause == causeConflict {
		select {
		case <-t.attended:
		case <-time.After(stragglerTime):
		case <-ctx.Done():
		}
	}
	t.mu.Lock()
	guests := t.guests
	allCame = len(guests) >= t.expected && len(guests) > 0
	t.mu.Unlock()

	written := make(chan struct{})
	go func() {
		defer close(written)
		for _, guest := range guests {
			<-guest.Finish()
		}
	}()
	select {
	case <-written:
	case <-ctx.Done():
		select {
		case <-written:
		case <-time.After(lastWords):
		}
	}
	for _, guest := range guests {
		guest.Close()
	}
	<-written
	return allCame
}

// Package rendezvous lets ranks exchange one message each, in rounds. One process runs the root Server, and every
// rank has a Client. Because the root sees who has joined, it can name who has not.
//
// Up to Star ranks all connect to the root. More form a tree, whose inner Servers are relays: they pass frames up
// and copy frames down, and leave every decision to the root. docs/bootstrap.md has the protocol and its invariants.
package rendezvous

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// MaxMessage is the most bytes that one rank may bring to a round.
const MaxMessage = 16 << 20

const (
	// Star is the most ranks that do without relays.
	Star = 64
	// FanOut is the number of children that a server is given in a tree.
	FanOut = 8
)

const (
	// lingerTime is how long either side still gives the other when time is up.
	lingerTime = 400 * time.Millisecond
	// verdictTime replaces it once the server has shown that it is alive, and only waits for the root.
	verdictTime = 3 * time.Second
)

// The kinds of frame. Up is towards the root.
const (
	helloFrame    = iota + 1 // up, first: a hello
	claimFrame               // up: a Claim that a relay has taken
	partFrame                // up: a rank and its message
	answerFrame              // down: some of a round's messages
	expiredFrame             // up: time is up, so say who is missing
	faultFrame               // up: a reason to end the rendezvous; down: the one that has ended it
	inquiryFrame             // up: say who is missing so far; down: those ranks, as in a fault
	referralFrame            // down, to one rank: the relays that it should move to, if any
	movedFrame               // up: a rank has arrived at a relay; down, to that rank: its first connection may close
	rollCallFrame            // down, to relays: show that you are alive
	aliveFrame               // the reply to expiredFrame and to rollCallFrame
)

// longestFrame has room for one message behind a nearly full answerFrame.
const longestFrame = MaxMessage + 2*answerFrameBytes

// MissingError names the ranks that had not come when time ran out.
type MissingError struct {
	Ranks []int
	Hint  string // what else is known, if anything
}

func (e *MissingError) Error() string {
	text := "timed out waiting for " + NameRanks(e.Ranks)
	if e.Hint != "" {
		text += " (" + e.Hint + ")"
	}
	return text
}

// Unwrap makes the error a context.DeadlineExceeded.
func (e *MissingError) Unwrap() error { return context.DeadlineExceeded }

// DepartedError names a rank that was needed and is gone.
type DepartedError struct{ Rank int }

func (e *DepartedError) Error() string {
	return fmt.Sprintf("rank %d has left, given up or stopped answering: look for the cause in its output", e.Rank)
}

// ErrNoAnswer means that the process that holds the rendezvous hung up, or said nothing even when time was up.
var ErrNoAnswer = errors.New("no answer")

// ErrConflict is wrapped by the error for two processes with one rank, and for ranks that differ on the size.
var ErrConflict = errors.New("the ranks contradict each other")

// NameRanks writes ascending runs as ranges: "ranks 1, 4-7".
func NameRanks(ranks []int) string {
	var runs []string
	for first, count := range wire.Runs(ranks) {
		run := strconv.Itoa(first)
		if count > 1 {
			run += "-" + strconv.Itoa(first+count-1)
		}
		runs = append(runs, run)
	}
	if len(ranks) == 1 {
		return "rank " + runs[0]
	}
	return "ranks " + strings.Join(runs, ", ")
}

// Claim says which rank a process wants to be.
type Claim struct {
	Rank, Size int
	Who        string // describes the process in errors
}

func (c Claim) encode(e *wire.Encoder) {
	e.Int(c.Size)
	e.Int(c.Rank)
	e.Text(c.Who)
}

func (c Claim) frame() []byte {
	var e wire.Encoder
	c.encode(&e)
	return wire.Frame(claimFrame, e)
}

func decodeClaim(d *wire.Decoder) Claim {
	size := d.Int(wire.MaxRanks)
	return Claim{Size: size, Rank: d.Int(size - 1), Who: d.Text()}
}

// role is what the dialling end of a connection is.
type role int

const (
	claimant role = iota // a rank that claims its number, and stays
	movable              // the same, but it waits for a referral
	mover                // a rank that was referred here
	relay
)

// hello opens every connection.
type hello struct {
	role  role
	route Route // from the server that is dialled
	from  Hop   // the dialler; a movable rank gives the address of its own relay, if it has one
	claim Claim // of a claimant or a movable rank
}

func (h hello) claims() bool { return h.role <= movable }

func (h hello) frame() []byte {
	var e wire.Encoder
	e.Int(int(h.role))
	h.route.encode(&e)
	h.from.encode(&e)
	if h.claims() {
		h.claim.encode(&e)
	}
	return wire.Frame(helloFrame, e)
}

func decodeHello(body []byte) (hello, error) {
	d := wire.NewDecoder(body)
	h := hello{role: role(d.Int(int(relay))), route: decodeRoute(d), from: decodeHop(d)}
	if h.claims() {
		h.claim = decodeClaim(d)
	}
	if len(h.route.Hops) == 0 {
		return hello{}, wire.ErrMalformed
	}
	return h, d.Err()
}

// rankFrame returns a frame about one rank.
func rankFrame(kind byte, rank int, message []byte) []byte {
	var e wire.Encoder
	e.Int(rank)
	e.Bytes(message)
	return wire.Frame(kind, e)
}

func decodeRankFrame(body []byte) (rank int, message []byte, err error) {
	d := wire.NewDecoder(body)
	return d.Int(wire.MaxRanks - 1), d.Bytes(), d.Err()
}

// fault is why a rendezvous ended.
type fault struct {
	cause int
	ranks []int
	text  string
}

const (
	causeMissing = iota
	causeDeparted
	causeConflict
	causeNoAnswer
	causeOther
)

func departed(rank int) fault { return fault{cause: causeDeparted, ranks: []int{rank}} }

func (f fault) frame() []byte { return wire.Frame(faultFrame, f.encode()) }

func (f fault) encode() []byte {
	var e wire.Encoder
	e.Int(f.cause)
	e.Text(f.text)
	e.Ranks(f.ranks)
	return e
}

// decodeFault reads a fault of a rendezvous of that size.
func decodeFault(body []byte, size int) fault {
	d := wire.NewDecoder(body)
	f := fault{cause: d.Int(causeOther), text: d.Text(), ranks: d.Ranks(size)}
	if d.Err() != nil {
		return fault{cause: causeOther, text: d.Err().Error()}
	}
	return f
}

// err returns the error that the fault stands for.
func (f fault) err() error {
	switch {
	case f.cause == causeMissing:
		return &MissingError{Ranks: f.ranks, Hint: f.text}
	case f.cause == causeDeparted && len(f.ranks) == 1:
		return &DepartedError{f.ranks[0]}
	case f.cause == causeConflict:
		return fmt.Errorf("%w: %s", ErrConflict, f.text)
	case f.cause == causeNoAnswer:
		return fmt.Errorf("%w%s", ErrNoAnswer, f.text)
	}
	return errors.New(f.text)
}

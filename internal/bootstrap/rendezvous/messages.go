// Package rendezvous lets ranks exchange one message each, in rounds. One process runs a Server, and every rank
// connects a Client to it. Because the server sees who has joined, it can name who has not.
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

// lingerTime is how long either side still gives the other when time is up.
const lingerTime = 400 * time.Millisecond

// The kinds of frame.
const (
	claimFrame   = iota + 1 // to the server, first: a Claim
	partFrame               // to the server: this rank's message; from it: each rank's, in order
	expiredFrame            // to the server: time is up, so say who is missing
	faultFrame              // either way: a fault, which ends the rendezvous
	inquiryFrame            // to the server: say who is missing so far; from it: those ranks, as in a fault
)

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

// ErrConflict is wrapped by the error for two processes with one rank, and for ranks that differ on the size.
var ErrConflict = errors.New("the ranks contradict each other")

// NameRanks writes ascending runs as ranges: "ranks 1, 4-7".
func NameRanks(ranks []int) string {
	var runs []string
	for first := 0; first < len(ranks); {
		last := first
		for last+1 < len(ranks) && ranks[last+1] == ranks[last]+1 {
			last++
		}
		run := strconv.Itoa(ranks[first])
		if last > first {
			run += "-" + strconv.Itoa(ranks[last])
		}
		runs, first = append(runs, run), last+1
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

func (c Claim) frame() []byte {
	var e wire.Encoder
	e.Int(c.Size)
	e.Int(c.Rank)
	e.Text(c.Who)
	return wire.Frame(claimFrame, e)
}

func decodeClaim(body []byte) (Claim, error) {
	d := wire.NewDecoder(body)
	size := d.Int(wire.MaxRanks)
	return Claim{Size: size, Rank: d.Int(size - 1), Who: d.Text()}, d.Err()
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
	causeOther
)

func departed(rank int) fault { return fault{cause: causeDeparted, ranks: []int{rank}} }

func (f fault) frame() []byte { return wire.Frame(faultFrame, f.encode()) }

func (f fault) encode() []byte {
	var e wire.Encoder
	e.Int(f.cause)
	e.Text(f.text)
	e.Int(len(f.ranks))
	for _, rank := range f.ranks {
		e.Int(rank)
	}
	return e
}

// decodeFault returns the error that a fault stands for in a rendezvous of that size.
func decodeFault(body []byte, size int) error {
	d := wire.NewDecoder(body)
	cause, text := d.Int(causeOther), d.Text()
	ranks := make([]int, min(d.Count(), size))
	for i := range ranks {
		ranks[i] = d.Int(size - 1)
	}
	switch {
	case d.Err() != nil:
		return d.Err()
	case cause == causeMissing:
		return &MissingError{Ranks: ranks, Hint: text}
	case cause == causeDeparted && len(ranks) == 1:
		return &DepartedError{ranks[0]}
	case cause == causeConflict:
		return fmt.Errorf("%w: %s", ErrConflict, text)
	}
	return errors.New(text)
}

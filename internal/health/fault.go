// Package health ends every wait, and says whose fault it was.
//
// Engines only record their calls and say what they are waiting for. A monitor looks at that a few
// times a second, asks the other ranks when something stands still, and fails the communicator.
package health

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/bootstrap"
)

// Kind classifies a fault. Ranks exchange these numbers.
type Kind uint8

// The kinds of fault.
const (
	Mismatch Kind = iota
	RankLost
	Timeout
	Aborted
	Closed
	Invalid
	Device
	numKinds
)

// Sentinels holds the error that errors.Is matches for each kind.
var Sentinels = [numKinds]error{
	Mismatch: errors.New("the ranks' calls do not match"),
	RankLost: errors.New("a rank is gone"),
	Timeout:  errors.New("timed out"),
	Aborted:  errors.New("aborted"),
	Closed:   errors.New("the communicator is closed"),
	Invalid:  errors.New("invalid argument"),
	Device:   errors.New("GPU error"),
}

// Culprit is a rank at fault.
type Culprit struct {
	Rank int
	Host string
	PID  int
	// Call is the call that differs, or the last that the rank made; empty if unknown.
	Call string
}

func (c Culprit) String() string {
	if c.PID == 0 {
		return fmt.Sprint("rank ", c.Rank)
	}
	return fmt.Sprintf("rank %d (%s, pid %d)", c.Rank, c.Host, c.PID)
}

// Fault is why a communicator stopped working.
type Fault struct {
	Kind     Kind
	Culprits []Culprit
	Detail   string
	// Cause is the context's or the driver's error, on the rank that met it.
	Cause error `json:"-"`
}

func (f *Fault) Error() string { return fmt.Sprintf("%v: %s", Sentinels[f.Kind], f.Detail) }

// Unwrap lets errors.Is match the kind and the cause.
func (f *Fault) Unwrap() []error {
	matches := []error{Sentinels[f.Kind]}
	if f.Kind == Timeout {
		matches = append(matches, context.DeadlineExceeded)
	}
	if f.Cause != nil {
		matches = append(matches, f.Cause)
	}
	return matches
}

// Explain returns the fault behind an error of package bootstrap, or nil if there is none. Before the
// ranks have met there are no peers, and only their numbers are known.
func Explain(err error, peers []bootstrap.Peer) *Fault {
	if fault, ok := errors.AsType[*Fault](err); ok && len(fault.Culprits) > 0 {
		return fault
	}
	fault := &Fault{Cause: err}
	var ranks []int
	var did string
	if missing, ok := errors.AsType[*bootstrap.MissingError](err); ok {
		fault.Kind, ranks = Timeout, missing.Ranks
		did = fmt.Sprintf("did not join in time (%s)", cmp.Or(missing.Hint, "check that every rank runs and makes the call"))
	} else if departed, ok := errors.AsType[*bootstrap.DepartedError](err); ok {
		fault.Kind, ranks = RankLost, []int{departed.Rank}
		did = "exited, gave up or stopped answering; look for the cause in its output"
	} else {
		return nil
	}
	for _, rank := range ranks {
		fault.Culprits = append(fault.Culprits, identify(peers, rank))
	}
	fault.Detail = joinSome(fault.Culprits, ", ") + " " + did
	return fault
}

// Renumber returns an error from the making of a communicator as its parent would put it. The members are
// the parent's numbers for the child's ranks.
func Renumber(err error, members []int) error {
	child, ok := errors.AsType[*Fault](err)
	if !ok || len(child.Culprits) == 0 {
		return err
	}
	fault := &Fault{Kind: child.Kind, Culprits: slices.Clone(child.Culprits)}
	for i := range fault.Culprits {
		fault.Culprits[i].Rank = members[fault.Culprits[i].Rank]
	}
	fault.Detail = strings.Replace(child.Detail, joinSome(child.Culprits, ", "), joinSome(fault.Culprits, ", "), 1)
	return fault
}

func identify(peers []bootstrap.Peer, rank int) Culprit {
	if rank >= len(peers) {
		return Culprit{Rank: rank}
	}
	return Culprit{Rank: rank, Host: peers[rank].Hostname, PID: peers[rank].PID}
}

// Invalidf returns the error for a bad argument, which leaves the communicator as it was.
func Invalidf(format string, args ...any) error {
	return &Fault{Kind: Invalid, Detail: fmt.Sprintf(format, args...)}
}

// listed is how many ranks or findings a message spells out.
const listed = 8

func joinSome[T any](items []T, separator string) string {
	words := make([]string, 0, listed+1)
	for _, item := range items[:min(len(items), listed)] {
		words = append(words, fmt.Sprint(item))
	}
	if len(items) > listed {
		words = append(words, fmt.Sprintf("and %d more", len(items)-listed))
	}
	return strings.Join(words, separator)
}

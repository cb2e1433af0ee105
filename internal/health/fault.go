// Package health ends every wait, and says whose fault it was.
//
// Engines only record their calls and say what they are waiting for. A monitor looks at that a few
// times a second, asks the other ranks when something stands still, and fails the communicator.
package health

import (
	"errors"
	"fmt"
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

func (c Culprit) String() string { return fmt.Sprintf("rank %d (%s, pid %d)", c.Rank, c.Host, c.PID) }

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
	if f.Cause == nil {
		return []error{Sentinels[f.Kind]}
	}
	return []error{Sentinels[f.Kind], f.Cause}
}

// Explain returns the fault behind an error of package bootstrap, or nil if it names no rank. Before
// the ranks have met there are no peers, and only their numbers are known.
func Explain(err error, peers []bootstrap.Peer) *Fault {
	if fault, ok := errors.AsType[*Fault](err); ok && len(fault.Culprits) > 0 {
		return fault
	}
	fault := &Fault{Detail: err.Error(), Cause: err}
	var ranks []int
	if missing, ok := errors.AsType[*bootstrap.MissingError](err); ok {
		fault.Kind, ranks = Timeout, missing.Ranks
	} else if departed, ok := errors.AsType[*bootstrap.DepartedError](err); ok {
		fault.Kind, ranks = RankLost, []int{departed.Rank}
	} else {
		return nil
	}
	for _, rank := range ranks {
		culprit := Culprit{Rank: rank}
		if rank < len(peers) {
			culprit.Host, culprit.PID = peers[rank].Hostname, peers[rank].PID
		}
		fault.Culprits = append(fault.Culprits, culprit)
	}
	return fault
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

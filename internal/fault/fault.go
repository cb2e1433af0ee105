// Package fault defines Shoal's errors: their kinds, and the ranks to blame.
package fault

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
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

// Known reports whether a number from another rank is one of the kinds.
func (k Kind) Known() bool { return k < numKinds }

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

// Error is why a call was refused, or a communicator stopped working.
type Error struct {
	Kind     Kind
	Culprits []Culprit
	Detail   string
	// Cause is the context's or the driver's error, on the rank that met it.
	Cause error `json:"-"`
}

func (e *Error) Error() string { return fmt.Sprintf("%v: %s", Sentinels[e.Kind], e.Detail) }

// Unwrap lets errors.Is match the kind and the cause.
func (e *Error) Unwrap() []error {
	matches := []error{Sentinels[e.Kind]}
	if e.Kind == Timeout {
		matches = append(matches, context.DeadlineExceeded)
	}
	if e.Cause != nil {
		matches = append(matches, e.Cause)
	}
	return matches
}

// Renumber returns an error from the making of a communicator as its parent would put it. The members are
// the parent's numbers for the child's ranks.
func Renumber(err error, members []int) error {
	child, ok := errors.AsType[*Error](err)
	if !ok || len(child.Culprits) == 0 {
		return err
	}
	parent := &Error{Kind: child.Kind, Culprits: slices.Clone(child.Culprits)}
	for i := range parent.Culprits {
		parent.Culprits[i].Rank = members[parent.Culprits[i].Rank]
	}
	parent.Detail = strings.Replace(child.Detail, JoinSome(child.Culprits, ", "), JoinSome(parent.Culprits, ", "), 1)
	return parent
}

// Invalidf returns the error for a bad argument, which leaves the communicator as it was.
func Invalidf(format string, args ...any) error {
	return &Error{Kind: Invalid, Detail: fmt.Sprintf(format, args...)}
}

// listed is how many ranks or findings a message spells out.
const listed = 8

// JoinSome joins the first few items, and counts the rest.
func JoinSome[T any](items []T, separator string) string {
	words := make([]string, 0, listed+1)
	for _, item := range items[:min(len(items), listed)] {
		words = append(words, fmt.Sprint(item))
	}
	if len(items) > listed {
		words = append(words, fmt.Sprintf("and %d more", len(items)-listed))
	}
	return strings.Join(words, separator)
}

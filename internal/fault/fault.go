// Package fault defines Shoal's errors: their kinds, and the ranks to blame.
package fault

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"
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

var kindNames = [numKinds]string{"mismatch", "rank_lost", "timeout", "aborted", "closed", "invalid", "device"}

// String is the word that metrics and Python use.
func (k Kind) String() string { return kindNames[k] }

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
	// Rank is the number in the communicator, and JobRank the one in the whole job.
	Rank    int
	JobRank int
	// Group is empty for a communicator that has no name, and whose numbers are the job's.
	Group string `json:",omitempty"`
	Host  string
	PID   int
	// Call is the call that differs, or the last that the rank made; empty if unknown.
	Call string
}

// String is how every message names a rank.
func (c Culprit) String() string {
	var details []string
	if c.Group != "" {
		details = append(details, fmt.Sprintf("group %q", c.Group))
	}
	if c.Rank != c.JobRank {
		details = append(details, fmt.Sprint("member ", c.Rank))
	}
	if c.PID != 0 {
		details = append(details, c.Host, fmt.Sprint("pid ", c.PID))
	}
	if details == nil {
		return fmt.Sprint("rank ", c.JobRank)
	}
	return fmt.Sprintf("rank %d (%s)", c.JobRank, strings.Join(details, ", "))
}

// rankInText also matches a group's quoted name, so that nothing inside one is taken for a rank.
var rankInText = regexp.MustCompile(`\b[Rr]ank \d+\b( \(group "(?:[^"\\]|\\.)*")?`)

// Translate puts what mention gives in the place of each "rank 1" of a text. It leaves ranks that come with a group.
func Translate(text string, mention func(rank int) Culprit) string {
	return rankInText.ReplaceAllStringFunc(text, func(match string) string {
		rank, err := strconv.Atoi(match[len("rank "):])
		if err != nil {
			return match
		}
		return match[:1] + mention(rank).String()[1:]
	})
}

// Subject is String for the start of a sentence.
func (c Culprit) Subject() string { return "R" + c.String()[1:] }

// Error is why a call was refused, or a communicator stopped working.
type Error struct {
	Kind     Kind
	Culprits []Culprit
	Detail   string
	// Origin is what the trouble started with, if the culprits only passed it on. It has no Origin of its own, and its
	// ranks may be those of another communicator.
	Origin *Error `json:",omitempty"`
	// Cause is the context's or the driver's error, on the rank that met it.
	Cause error `json:"-"`
}

// First returns what the trouble started with, which may be this error.
func (e *Error) First() *Error { return cmp.Or(e.Origin, e) }

// After returns the error as one that followed from another.
func (e *Error) After(first *Error) *Error {
	later := *e
	later.Origin, later.Detail = first, fmt.Sprintf("%s. After that, %s", first.Detail, e.Detail)
	return &later
}

// Valid reports whether an error that came from another rank can be used.
func (e *Error) Valid() bool { return e.Kind.Known() && e.First().Kind.Known() }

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

// Rename returns an error whose culprits are named in another way, as those of a child are by its parent.
func Rename(err error, rename func(Culprit) Culprit) error {
	old, ok := errors.AsType[*Error](err)
	if !ok || len(old.Culprits) == 0 {
		return err
	}
	renamed := &Error{Kind: old.Kind, Origin: old.Origin}
	for _, culprit := range old.Culprits {
		renamed.Culprits = append(renamed.Culprits, rename(culprit))
	}
	renamed.Detail = strings.Replace(old.Detail, JoinSome(old.Culprits, ", "), JoinSome(renamed.Culprits, ", "), 1)
	return renamed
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

package shoal

import (
	"context"
	"errors"

	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/health"
)

// The kinds of error, for errors.Is.
var (
	// ErrInvalid is a bad argument.
	ErrInvalid = fault.Sentinels[fault.Invalid]
	// ErrClosed is a call on a communicator that is closed, or was closed during the call.
	ErrClosed = fault.Sentinels[fault.Closed]
	// ErrMismatch says that ranks made calls that differ.
	ErrMismatch = fault.Sentinels[fault.Mismatch]
	// ErrRankLost says that a rank exited, was killed, was cut off, or closed while it was still needed.
	ErrRankLost = fault.Sentinels[fault.RankLost]
	// ErrTimeout says that a deadline or SHOAL_TIMEOUT passed while ranks were missing.
	ErrTimeout = fault.Sentinels[fault.Timeout]
	// ErrAborted says that a rank called Abort, or cancelled a call that was under way.
	ErrAborted = fault.Sentinels[fault.Aborted]
	// ErrDevice is a failure of a GPU or its driver.
	ErrDevice = fault.Sentinels[fault.Device]
)

// Error is an error of one of the kinds above, with the ranks at fault. Get it with errors.As. On the
// rank whose context ended, it also matches the context's error.
type Error struct {
	// Culprits is empty for a bad argument and for a closed communicator.
	Culprits []Culprit
	// Origins are the ranks that the trouble started with. They are the Culprits, unless those were only waiting for another
	// rank, or gave up after another failure. An origin may then be a rank of another communicator.
	Origins []Culprit

	cause error
}

// Culprit is a rank at fault.
type Culprit struct {
	// Rank is the number in the communicator, and JobRank the one in the whole job, which messages give first.
	Rank    int
	JobRank int
	// Group is the communicator's name. It is empty if the communicator has no name and numbers its ranks as the job does.
	Group string
	// Host and PID are unknown for a rank that never joined.
	Host string
	PID  int
	// Call describes the call that differs, or the last that the rank made, where that is known.
	Call string
}

func (e *Error) Error() string {
	if e.cause == nil {
		return "shoal: unknown error"
	}
	return "shoal: " + e.cause.Error()
}

// Unwrap lets errors.Is find the kind.
func (e *Error) Unwrap() error { return e.cause }

// public gives an internal error its public form.
func public(err error) error {
	if err == nil {
		return nil
	}
	return wrap(err)
}

// publicUnder also makes the error match a context that has ended, even if another rank's news came first.
func publicUnder(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	return wrapUnder(ctx, err)
}

// publicUnlessEnded leaves the error of a context that has ended as it is.
func publicUnlessEnded(ctx context.Context, err error) error {
	if ctx != nil && err == ctx.Err() { //nolint:errorlint // an error that only wraps it says more
		return err
	}
	return publicUnder(ctx, err)
}

func wrapUnder(ctx context.Context, err error) error {
	if failure, ok := errors.AsType[*fault.Error](err); ok && ctx != nil && ctx.Err() != nil && failure.Kind == fault.Aborted {
		own := *failure
		own.Cause = ctx.Err()
		return wrap(&own)
	}
	return wrap(err)
}

func wrap(err error) *Error {
	wrapped := &Error{cause: err}
	if failure := health.Explain(err, nil); failure != nil {
		wrapped.cause = failure
		wrapped.Culprits, wrapped.Origins = culpritsOf(failure), culpritsOf(failure.First())
	}
	return wrapped
}

func culpritsOf(failure *fault.Error) (culprits []Culprit) {
	for _, culprit := range failure.Culprits {
		culprits = append(culprits, Culprit(culprit))
	}
	return culprits
}

package health

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/fault"
)

// Guard runs a step that talks to the other ranks outside the engines. A fault ends it, and if it
// fails for want of a rank, so does the communicator.
func (m *Monitor) Guard(ctx context.Context, step func(context.Context) error) error {
	if err := m.Err(); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(m.healthy, cancel)()
	err := step(ctx)
	if err == nil {
		return nil
	}
	if missing, ok := errors.AsType[*bootstrap.MissingError](err); ok && m.Err() == nil {
		m.fail(m.diagnoseTimeout(m.limitOf(ctx), missing.Ranks), true)
	} else if failure := Explain(err, m.group); failure != nil {
		if failure.Kind != fault.Mismatch {
			awaitNews(m.healthy)
		}
		m.fail(failure, true)
	} else if socket.OutOfDescriptors(err) { // the others may not have been told
		return m.Fail(&fault.Error{Kind: fault.Aborted, Detail: err.Error(), Cause: err})
	} else if ctx.Err() != nil {
		return m.GiveUp(ctx.Err())
	}
	return cmp.Or(m.Err(), err)
}

// limitOf says which limit has ended a step.
func (m *Monitor) limitOf(ctx context.Context) string {
	if _, has := ctx.Deadline(); has {
		return deadlinePassed
	}
	return fmt.Sprintf("%v passed (%s)", m.config.Timeout, m.config.TimeoutOrigin())
}

// awaitNews waits briefly for news of a fault to end the context. A peer may have left the step because of a fault that this
// rank has yet to hear of.
func awaitNews(ctx context.Context) {
	select {
	case <-ctx.Done():
	case <-time.After(2 * grace):
	}
}

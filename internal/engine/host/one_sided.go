package host

import (
	"context"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/fault"
)

// RunOneSided makes calls and waits for them.
func (e *Engine) RunOneSided(context.Context, []call.OneSided) error {
	return e.Monitor.Fail(fault.Invalidf("the host engine has no windows"))
}

// SubmitOneSided is Submit for a one-sided call.
func (e *Engine) SubmitOneSided(ctx context.Context, _ *call.OneSided) (t *Task, ended bool) {
	_ = e.RunOneSided(ctx, nil)
	return &Task{engine: e}, false
}

package comm

import (
	"context"
	"errors"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/health"
)

// names is what the program calls a new communicator and its ranks.
type names struct {
	label    string
	jobRanks []int
}

func namesOf(options []JoinOption) (n names) {
	for _, option := range options {
		if option.Name != "" {
			n.label = bootstrap.CleanLabel(option.Name)
		}
		if option.JobRanks != nil {
			n.jobRanks = option.JobRanks
		}
	}
	return n
}

// claim returns a context that carries this rank's number in the job, if the program has given one.
func (n names) claim(ctx context.Context, rank, size int) (context.Context, error) {
	if n.jobRanks == nil || ctx == nil {
		return ctx, nil
	}
	if len(n.jobRanks) != size || n.jobRanks[rank] < 0 || n.jobRanks[rank] >= bootstrap.MaxJobRanks {
		return nil, fault.Invalidf("the job's ranks are [%s]; give one number from 0 for each of the %d ranks",
			fault.JoinSome(n.jobRanks, " "), size)
	}
	return bootstrap.WithJobRank(ctx, n.jobRanks[rank]), nil
}

// explain puts the program's names into an error of joining. There is no group yet that could know them.
func (n names) explain(err error) error {
	if _, explained := errors.AsType[*fault.Error](err); explained || n.label == "" && n.jobRanks == nil {
		return err
	}
	failure := health.Explain(err, nil)
	if failure == nil {
		return err
	}
	return fault.Rename(failure, func(c fault.Culprit) fault.Culprit {
		if c.Group = n.label; c.Rank >= 0 && c.Rank < len(n.jobRanks) {
			c.JobRank = n.jobRanks[c.Rank]
		}
		return c
	})
}

// SetName gives the communicator the name that this rank's errors, status and traces call it by.
func (c *Comm) SetName(name string) {
	if c != nil {
		c.parts.Group.SetLabel(name)
	}
}

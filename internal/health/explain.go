package health

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/fault"
)

// Explain returns the fault behind an error of package bootstrap, or nil if there is none. Before the
// ranks have met the group is nil, and only their numbers are known.
func Explain(err error, group *bootstrap.Group) *fault.Error {
	if failure, ok := errors.AsType[*fault.Error](err); ok && len(failure.Culprits) > 0 {
		return failure
	}
	failure := &fault.Error{Cause: err}
	var ranks []int
	var did string
	if missing, ok := errors.AsType[*bootstrap.MissingError](err); ok {
		failure.Kind, ranks = fault.Timeout, missing.Ranks
		did = fmt.Sprintf("did not join in time (%s)", cmp.Or(missing.Hint, "check that every rank runs and makes the call"))
	} else if departed, ok := errors.AsType[*bootstrap.DepartedError](err); ok {
		failure.Kind, ranks = fault.RankLost, []int{departed.Rank}
		did = "exited, gave up or stopped answering; look for the cause in its output"
	} else {
		return nil
	}
	for _, rank := range ranks {
		failure.Culprits = append(failure.Culprits, group.Who(rank))
	}
	failure.Detail = fault.JoinSome(failure.Culprits, ", ") + " " + did
	return failure
}

// Package agree lets ranks compare notes while they set something up together.
package agree

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"unsafe"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/fault"
)

type note[T any] struct {
	Value   T
	Failure string
	Invalid bool // the failure is a bad argument
}

// Exchange returns every rank's value. If a rank passes an error instead, all ranks fail with it, so
// that none goes on to wait for that rank. Equal values may share memory.
func Exchange[T any](ctx context.Context, group *bootstrap.Group, value T, failure error) ([]T, error) {
	mine := note[T]{Value: value}
	if failure != nil {
		mine.Failure, mine.Invalid = failure.Error(), errors.Is(failure, fault.Sentinels[fault.Invalid])
	}
	encoded, err := json.Marshal(mine)
	if err != nil {
		return nil, err
	}
	all, err := group.AllGather(ctx, encoded)
	if failure != nil {
		return nil, failure
	}
	if err != nil {
		return nil, err
	}
	values := make([]T, len(all))
	firstToSay := map[*byte]int{}
	for rank, encoded := range all {
		// Most ranks say the same, and decoding it for each would dominate the start of a large job.
		if first, said := firstToSay[unsafe.SliceData(encoded)]; said {
			values[rank] = values[first]
			continue
		}
		firstToSay[unsafe.SliceData(encoded)] = rank
		var theirs note[T]
		if err := json.Unmarshal(encoded, &theirs); err != nil {
			return nil, fmt.Errorf("%v is in another call than this rank; make the same calls in the same order", group.Mention(rank))
		}
		if theirs.Invalid {
			return nil, fault.Invalidf("%v got: %s", group.Who(rank), theirs.Failure)
		} else if theirs.Failure != "" {
			return nil, fmt.Errorf("%v: %s", group.Who(rank), theirs.Failure)
		}
		values[rank] = theirs.Value
	}
	return values, nil
}

// Succeeded is a barrier that fails on all ranks if it is given an error on one.
func Succeeded(ctx context.Context, group *bootstrap.Group, failure error) error {
	_, err := Exchange(ctx, group, struct{}{}, failure)
	return err
}

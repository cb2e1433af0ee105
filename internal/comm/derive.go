package comm

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/health"
)

// split is collective. It returns this rank of its colour's communicator, or nil for a negative colour.
func (r *Rank) split(ctx context.Context, color, key int) (child *Rank, err error) {
	r.control.Lock()
	defer r.control.Unlock()
	err = r.together(ctx, "Split", color, nil, func(ctx context.Context, colors []int) error {
		keys, err := agree.Exchange(ctx, r.Group, key, nil)
		if err != nil || color < 0 {
			return err
		}
		members := r.ranksWhere(func(rank int) bool { return colors[rank] == color })
		slices.SortStableFunc(members, func(a, b int) int { return cmp.Compare(keys[a], keys[b]) })
		group, err := r.Group.Subgroup(ctx, "Split", members)
		if err == nil {
			child, err = r.openChild(ctx, group, members)
		}
		return err
	})
	return child, err
}

// shrink is collective among the ranks that are not excluded. It works after a fault.
func (r *Rank) shrink(ctx context.Context, excluded []int) (child *Rank, err error) {
	r.control.Lock()
	defer r.control.Unlock()
	leaves := map[int]bool{}
	for _, rank := range excluded {
		leaves[rank] = true
		if rank < 0 || rank >= r.Group.Size() || rank == r.Group.Rank() {
			return nil, fault.Invalidf("cannot exclude rank %d; name other ranks than this one, from 0 to %d", rank,
				r.Group.Size()-1)
		}
	}
	members := r.ranksWhere(func(rank int) bool { return !leaves[rank] })
	var group *bootstrap.Group
	err = r.Monitor.Shrink(ctx, excluded, func(ctx context.Context, round int) (err error) {
		group, err = r.Group.Subgroup(ctx, fmt.Sprint("Shrink ", round), members)
		return err
	})
	if err == nil {
		group.SetLabel(r.Group.Label())
		child, err = r.openChild(ctx, group, members)
	}
	if failure := health.Explain(err, r.Group); failure != nil {
		return nil, failure
	}
	return child, err
}

func (r *Rank) ranksWhere(keep func(rank int) bool) (ranks []int) {
	for rank := range r.Group.Size() {
		if keep(rank) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

func (r *Rank) openChild(ctx context.Context, group *bootstrap.Group, members []int) (*Rank, error) {
	child, err := Open(ctx, group, r.config, r.ordinal)
	return child, fault.Rename(err, func(c fault.Culprit) fault.Culprit { return r.Group.Who(members[c.Rank]) })
}

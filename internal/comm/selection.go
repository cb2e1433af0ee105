package comm

import (
	"context"
	"log/slog"
	"strconv"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan/msccl"
	"github.com/shoal/shoal/internal/tune"
)

// selection is what a rank has loaded to choose plans with.
type selection struct {
	files  []*msccl.Algorithm
	tuning tune.Tuning
	log    *slog.Logger
}

// loadSelection involves no other rank. All ranks must get the same values from it.
func (r *Rank) loadSelection() (values []config.Value, err error) {
	if err := r.config.CheckChoices(r.Group.Size()); err != nil {
		return nil, fault.Invalidf("%v", err)
	}
	if err := tune.CheckDeterministic(r.config); err != nil {
		return nil, err
	}
	s := &r.selection
	if s.files, err = tune.LoadFiles(r.config, r.Group.Size()); err != nil {
		return nil, err
	}
	var hostOf []int
	for _, peer := range r.Group.Peers() {
		hostOf = append(hostOf, peer.Host)
	}
	id, _ := strconv.ParseUint(r.Group.Name(), 16, 64) // the name is hexadecimal
	s.log = r.config.Logger().With("subsystem", "TUNING")
	s.tuning, err = tune.LoadTuning(r.config, id, hostOf, s.log)
	return append(s.tuning.Describe(), tune.DescribeFiles(s.files)), err
}

// settle takes what every rank has loaded, and leaves this rank with the settings and the selection that all agree on.
func (r *Rank) settle(byRank [][]config.Value) error {
	settled, err := r.config.Settle(byRank, r.Group.Rank())
	if err != nil {
		return err
	}
	if r.config = settled; !settled.MSCCLEnable {
		r.selection.files = nil
	}
	r.selection.tuning.Narrow(settled)
	return nil
}

func (r *Rank) newRouter(machine *algo.Machine) *tune.Router {
	policy := tune.Policy{Config: r.config, Files: r.selection.files, Tuning: r.selection.tuning}
	if r.Group.Rank() == 0 && r.selection.log.Enabled(context.Background(), slog.LevelInfo) {
		policy.Log = r.selection.log
	}
	return tune.NewRouter(policy, machine, r.Group.Rank())
}

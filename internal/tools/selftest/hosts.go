package selftest

import (
	"context"
	"fmt"
	"slices"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/tools/doctor"
	"github.com/shoal/shoal/internal/tools/rails"
	"github.com/shoal/shoal/internal/topo"
)

// SpansHosts reports whether there is a network between the group's ranks.
func SpansHosts(group *bootstrap.Group) bool {
	return slices.ContainsFunc(group.Peers(), func(p bootstrap.Peer) bool { return p.Machine != 0 })
}

// BetweenHosts is collective. It gathers what each rank's examination found, and tests the network.
func BetweenHosts(ctx context.Context, group *bootstrap.Group, cfg *config.Config, examined *doctor.Report, machine *topo.Machine, bytes int,
) (*Report, error) {
	all, err := agree.Exchange(ctx, group, examined.Findings, nil)
	if err != nil {
		return nil, err
	}
	r := newReport(&doctor.Report{Version: examined.Version, Shoal: examined.Shoal, Facts: examined.Facts, Findings: []doctor.Finding{}}, machine)
	r.addFindings(group.Peers(), all)
	r.Network, err = rails.Check(ctx, group, cfg, machine, bytes, r.Report)
	return r, err
}

// addFindings says a finding once, however many hosts have it.
func (r *Report) addFindings(peers []bootstrap.Peer, byRank [][]doctor.Finding) {
	var order []doctor.Finding
	first, machines := map[doctor.Finding]int{}, map[doctor.Finding]map[int]bool{}
	for rank, findings := range byRank {
		for _, f := range findings {
			if machines[f] == nil {
				order, first[f], machines[f] = append(order, f), rank, map[int]bool{}
			}
			machines[f][peers[rank].Machine] = true
		}
	}
	for _, f := range order {
		where := fmt.Sprintf("on %s (rank %d)", peers[first[f]].Hostname, first[f])
		if others := len(machines[f]) - 1; others > 0 {
			where += fmt.Sprintf(" and %d more", others)
		}
		r.Add(f.Severity, f.Check, where+": "+f.Cause, f.Fix)
	}
}

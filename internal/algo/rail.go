package algo

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/quant"
)

// The rail algorithm is direct inside each host and along each rail. Its sums and its all-gather move the ring's bytes
// over a connection to every host, so they run only on request, or to be compressed.
func init() {
	register(Entry{
		Plan: plan.Rail, work: railWork, runs: railRuns,
		competes: func(m *Machine, c plan.Collective) bool {
			return plan.Bundles(c, plan.Rail) && m.Hosts.Several() && m.Hosts.Most > 1
		},
	})
}

func railRuns(m *Machine, c plan.Collective) bool {
	hosts := m.hostsOrRanks()
	if !plan.Bundles(c, plan.Rail) {
		return m.reaches(hosts.Most - 1 + hosts.Sets - 1)
	}
	served, share := min(hosts.Sets, plan.RelayedHosts), call.CeilDiv(hosts.Most, hosts.Fewest)
	peers, operands := hosts.Most-1+served*share, 2*served*hosts.Most
	if share > 1 { // a relay may then serve a rank more than its share, and hear from one that it does not serve
		peers, operands = peers+served, 2*operands
	}
	program := plan.Program{Bundle: plan.RelayBundle(c, hosts.Sets, hosts.Fewest, hosts.Most)}
	return m.Slots.sliceBytes(&program) > 0 && m.reaches(peers) && (m.GPUs == nil || operands <= plan.MaxOperands)
}

func railWork(m *Machine, s call.Shape) Work {
	hosts, c := m.hostsOrRanks(), s.Collective
	others := hosts.Sets - 1
	between := Load{Hops: 1, Messages: others, Bytes: parts(s, m.Ranks-hosts.Fewest)}
	if c == plan.AllReduce || c == plan.Barrier {
		between = twoShotMessages(c, s, hosts.Sets)
	}
	switch {
	case !m.Hosts.Several():
		return m.allPairsWork(between, !c.Rooted())
	case !plan.Bundles(c, plan.Rail):
		if between.Messages *= m.channels; s.Compressed() {
			between.Bytes *= float64(s.Format().BlockBytes()) / float64(quant.BlockLength*s.Type.Size())
		}
		return m.hostsWork(s, between)
	}
	w := m.hostsWork(s, between)
	if c == plan.AllToAll {
		w[BetweenHosts].Bytes = m.allPairsWork(Load{Bytes: parts(s, m.Ranks-1)}, true)[BetweenHosts].Bytes
	}
	w[Inside].Hops, w[Inside].Messages = 1, (hosts.Most-1)*call.CeilDiv(hosts.Sets, plan.RelayedHosts)
	return w
}

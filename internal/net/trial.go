package net

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/net/rdma"
)

// An active port does not show that RDMA gets through: many Ethernet adapters have one on networks that carry none. So a
// network that the user has not insisted on must first carry a message from each adapter to the next host.
const (
	firstPatience = 5 * time.Second
	// morePatience follows if some messages did arrive. Among thousands one may be lost, and by default an adapter
	// repeats it only after 4 to 9 s.
	morePatience = 10 * time.Second
)

// prove is collective, and gives all ranks the same answer. The grievance is "" unless a new trial has failed.
func (t *Transport) prove(ctx context.Context, offers []offer) (works bool, grievance string, err error) {
	if earlier, found := sharedVerdict(offers); found {
		if !earlier.Works {
			t.config.Logger().Info("NET: passing over "+t.label+", which failed an earlier trial", "subsystem", "INIT,NET")
		}
		return earlier.Works, "", nil
	}
	to, from := counterparts(t.group.Peers(), offers, t.group.Rank())
	trial, err := t.backend.(*rdma.Transport).StartTrial(ctx, t.firstTag()+trialTag, to, from)
	if err != nil {
		return false, "", err
	}
	defer trial.Close()
	var all []rdma.Progress
	for _, patience := range [...]time.Duration{firstPatience, morePatience} {
		if all, err = agree.Exchange(ctx, t.group, trial.Wait(ctx, min(patience, t.config.Timeout/4)), nil); err != nil {
			return false, "", err
		}
		works = !slices.ContainsFunc(all, isStuck)
		if works || slices.ContainsFunc(all, hasFailed) || !slices.ContainsFunc(all, func(p rdma.Progress) bool { return p.Received }) {
			break
		}
	}
	if t.remember(offers, works); !works {
		grievance = t.explainTrial(offers, all)
	}
	return works, grievance, nil
}

func isStuck(p rdma.Progress) bool   { return len(p.Awaited) > 0 }
func hasFailed(p rdma.Progress) bool { return p.Error != "" }

func (t *Transport) explainTrial(offers []offer, all []rdma.Progress) string {
	rank := slices.IndexFunc(all, hasFailed)
	cause := "it did not arrive in time; the ports are active, but the network between them probably carries no RDMA: " +
		"check the cables, the switches, NCCL_IB_HCA and NCCL_IB_GID_INDEX"
	if rank >= 0 {
		cause = fmt.Sprintf("rank %d got: %s", rank, all[rank].Error)
	} else {
		rank = slices.IndexFunc(all, isStuck)
	}
	end := func(rank int) string {
		return fmt.Sprintf("adapter %s:%d of %s", offers[rank].Adapter.Name, offers[rank].Adapter.Port, t.describe(rank))
	}
	stuck := len(slices.DeleteFunc(slices.Clone(all), func(p rdma.Progress) bool { return !isStuck(p) }))
	return fmt.Sprintf("a trial message over %s failed on %d of %d ranks, as between %s and %s: %s",
		offers[0].Name, stuck, len(all), end(rank), end(all[rank].Awaited[0]), cause)
}

// counterparts returns a rank's peers in a trial. The first rank on each adapter of a host sends to the next host: to the
// adapter of the same name if there is one, since some fabrics have no route between rails.
func counterparts(peers []bootstrap.Peer, offers []offer, rank int) (to, from []int) {
	oneMachine := !slices.ContainsFunc(peers, func(p bootstrap.Peer) bool { return p.Machine != peers[0].Machine })
	alike := func(a int) func(int) bool {
		return func(b int) bool {
			return offers[a].Adapter.Name == offers[b].Adapter.Name && offers[a].Adapter.Port == offers[b].Adapter.Port
		}
	}
	var hosts [][]int
	places, mine := map[int]int{}, 0
	for other, peer := range peers {
		host := peer.Machine
		if oneMachine {
			host = peer.Host
		}
		place, known := places[host]
		if !known {
			place, places[host], hosts = len(hosts), len(hosts), append(hosts, nil)
		}
		if !slices.ContainsFunc(hosts[place], alike(other)) {
			hosts[place] = append(hosts[place], other)
		}
		if other == rank {
			mine = place
		}
	}
	for _, place := range [...]int{mine, (mine + len(hosts) - 1) % len(hosts)} {
		next := hosts[(place+1)%len(hosts)]
		for i, sender := range hosts[place] {
			receiver := next[i%len(next)]
			if j := slices.IndexFunc(next, alike(sender)); j >= 0 {
				receiver = next[j]
			}
			if sender == rank {
				to = append(to, receiver)
			} else if receiver == rank {
				from = append(from, sender)
			}
		}
	}
	return to, from
}

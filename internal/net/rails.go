package net

import (
	"slices"

	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/backend"
	"github.com/shoal/shoal/internal/net/verbs"
)

// FollowRails is for a rank that sends from host memory, which every adapter reaches. Some RoCE fabrics have no route
// between rails, so it then sends through this machine's adapter on the receiver's. Call it before any rank connects.
func (t *Transport) FollowRails() {
	railed, able := t.backend.(backend.Railed)
	if !able || t.Traits().Adapter.Link != verbs.Ethernet || t.config.PXNDisable {
		return
	}
	var nearby []adapter.Properties
	peers := t.group.Peers()
	for rank, peer := range peers {
		if peer.Machine == peers[t.group.Rank()].Machine {
			nearby = append(nearby, t.Adapters[rank])
		}
	}
	traits := t.Traits()
	railed.SendThrough(func(peer int) int { return onRailOf(t.Adapters[peer], traits, nearby) })
}

// onRailOf returns the index of the adapter that has the name of a peer's, or else of the rank's own. It must be one that
// a rank of this machine uses, because on another host the same name may belong to a port for management.
func onRailOf(theirs adapter.Properties, traits backend.Traits, nearby []adapter.Properties) int {
	alike := func(a adapter.Properties) bool { return a.Name == theirs.Name && a.Port == theirs.Port }
	if index := slices.IndexFunc(traits.Adapters, alike); index >= 0 && slices.ContainsFunc(nearby, alike) {
		return index
	}
	return traits.Index
}

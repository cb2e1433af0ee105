package net

import (
	"slices"
	"testing"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/backend"
	"github.com/shoal/shoal/internal/net/verbs"
)

// railedBackend only remembers which adapter it is to send through.
type railedBackend struct {
	backend.Backend
	traits     backend.Traits
	adapterFor func(peer int) int
}

func (b *railedBackend) Traits() backend.Traits                    { return b.traits }
func (b *railedBackend) SendThrough(adapterFor func(peer int) int) { b.adapterFor = adapterFor }

func TestHostMemoryLeavesOnTheReceiversRail(t *testing.T) {
	cfg := config.Default()
	groups, err := bootstrap.Local(t.Context(), cfg, 4)
	must(t, err)
	defer func() {
		for _, group := range groups {
			must(t, group.Close(nil))
		}
	}()
	// The last two ranks pose as another machine. No rank of the first uses the adapter c.
	peers := groups[0].Peers()
	peers[2].Machine, peers[3].Machine = 1, 1
	for link, want := range map[string][]int{verbs.Ethernet: {1, 0}, verbs.InfiniBand: {0, 0}} {
		a, b, c := adapter.Properties{Name: "a", Link: link}, adapter.Properties{Name: "b", Link: link}, adapter.Properties{Name: "c", Link: link}
		own := &railedBackend{traits: backend.Traits{Adapter: a, Adapters: []adapter.Properties{a, b, c}}, adapterFor: func(int) int { return 0 }}
		transport := &Transport{Queues: own, backend: own, group: groups[0], config: cfg, kind: overVerbs}
		transport.adopt([]offer{{Adapter: a}, {Adapter: b}, {Adapter: b}, {Adapter: c}})
		if got := []int{own.adapterFor(2), own.adapterFor(3)}; !slices.Equal(got, want) {
			t.Errorf("on %s it sends through %v, want %v", link, got, want)
		}
	}
}

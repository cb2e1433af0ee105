package net

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/plugin/plugintest"
	"github.com/shoal/shoal/internal/net/rdma"
	"github.com/shoal/shoal/internal/topo"
)

// wantNetwork joins a new group in which each rank is a host, and has the plugin's adapter of its own number.
func wantNetwork(t *testing.T, p *plugintest.Plugin, ranks int, want string) {
	t.Helper()
	cfg := config.Default()
	cfg.SocketIfname, cfg.SHMDisable, cfg.IBDisable, cfg.NetPlugins, cfg.Timeout = "=lo", true, true, []string{p.Path}, 8*time.Second
	groups, err := bootstrap.Local(t.Context(), cfg, ranks)
	must(t, err)
	var opening sync.WaitGroup
	for rank, group := range groups {
		opening.Go(func() {
			choose := func(adapter.Network) (int, topo.Distance) { return rank, topo.OneNode }
			opened, err := Open(t.Context(), group, cfg, Options{Channels: 1, MaxBytes: maxBytes, Choose: choose})
			if err == nil {
				if got := opened.Traits().Name; got != want {
					t.Errorf("rank %d has %s, want %s", rank, got, want)
				}
				err = opened.Close()
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
	opening.Wait()
	for _, group := range groups {
		must(t, group.Close(nil))
	}
}

func TestATrialIsNotRepeated(t *testing.T) {
	p := plugintest.Build(t, 12, "ADAPTERS=4")
	// The last group has an adapter that the first did not.
	for _, step := range []struct{ ranks, messages int }{{3, 3}, {3, 3}, {2, 3}, {4, 7}} {
		wantNetwork(t, p, step.ranks, "Loopback")
		if got := p.Count("received"); got != step.messages*rdma.TrialBytes {
			t.Errorf("%d bytes have arrived after %+v", got, step)
		}
	}
}

func TestOneDeadAdapterMovesAllRanksOnce(t *testing.T) {
	p := plugintest.Build(t, 12, "ADAPTERS=4", "PACES=0,0,0,1000000000")
	wantNetwork(t, p, 4, "Socket")
	regions := p.Count("host_regions")
	if wantNetwork(t, p, 4, "Socket"); regions == 0 || p.Count("host_regions") != regions {
		t.Errorf("the first group registered %d regions, and both %d", regions, p.Count("host_regions"))
	}
}

// The message takes 2.5 s, and each wait is 2 s.
func TestASlowAdapterAmongGoodOnesGetsMoreTime(t *testing.T) {
	pace := 2500 * time.Millisecond / rdma.TrialBytes
	wantNetwork(t, plugintest.Build(t, 12, "ADAPTERS=3", fmt.Sprint("PACES=0,0,", int(pace))), 3, "Loopback")
}

func TestEveryAdapterHasACounterpart(t *testing.T) {
	const rails = 4
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		var peers []bootstrap.Peer
		var offers []offer
		used, hosts := map[[2]int]bool{}, 2+random.IntN(4)
		for rank := range hosts + random.IntN(30) {
			host, port := rank, random.IntN(rails)
			if rank >= hosts {
				host = random.IntN(hosts)
			}
			peers, offers = append(peers, bootstrap.Peer{Host: rank, Machine: host}), append(offers, offer{Adapter: adapter.Properties{Port: port}})
			used[[2]int{host, port}] = true
		}
		sent, received := 0, 0
		for rank, peer := range peers {
			to, from := counterparts(peers, offers, rank)
			if sent, received = sent+len(to), received+len(from); len(to) > 1 || len(from) > rails {
				t.Fatalf("rank %d sends to %v and receives from %v", rank, to, from)
			}
			for _, other := range to {
				_, expected := counterparts(peers, offers, other)
				next, port := (peer.Machine+1)%hosts, offers[rank].Adapter.Port
				if !slices.Contains(expected, rank) || peers[other].Machine != next || used[[2]int{next, port}] && offers[other].Adapter.Port != port {
					t.Fatalf("rank %d sends to %d, which expects %v, among %+v", rank, other, expected, peers)
				}
			}
		}
		if sent != len(used) || received != sent {
			t.Fatalf("%d adapters send %d messages and receive %d", len(used), sent, received)
		}
	}
}

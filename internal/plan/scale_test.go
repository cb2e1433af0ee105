package plan_test

import (
	"math/bits"
	"slices"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/verify"
)

func equalHosts(hosts, each int) (hostOf []int) {
	for host := range hosts {
		hostOf = append(hostOf, slices.Repeat([]int{host}, each)...)
	}
	return hostOf
}

func isWire(ref plan.Ref) bool { return ref.Place == plan.Wire }

// crossings returns, for each step, whether it sends to another host and whether it sends inside its own.
func crossings(channel plan.Channel, hostOf []int, rank int) (away, inside []bool) {
	away, inside = make([]bool, len(channel)), make([]bool, len(channel))
	for i, step := range channel {
		for _, move := range step.Moves {
			for _, to := range move.To {
				away[i] = away[i] || isWire(to) && hostOf[to.Index] != hostOf[rank]
				inside[i] = inside[i] || isWire(to) && hostOf[to.Index] == hostOf[rank]
			}
		}
	}
	return away, inside
}

func TestPATSendsOneMessageInEachRound(t *testing.T) {
	for _, hosts := range []int{2, 3, 7, 32, 100, 128} {
		for _, c := range []plan.Collective{plan.AllGather, plan.ReduceScatter} {
			hostOf := equalHosts(hosts, 8)
			program, err := plan.Build(plan.Spec{Collective: c, Algorithm: plan.PAT, Ranks: len(hostOf), Hosts: hostOf}, 11)
			away, _ := crossings(program.Channels[0], hostOf, 11)
			messages := len(slices.DeleteFunc(away, func(sends bool) bool { return !sends }))
			if want := bits.Len(uint(hosts - 1)); err != nil || messages != want {
				t.Errorf("%v on %d hosts: %d messages, want %d; %v", c, hosts, messages, want, err)
			}
		}
	}
}

func TestPATTakesLogarithmicStepsOnManyHosts(t *testing.T) {
	for _, hosts := range []int{25, 256, 2000, 2048} {
		hostOf, rounds := equalHosts(hosts, 8), bits.Len(uint(hosts-1))
		for _, c := range []plan.Collective{plan.AllGather, plan.ReduceScatter} {
			program, err := plan.Build(plan.Spec{Collective: c, Algorithm: plan.PAT, Ranks: len(hostOf), Hosts: hostOf, Channels: 32}, 83)
			if err != nil {
				t.Fatal(err)
			}
			messages := 0
			for _, channel := range program.Channels {
				away, _ := crossings(channel, hostOf, 83)
				messages += len(slices.DeleteFunc(away, func(sends bool) bool { return !sends }))
				// A round sends once and receives once. The host's ranks then swap three bundles at most.
				if len(channel) > 1+2*rounds+2*3 {
					t.Errorf("%v on %d hosts: a channel has %d steps", c, hosts, len(channel))
				}
			}
			if messages > 2*rounds+len(program.Channels) || program.Scratch > 64 {
				t.Errorf("%v on %d hosts: %d messages, and %d chunks of scratch", c, hosts, messages, program.Scratch)
			}
		}
	}
}

// These need more bundles in a round than a link buffers, or more peers than a channel may have.
func TestWidePlansAreRight(t *testing.T) {
	uneven := append(equalHosts(40, 16), 40)
	for _, c := range []plan.Collective{plan.AllGather, plan.ReduceScatter} {
		inspect(t, plan.Spec{Collective: c, Algorithm: plan.PAT, Ranks: len(uneven), Hosts: uneven})
		for _, hostOf := range [][]int{equalHosts(25, 8), append(equalHosts(13, 8), 13, 13), equalHosts(131, 1)} {
			p, _ := inspect(t, plan.Spec{Collective: c, Algorithm: plan.PAT, Ranks: len(hostOf), Hosts: hostOf, Channels: 4})
			if len(p.Programs[0].Channels) < 2 {
				t.Errorf("%v on %d ranks has one channel", c, len(hostOf))
			}
		}
	}
	for _, c := range []plan.Collective{plan.AllToAll, plan.Gather, plan.Scatter} {
		for _, ranks := range []int{65, 66, 128, 129} {
			p, _ := inspect(t, plan.Spec{Collective: c, Algorithm: plan.DDAFlat, Ranks: ranks, Root: ranks - 2})
			for rank, program := range p.Programs {
				if program.MostPeers() > plan.MaxPeers {
					t.Fatalf("%v on %d ranks: a channel of rank %d has %d peers", c, ranks, rank, program.MostPeers())
				}
			}
		}
	}
}

// A message to the next host must not wait for the copies that hand its data out, nor they for the next message.
func TestRingSendsInsideAHostWhileAHopIsUnderWay(t *testing.T) {
	hostOf := equalHosts(4, 8)
	for _, c := range []plan.Collective{plan.AllReduce, plan.AllGather, plan.ReduceScatter} {
		channel := build(t, plan.Spec{Collective: c, Algorithm: plan.Ring, Ranks: 32, Hosts: hostOf}).Programs[9].Channels[0]
		away, inside := crossings(channel, hostOf, 9)
		for i := 1; i < len(channel); i++ { // an all-gather's first step has nothing to wait for
			if away[i] && (inside[i] || !inside[i+1]) {
				t.Errorf("%v: the steps send away as %v, and inside as %v", c, away, inside)
			}
		}
	}
}

func TestVerifierChecksBundles(t *testing.T) {
	for want, spoil := range map[string]func(p *plan.Plan){
		"must be equal": func(p *plan.Plan) { p.EqualChunks = false },
		"more than the 1 chunks": func(p *plan.Plan) {
			for _, program := range p.Programs {
				program.Bundle = 1
			}
		},
		"takes 2 chunks": func(p *plan.Plan) { last := &p.Programs[0].Channels[0][3]; last.Moves = last.Moves[:1] },
		"but must get":   func(p *plan.Plan) { slices.Reverse(p.Programs[0].Channels[0][3].Moves) },
	} {
		p := build(t, plan.Spec{Collective: plan.AllGather, Algorithm: plan.PAT, Ranks: 4})
		spoil(p)
		if err := verify.Plan(p); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

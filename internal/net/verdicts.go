package net

import (
	"fmt"
	"slices"
	"sync"

	"github.com/shoal/shoal/internal/net/adapter"
)

// verdict is the outcome of a trial. Ranks that all know it were all in that trial, and need no other.
type verdict struct {
	Trial string
	Works bool
}

// keptVerdicts is how many are remembered for an adapter, which keeps an offer short.
const keptVerdicts = 8

// verdicts has the latest that this process knows for each of its host's adapters, newest first.
var verdicts = struct {
	sync.Mutex
	of map[string][]verdict
}{of: map[string][]verdict{}}

// subject names an adapter, with the settings in which a process's communicators may differ.
func (t *Transport) subject(a adapter.Properties) string {
	return fmt.Sprintln(t.kind, t.Traits().Name, a.Name, a.Port, t.config.NetPlugins, t.config.IBTrafficClass)
}

func (t *Transport) recall() []verdict {
	verdicts.Lock()
	defer verdicts.Unlock()
	return verdicts.of[t.subject(t.Traits().Adapter)]
}

// remember stores a trial's outcome for the adapters of all of the machine's ranks, since this rank may get any of them in a
// smaller communicator.
func (t *Transport) remember(offers []offer, works bool) {
	v, peers := verdict{fmt.Sprint(t.group.Name(), "/", t.options.Tag), works}, t.group.Peers()
	verdicts.Lock()
	defer verdicts.Unlock()
	for rank, peer := range peers {
		if peer.Machine != peers[t.group.Rank()].Machine {
			continue
		}
		subject := t.subject(offers[rank].Adapter)
		if known := verdicts.of[subject]; !slices.Contains(known, v) {
			verdicts.of[subject] = append([]verdict{v}, known[:min(len(known), keptVerdicts-1)]...)
		}
	}
}

// sharedVerdict returns the newest that every rank knows.
func sharedVerdict(offers []offer) (_ verdict, found bool) {
	for _, v := range offers[0].Verdicts {
		if !slices.ContainsFunc(offers, func(o offer) bool { return !slices.Contains(o.Verdicts, v) }) {
			return v, true
		}
	}
	return verdict{}, false
}

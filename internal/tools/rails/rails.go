// Package rails measures every RDMA adapter of a job's hosts, and finds those that are slow or broken.
//
// A rail is the adapters that have the same place on each host. One rail after another, every host sends to the next
// and receives from the one before. A bad transfer has two ends, so each end is then tried with a good partner.
package rails

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/tools/doctor"
	"github.com/shoal/shoal/internal/topo"
)

// Result is what was measured.
type Result struct {
	Hosts     []Host     `json:"hosts"`
	Adapters  []Adapter  `json:"adapters"`
	Transfers []Transfer `json:"transfers"`
}

// Host has the name of its network, or else says why it has none.
type Host struct {
	Name    string `json:"name"`
	Rank    int    `json:"first_rank"`
	Network string `json:"network,omitempty"`
	Why     string `json:"why,omitempty"`
}

// Adapter is one port, and the rank that tests it.
type Adapter struct {
	Host int     `json:"host"`
	Rail int     `json:"rail"`
	Rank int     `json:"rank"`
	Name string  `json:"name"`
	GBps float64 `json:"stated_gbps"`
	// GPU is the bus id of the one whose memory it reaches by GPUDirect, or empty for host memory.
	GPU string `json:"gpu,omitempty"`
}

// Transfer is a stream of messages between two of the adapters.
type Transfer struct {
	Route
	// Retest says that it was made to explain an earlier one.
	Retest bool    `json:"retest,omitempty"`
	GBps   float64 `json:"gbps"`
	Error  string  `json:"error,omitempty"`
}

// Route has indices of adapters. HostMemory rules out GPUDirect.
type Route struct {
	From       int  `json:"from"`
	To         int  `json:"to"`
	HostMemory bool `json:"host_memory,omitempty"`
}

// offer is what a rank can test.
type offer struct {
	Network, Why string
	Adapters     []Adapter
}

// Check is collective, and gives every rank the same result and findings. Bytes limits a message.
func Check(ctx context.Context, group *bootstrap.Group, cfg *config.Config, machine *topo.Machine, bytes int, report *doctor.Report,
) (_ *Result, err error) {
	runtime.LockOSThread() // for a plugin
	defer runtime.UnlockOSThread()
	s := openStation(group, cfg, machine, bytes)
	defer func() { err = errors.Join(err, s.close()) }()
	offers, err := agree.Exchange(ctx, group, s.offer, nil)
	if err != nil {
		return nil, err
	}
	j := &judge{Result: layOut(group.Peers(), offers), report: report}
	j.measure = func(routes []Route) ([]Transfer, error) { return s.round(ctx, j.Adapters, routes) }
	return j.Result, j.run()
}

// layOut gives each adapter to the first rank of its host that has it, or to the first that has GPUDirect for it.
func layOut(peers []bootstrap.Peer, offers []offer) *Result {
	r := &Result{Adapters: []Adapter{}, Transfers: []Transfer{}}
	var byHost [][]Adapter
	for rank, peer := range peers {
		o := offers[rank]
		if peer.Machine == len(r.Hosts) {
			r.Hosts, byHost = append(r.Hosts, Host{Name: peer.Hostname, Rank: rank, Network: o.Network, Why: o.Why}), append(byHost, nil)
		}
		// One rank without the network takes it from the whole job.
		if host := &r.Hosts[peer.Machine]; host.Network != "" && o.Network != host.Network {
			host.Network, host.Why = "", fmt.Sprintf("rank %d differs from rank %d: %s", rank, host.Rank, cmp.Or(o.Why, "it has "+o.Network))
		}
		own := &byHost[peer.Machine]
		for _, a := range o.Adapters {
			a.Host, a.Rank = peer.Machine, rank
			if i := indexOf(*own, a.Name); i < 0 {
				*own = append(*own, a)
			} else if (*own)[i].GPU == "" && a.GPU != "" {
				(*own)[i] = a
			}
		}
	}
	// On a host that lacks an adapter the places are off by one, so there the names say which rail is meant.
	fullest := slices.MaxFunc(byHost, func(a, b []Adapter) int { return len(a) - len(b) })
	for _, own := range byHost {
		byName := len(own) < len(fullest) && !slices.ContainsFunc(own, func(a Adapter) bool { return indexOf(fullest, a.Name) < 0 })
		for place, a := range own {
			if a.Rail = place; byName {
				a.Rail = indexOf(fullest, a.Name)
			}
			r.Adapters = append(r.Adapters, a)
		}
	}
	return r
}

func indexOf(adapters []Adapter, name string) int {
	return slices.IndexFunc(adapters, func(a Adapter) bool { return a.Name == name })
}

// rails returns the indices of each rail's adapters, in the order of their hosts.
func (r *Result) rails() (rails [][]int) {
	for i, a := range r.Adapters {
		for len(rails) <= a.Rail {
			rails = append(rails, nil)
		}
		rails[a.Rail] = append(rails[a.Rail], i)
	}
	return rails
}

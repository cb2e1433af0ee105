package net

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/backend"
	"github.com/shoal/shoal/internal/net/plugin"
	"github.com/shoal/shoal/internal/net/poll"
	"github.com/shoal/shoal/internal/net/rdma"
	"github.com/shoal/shoal/internal/net/tcp"
	"github.com/shoal/shoal/internal/net/ucx"
	"github.com/shoal/shoal/internal/net/verbs"
	"github.com/shoal/shoal/internal/transport"
)

// kind is a kind of network. They are in the order of preference.
type kind int

const (
	overPlugin kind = iota
	overVerbs
	overUCX
	overTCP
)

// candidates returns the kinds to try. The last one's failure is the communicator's.
func candidates(cfg *config.Config, oneHost bool) []kind {
	insisted := map[string]kind{config.Plugin: overPlugin, config.Verbs: overVerbs, config.UCX: overUCX, config.TCP: overTCP}
	if only, insists := insisted[cfg.Net]; insists {
		return []kind{only}
	}
	switch {
	case oneHost: // a GPU's proxy meets a host engine, over Unix sockets
		return []kind{overTCP}
	case cfg.Net == config.VerbsIfAble:
		return []kind{overVerbs, overTCP}
	}
	return []kind{overPlugin, overVerbs, overTCP}
}

// offer is the best network that a rank has started.
type offer struct {
	Kind    kind
	Name    string
	Adapter adapter.Properties `json:",omitzero"`
	UCX     ucx.PeerInfo       `json:",omitzero"`
	// Streams is how many it would use for a channel over TCP.
	Streams int
	// Why says what kept it from the better ones, and Expected that its user counts on one of them.
	Why      string `json:",omitzero"`
	Expected bool   `json:",omitzero"`
	// Port is an active RDMA port of its host, unless the user has ruled those out.
	Port string `json:",omitzero"`
	// TriedPlugin says that it found one, which failed.
	TriedPlugin bool `json:",omitzero"`
	// Verdicts are those of its process's earlier trials of the adapter.
	Verdicts []verdict `json:",omitzero"`
}

const askForTCP = "Set NCCL_NET=Socket if TCP is what you want"

var errNoPlugin = errors.New("no net plugin is installed or allowed; set NCCL_NET_PLUGIN to its path")

// Open is collective. Each rank starts the most preferred network that it can. Ranks that got a better one than others then
// fall back, until all have the same. Unless it is the last resort, it must then pass a trial. No connection and no buffer
// remains: a link makes those when it is first used.
func Open(ctx context.Context, group *bootstrap.Group, cfg *config.Config, options Options) (*Transport, error) {
	peers := group.Peers()
	kinds := candidates(cfg, !slices.ContainsFunc(peers, func(p bootstrap.Peer) bool { return p.Host != peers[0].Host }))
	mine := offer{Streams: 1}
	if options.Proxied {
		mine.Streams = min(max(cfg.Streams, 1), tcp.MostStreams)
	}
	if len(kinds) > 1 && !cfg.IBDisable || kinds[0] == overUCX {
		mine.Port = cmp.Or(verbs.ActivePorts()...)
	}
	var t *Transport
	var failedTrials []string
	for {
		var failure error
		if t == nil {
			t, failure = startFirst(group, cfg, options, kinds, &mine)
		}
		offers, err := agree.Exchange(ctx, group, mine, failure)
		if err != nil {
			return nil, errors.Join(err, t.closeIfOpen())
		}
		least, grievance, agreed := common(offers)
		if agreed && least != kinds[len(kinds)-1] {
			var why string
			if agreed, why, err = t.prove(ctx, offers); err != nil {
				return nil, errors.Join(err, t.Close())
			}
			if why != "" {
				failedTrials = append(failedTrials, why)
			}
			if !agreed {
				_ = t.Close() // the trial has said what is wrong with it
				t, kinds = nil, kinds[slices.Index(kinds, least)+1:]
				continue
			}
		}
		if agreed {
			t.adopt(offers)
			t.warn(offers, failedTrials)
			return t, nil
		}
		if grievance != "" && group.Rank() == 0 {
			mine.Why, mine.Expected = grievance, true
		}
		// A rank that has no plugin says why only now that another has one.
		if mine.Kind > overPlugin && slices.ContainsFunc(offers, func(o offer) bool { return o.Kind == overPlugin }) {
			if !mine.TriedPlugin {
				mine.Why = errNoPlugin.Error()
			}
			mine.Expected = true
		}
		if kinds = slices.DeleteFunc(kinds, func(k kind) bool { return k < least }); mine.Kind < least {
			_ = t.Close() // it has carried nothing
			t = nil
		}
		if len(kinds) == 0 {
			return nil, errors.New(grievance)
		}
	}
}

// common returns the best kind that all ranks may yet have, and whether they already have it. The grievance explains a
// fallback because their plugins, or the kinds of their adapters' links, differ. It is "" otherwise.
func common(offers []offer) (least kind, grievance string, agreed bool) {
	first := offers[0]
	least = slices.MaxFunc(offers, func(a, b offer) int { return cmp.Compare(a.Kind, b.Kind) }).Kind
	other := slices.IndexFunc(offers, func(o offer) bool { return o.Kind != first.Kind || o.Name != first.Name })
	if other >= 0 && least == overPlugin {
		return least + 1, fmt.Sprintf("the net plugin is %s on rank 0 but %s on rank %d; install the same on every host",
			first.Name, offers[other].Name, other), false
	}
	stranger := slices.IndexFunc(offers, func(o offer) bool { return o.Adapter.Link != first.Adapter.Link })
	if other < 0 && stranger >= 0 {
		theirs := offers[stranger].Adapter
		return least + 1, fmt.Sprintf("the link is %s on adapter %s:%d of rank 0 but %s on adapter %s:%d of rank %d; check that their "+
			"hosts' other ports are up, or name adapters of one kind in NCCL_IB_HCA",
			first.Adapter.Link, first.Adapter.Name, first.Adapter.Port, theirs.Link, theirs.Name, theirs.Port, stranger), false
	}
	return least, "", other < 0
}

func (t *Transport) closeIfOpen() error {
	if t == nil {
		return nil
	}
	return t.Close()
}

func startFirst(group *bootstrap.Group, cfg *config.Config, options Options, kinds []kind, mine *offer) (t *Transport, err error) {
	for _, k := range kinds {
		if k == overVerbs && cfg.IBDisable && len(kinds) > 1 {
			mine.Why = cmp.Or(mine.Why, "it has "+cfg.Spelling("SHOAL_IB_DISABLE")+"=1")
			continue
		}
		if t, err = start(group, cfg, options, k); err == nil {
			traits := t.Traits()
			mine.Kind, mine.Name, mine.Adapter, mine.Verdicts = k, traits.Name, traits.Adapter, t.recall()
			if worker, ok := t.backend.(*ucx.Backend); ok {
				mine.UCX = worker.Self
			}
			return t, nil
		}
		if errors.Is(err, plugin.ErrNone) {
			if err = errNoPlugin; !cfg.NamesPlugin() {
				continue
			}
		}
		cfg.Logger().Info("NET: "+err.Error(), "subsystem", "INIT,NET")
		if mine.Why != "" {
			mine.Why += "; and "
		}
		mine.Why += err.Error()
		mine.Expected, mine.TriedPlugin = mine.Expected || asksFor(cfg, k), mine.TriedPlugin || k == overPlugin
	}
	return nil, err
}

// asksFor reports whether the settings show that the user counts on a kind of network.
func asksFor(cfg *config.Config, k kind) bool {
	if k == overPlugin {
		return cfg.NamesPlugin() || len(cfg.NetPlugins) > 0
	}
	return cfg.Net == config.VerbsIfAble || cfg.IBHCA != ""
}

func start(group *bootstrap.Group, cfg *config.Config, options Options, k kind) (_ *Transport, err error) {
	t := &Transport{options: options, group: group, config: cfg, kind: k, links: map[int]transport.Link{}}
	// A deadline keeps the group from applying its own timeout: a call's deadline is its caller's business.
	t.open, t.cancel = context.WithTimeout(context.Background(), config.Forever)
	t.poller = poll.New()
	if t.backend, err = t.startBackend(); err != nil {
		t.backend = nil
		return nil, errors.Join(err, t.Close())
	}
	t.Queues, t.label = t.backend, labelOf(t.backend.Traits())
	return t, nil
}

func (t *Transport) startBackend() (backend.Backend, error) {
	options := backend.Options{
		Group: t.group, Config: t.config, Poller: t.poller, FirstTag: t.firstTag() + carrierTags,
		Channels: t.options.Channels, MaxBytes: t.options.MaxBytes, Proxied: t.options.Proxied, Crowded: t.options.Processors < 2,
		Broken: t.broken, Failed: t.failed,
	}
	switch t.kind {
	case overPlugin:
		return rdma.Open(t.open, options, rdma.Source{Bind: t.options.Bind, Choose: t.choose, Open: func() (adapter.Network, error) {
			return openPlugin(t.group, t.config, t.options.Tag)
		}})
	case overVerbs:
		return rdma.Open(t.open, options, rdma.Source{Choose: t.choose, Open: func() (adapter.Network, error) { return verbs.Open(t.config) }})
	case overUCX:
		worker, err := ucx.New(ucx.Options{
			Config: t.config, Poller: t.poller, Rank: t.group.Rank(), Channels: options.Channels, MaxBytes: options.MaxBytes, Broken: t.broken,
		})
		return ucx.NewBackend(worker), err
	}
	return tcp.New(t.open, options), nil
}

func (t *Transport) choose(network adapter.Network) (index int) {
	if t.options.Choose != nil {
		index, t.distance = t.options.Choose(network)
	}
	return index
}

// adopt records each rank's adapter and addresses, once all have agreed on the network.
func (t *Transport) adopt(offers []offer) {
	t.Adapters = make([]adapter.Properties, len(offers))
	worker, isUCX := t.backend.(*ucx.Backend)
	// Without a port, UCX is TCP too.
	t.rdma = t.kind < overUCX || isUCX && !slices.ContainsFunc(offers, func(o offer) bool { return o.Port == "" })
	for rank, o := range offers {
		if t.Adapters[rank] = o.Adapter; isUCX {
			worker.Peers = append(worker.Peers, o.UCX)
		}
	}
	if sockets, isTCP := t.backend.(*tcp.Transport); isTCP {
		sockets.Streams = slices.MinFunc(offers, func(a, b offer) int { return a.Streams - b.Streams }).Streams
	}
	if !t.options.Proxied {
		t.FollowRails()
	}
}

func (t *Transport) warn(offers []offer, failedTrials []string) {
	if t.group.Rank() != 0 {
		return
	}
	if because := strings.Join(failedTrials, "; and "); because != "" && t.kind == overTCP {
		warnOnce(t.config.Logger(), "hosts will talk over TCP, because "+because+". "+askForTCP)
	} else if because != "" {
		warnOnce(t.config.Logger(), "hosts will talk over "+offers[0].Name+", not the net plugin, because "+because)
	}
	if warning := t.surprise(offers); warning != "" {
		warnOnce(t.config.Logger(), warning)
	}
}

// surprise says why the network is not the one that the user would expect, or returns "".
func (t *Transport) surprise(offers []offer) string {
	culprit := slices.IndexFunc(offers, func(o offer) bool { return o.Expected })
	if t.kind != overTCP && culprit >= 0 {
		return fmt.Sprintf("hosts will talk over %s, not the net plugin, because on %s: %s", offers[0].Name, t.describe(culprit), offers[culprit].Why)
	}
	if culprit < 0 {
		culprit = slices.IndexFunc(offers, func(o offer) bool { return o.TriedPlugin })
	}
	beside := ""
	if idle := slices.IndexFunc(offers, func(o offer) bool { return o.Port != "" }); idle >= 0 {
		beside = fmt.Sprintf(", although the RDMA port %s of rank %d is active", offers[idle].Port, idle)
		if culprit < 0 {
			culprit = slices.IndexFunc(offers, func(o offer) bool { return o.Why != "" })
		}
	}
	if t.kind != overTCP || culprit < 0 {
		return ""
	}
	return fmt.Sprintf("hosts will talk over TCP%s, because on %s: %s. %s", beside, t.describe(culprit), offers[culprit].Why, askForTCP)
}

// warned holds the warnings that this process has given. A job has many communicators, and each up to two networks.
var warned sync.Map

func warnOnce(log *slog.Logger, warning string) {
	if _, before := warned.LoadOrStore(warning, true); !before {
		log.Warn(warning, "subsystem", "INIT,NET")
	}
}

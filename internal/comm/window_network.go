package comm

import (
	"context"
	"errors"
	"slices"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/onesided"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/proxy"
)

// windowsNetworkTag keeps the connections of the agents' network apart from those of the engines and the proxies.
const windowsNetworkTag = 2

// remote carries a rank's puts over the network, to the peers whose windows it cannot write itself. The field windows is nil
// on a rank without a GPU.
type remote struct {
	agent   *onesided.Agent
	windows *proxy.Windows
}

// signalsInMemory reports whether a peer's signals need no network.
func (r *Rank) signalsInMemory(peer int) (near bool) {
	if r.GPU != nil {
		return r.signalsInGPUMemory(peer)
	}
	_, near = r.oneSided.host.Load().PlaceOf(peer)
	return near
}

// putsInMemory reports whether a put needs no network.
func (r *Rank) putsInMemory(w *call.Window, peer int) bool {
	switch {
	case !r.signalsInMemory(peer):
		return false
	case r.GPU != nil:
		return w.Bases[peer] != 0 || w.Bytes[peer] == 0
	}
	return onesided.Reaches(w, peer) || w.Bytes[peer] == 0
}

// openRemote is collective, and gives every rank an agent once any has a peer that memory does not reach.
func (r *Rank) openRemote(ctx context.Context, inMemory func(peer int) bool) error {
	if r.oneSided.remote.Load() != nil {
		return nil
	}
	needs, err := agree.Exchange(ctx, r.Group, len(r.ranksWhere(inMemory)) < r.Group.Size(), nil)
	if err != nil || !slices.Contains(needs, true) {
		return err
	}
	options := r.networkOptions(windowsNetworkTag, onesided.Channels, onesided.PieceBytes)
	options.Proxied = true
	network, err := net.Open(ctx, r.Group, r.gpuNetworkConfig(), options)
	if err != nil {
		return err
	}
	made, failure := r.newRemote(network)
	if err := agree.Succeeded(ctx, r.Group, failure); err != nil {
		if made == nil {
			return errors.Join(err, network.Close())
		}
		return errors.Join(err, made.close())
	}
	r.oneSided.remote.Store(made)
	return nil
}

func (r *Rank) newRemote(network *net.Transport) (*remote, error) {
	options := onesided.Options{Group: r.Group, Monitor: r.Monitor, Config: r.config, Log: r.logger("NET"), Network: network}
	if host := r.oneSided.host.Load(); host != nil {
		options.Sink = host
		agent := onesided.NewAgent(options)
		host.Serve(agent)
		return &remote{agent: agent}, nil
	}
	windows, err := proxy.NewWindows(r.heap, options)
	if err != nil {
		return nil, err
	}
	return &remote{windows.Agent, windows}, r.GPU.OpenRemote(windows)
}

// The methods that follow accept a nil remote.

func (n *remote) expose(w *Window) {
	switch {
	case n == nil:
	case n.windows != nil:
		n.windows.Expose(w.Number, w.own.region())
	default:
		n.agent.Expose(onesided.HostExposure(w.Number, w.own.Pointer(), w.own.bytes()))
	}
}

func (n *remote) withdraw(ctx context.Context, w *Window) error {
	switch {
	case n == nil:
		return nil
	case n.windows != nil:
		return n.windows.Withdraw(ctx, w.Number)
	}
	return n.agent.Withdraw(ctx, w.Number)
}

// await hands the agent the puts that kernels have queued, and then calls wait.
func (n *remote) await(ctx context.Context, wait func(*onesided.Agent, context.Context) error) error {
	if n == nil {
		return nil
	}
	if n.windows != nil {
		n.windows.Collect()
	}
	return wait(n.agent, ctx)
}

// settle must run after the monitor's Stop, and before the group is closed.
func (n *remote) settle(ctx context.Context) error {
	if n == nil {
		return nil
	}
	return n.agent.Settle(ctx)
}

func (n *remote) close() error {
	switch {
	case n == nil:
		return nil
	case n.windows != nil:
		n.windows.Stop()
		return n.windows.Close()
	}
	return n.agent.Close()
}

func (n *remote) addStats(stats *Stats) {
	if n == nil {
		return
	}
	if stats.ScratchBytes += n.agent.Bytes(); n.windows != nil {
		n.windows.AddTraffic(stats.BytesSent)
	}
}

// choiceOfOneSided says what carries a put or a signal.
func (r *Rank) choiceOfOneSided(c *call.OneSided) (choice Choice) {
	switch peer := int(c.Root); {
	case r.wayOf(c) != inMemory:
		n := r.oneSided.remote.Load()
		if choice.Transports, choice.Network = "network", n.agent.Network.String(); n.windows != nil {
			if writes, _ := n.windows.GPUDirect(); writes {
				choice.Network += " GDRDMA"
			}
		}
	case r.GPU != nil:
		choice.Transports = "peer-memory"
	case c.Puts() && c.Window.Neighbours[peer].Address != 0:
		choice.Transports = "cross-memory"
	default:
		choice.Transports = "shared-host"
	}
	return choice
}

// way is how a one-sided call reaches its peer.
type way uint8

const (
	inMemory way = iota
	byNetwork
	// confirmed is a put over the network to a peer whose signals go through memory. The target must confirm it, or a later
	// signal could overtake it.
	confirmed
)

func (r *Rank) wayOf(c *call.OneSided) way {
	switch peer := int(c.Root); {
	case !r.signalsInMemory(peer):
		return byNetwork
	case c.Puts() && !r.putsInMemory(c.Window, peer):
		return confirmed
	}
	return inMemory
}

func isWait(c call.OneSided) bool { return c.Collective == plan.WaitSignal }

// queueOneSided hands a GPU's calls to the engine, in runs that go the same way.
func (r *Rank) queueOneSided(ctx context.Context, calls []call.OneSided, streams []uintptr) (err error) {
	// Waits may come in any order. Those for the network go first, since their kernel also delivers.
	if first := slices.IndexFunc(calls, isWait); first >= 0 && r.oneSided.remote.Load() != nil {
		slices.SortFunc(calls[first:], func(a, b call.OneSided) int { return int(r.wayOf(&b)) - int(r.wayOf(&a)) })
	}
	for len(calls) > 0 && err == nil {
		first, count := r.wayOf(&calls[0]), 1
		for first != confirmed && count < len(calls) && r.wayOf(&calls[count]) == first && (first == inMemory || isWait(calls[count]) == isWait(calls[0])) {
			count++
		}
		switch first {
		case inMemory:
			err = r.launchOneSided(ctx, calls[:count], streams)
		case byNetwork:
			err = r.GPU.LaunchRemote(calls[:count], false, streams)
		default:
			err = r.queueConfirmed(ctx, calls[:1], streams)
		}
		calls = calls[count:]
	}
	return err
}

// queueConfirmed queues one such put, and then its signal as a call of its own. It overwrites put[0].
func (r *Rank) queueConfirmed(ctx context.Context, put []call.OneSided, streams []uintptr) error {
	signals := put[0].Signals()
	put[0].Collective = plan.Put
	if err := r.GPU.LaunchRemote(put, true, streams); err != nil || !signals {
		return err
	}
	put[0] = call.OneSided{Shape: call.Shape{Collective: plan.Signal, Root: put[0].Root}, Counter: put[0].Counter}
	return r.launchOneSided(ctx, put, streams)
}

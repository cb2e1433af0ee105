package comm

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/debuglog"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/mem"
	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/plan"
)

// Operators and their scripts know NCCL's log lines, so these have the same form wherever that is true of Shoal.

func (r *Rank) logger(subsystems string) *slog.Logger {
	return r.config.Logger().With("subsystem", subsystems, "device", max(r.ordinal, 0))
}

// announceStart logs what is known before the ranks are introduced. The device is nil on a rank that has none.
func (r *Rank) announceStart(device *driver.Info) {
	if r.Group.Rank() == 0 {
		debuglog.Announce(r.config.Logger())
	}
	if !r.config.Logger().Enabled(context.Background(), slog.LevelInfo) {
		return
	}
	var places []string
	for _, address := range r.Group.Addresses() {
		places = append(places, fmt.Sprintf("%s:%v<%d>", socket.InterfaceOf(address.Addr()), address.Addr(), address.Port()))
	}
	if places == nil {
		places = []string{"Unix sockets and no interface, since all ranks are on this host"}
	}
	r.logger("INIT,BOOTSTRAP").Info("Bootstrap: Using " + strings.Join(places, " "))
	r.logger("INIT").Info(r.identity(device) + " - Init START")
}

// announce logs the rank's topology, network and channels once it is set up.
func (r *Rank) announce(took time.Duration) {
	if !r.config.Logger().Enabled(context.Background(), slog.LevelInfo) {
		return
	}
	log, rank := r.logger("INIT"), r.Group.Rank()
	r.announceTopology(r.logger("INIT,GRAPH"))
	if r.Group.Size() > 1 {
		r.announceChannels()
		if frames := r.dataNetwork(); frames != nil {
			log.Info("Connected all rings; a link over the network opens at its first use")
		} else {
			log.Info("Connected all rings")
		}
	}
	log.Info(fmt.Sprintf("Init timings - rank %d nranks %d total %.2f", rank, r.Group.Size(), took.Seconds()))
	log.Info(r.identity(r.devices[rank]) + " - Init COMPLETE")
}

func (r *Rank) identity(device *driver.Info) string {
	return fmt.Sprintf("comm %p rank %d nranks %d cudaDev %d busId %s commId 0x%s",
		r, r.Group.Rank(), r.Group.Size(), r.ordinal, busNumber(device), r.Group.Name())
}

// busNumber writes 0000:8d:00.0 as 8d000.
func busNumber(device *driver.Info) string {
	if device != nil {
		if digits := strings.TrimLeft(strings.NewReplacer(":", "", ".", "").Replace(device.BusID), "0"); digits != "" {
			return strings.ToLower(digits)
		}
	}
	return "0"
}

func (r *Rank) announceTopology(log *slog.Logger) {
	rank, local, hosts := r.Group.Rank(), r.hostRanks(), 0
	for _, peer := range r.Group.Peers() {
		hosts = max(hosts, peer.Host+1)
	}
	log.Info(fmt.Sprintf("comm %p rank %d nRanks %d nNodes %d localRanks %d localRank %d",
		r, rank, r.Group.Size(), hosts, len(local), slices.Index(local, rank)))
	if mine := r.devices[rank]; mine != nil {
		sharing := r.ranksWhere(func(other int) bool { return r.devices[other] != nil && r.devices[other].UUID == mine.UUID })
		log.Info(fmt.Sprintf("Topology: GPU %s (%s) at %s, used by ranks %v, with up to %d blocks a call",
			mine.Name, mine.Target, mine.BusID, sharing, r.Connections.Sizes.Blocks))
	} else {
		log.Info("Topology: host memory only")
	}
	if frames := r.dataNetwork(); frames != nil {
		r.announceNetwork(frames, r.logger("INIT,NET"))
	}
}

func (r *Rank) announceNetwork(frames *net.Transport, log *slog.Logger) {
	traits := frames.Traits()
	if a := traits.Adapter; a.Name != "" {
		log.Info(fmt.Sprintf("NET/%s : Using [%d]%s:%d at %.0f Gb/s", traits.Name, traits.Index, a.Name, a.Port, 8*a.GBps))
	}
	log.Info("Using network " + traits.Name)
	if r.GPU != nil && r.Connections.Proxy != nil {
		log.Info(r.Connections.Proxy.String())
	}
}

// dataNetwork returns what carries the GPU's data, or else the host's, to ranks out of reach. It may be nil.
func (r *Rank) dataNetwork() *net.Transport {
	if r.gpuLinks.network != nil {
		return r.gpuLinks.network
	}
	return r.links.network
}

// announceChannels logs a line for each peer that is reached through memory, since the direct algorithms use them all. Of
// the peers across the network, it logs those that a ring all-reduce uses.
func (r *Rank) announceChannels() {
	router, rank := r.HostRouter, r.Group.Rank()
	if r.GPURouter != nil {
		router = r.GPURouter
	}
	program, err := plan.Build(router.Spec(plan.AllReduce, plan.Ring, 0), rank)
	if err != nil {
		return // the first call that needs the plan reports this
	}
	end := func(rank int) string { return fmt.Sprintf("%d[%s]", rank, busNumber(r.devices[rank])) }
	say := func(subsystem string, channel, from, to int, how string) {
		r.logger("INIT," + subsystem).Info(fmt.Sprintf("Channel %02d/0 : %s -> %s %s", channel, end(from), end(to), how))
	}
	for peer := range router.Ranks {
		if path := r.memoryPath(peer); peer != rank && path != "" {
			say(path[:len("P2P")], 0, rank, peer, "via "+path)
		}
	}
	for i, channel := range program.Channels {
		sent, received := (&plan.Program{Channels: []plan.Channel{channel}}).Traffic(router.Ranks, nil)
		for peer := range router.Ranks {
			if received[peer] > 0 && r.memoryPath(peer) == "" {
				say("NET", i, peer, rank, "[receive] via "+r.networkPath(false))
			}
			if sent[peer] > 0 && r.memoryPath(peer) == "" {
				say("NET", i, rank, peer, "[send] via "+r.networkPath(true))
			}
		}
	}
}

// memoryPath returns the log's name for the transport to a peer, or "" if that is across the network.
func (r *Rank) memoryPath(peer int) string {
	transport := algo.SharedHost
	if r.GPU != nil {
		transport = r.Connections.To(peer)
	} else if r.layout.domains[peer] != r.layout.domains[r.Group.Rank()] {
		transport = algo.Network
	}
	switch {
	case transport == algo.Network:
		return ""
	case transport == algo.SharedHost:
		return "SHM/direct/direct"
	case mem.SameProcess(r.Group, peer):
		return "P2P/direct pointer"
	}
	return "P2P/IPC"
}

// announceKernel logs the first call of each collective that a kernel runs.
func (r *Rank) announceKernel(c *call.Call) {
	announced, bit := &r.announced[c.Collective], uint32(1)<<c.Kernel
	if announced.Load()&bit != 0 || announced.Or(bit)&bit != 0 || !r.config.Logger().Enabled(context.Background(), slog.LevelInfo) {
		return
	}
	choice := r.choiceOf(c, true)
	r.logger("INIT,COLL").Info(fmt.Sprintf("comm %p rank %d runs %v with kernel %s over %s",
		r, r.Group.Rank(), c.Shape, choice.Kernel, cmp.Or(choice.Transports, "no link")))
}

func (r *Rank) networkPath(sends bool) string {
	traits := r.dataNetwork().Traits()
	path := fmt.Sprintf("NET/%s/%d", traits.Name, traits.Index)
	if r.GPU != nil && r.Connections.Proxy.OnDevice(sends) {
		path += "/GDRDMA"
	}
	return path
}

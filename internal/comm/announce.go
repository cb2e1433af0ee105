package comm

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/debuglog"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/plan"
)

// Operators and their scripts know NCCL's lines, so these have the same shape wherever it is true of Shoal.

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

// announce logs how the rank was put together.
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
			mine.Name, mine.Target, mine.BusID, sharing, r.GPU.Blocks()))
	} else {
		log.Info("Topology: host memory only")
	}
	if frames := r.dataNetwork(); frames != nil {
		r.logger("INIT,NET").Info("Using network " + frames.Name())
	}
}

// dataNetwork returns what carries the GPU's data, or else the host's, to ranks out of reach. It may be nil.
func (r *Rank) dataNetwork() *net.Transport {
	if r.gpuLinks.network != nil {
		return r.gpuLinks.network
	}
	return r.links.network
}

// announceChannels takes the channels from the plan of an all-reduce by ring.
func (r *Rank) announceChannels() {
	router, rank := r.HostRouter, r.Group.Rank()
	if r.GPURouter != nil {
		router = r.GPURouter
	}
	spec := router.Spec(plan.AllReduce, plan.Ring, 0)
	program, err := plan.Build(spec, rank)
	if err != nil {
		return // the first call that needs the plan reports this
	}
	near := func(peer int) bool { return spec.Hosts == nil || spec.Hosts[peer] == spec.Hosts[rank] }
	end := func(rank int) string { return fmt.Sprintf("%d[%s]", rank, busNumber(r.devices[rank])) }
	for channel, lane := range program.Channels {
		say := func(subsystem string, from, to int, how string) {
			r.logger("INIT," + subsystem).Info(fmt.Sprintf("Channel %02d/0 : %s -> %s %s", channel, end(from), end(to), how))
		}
		sent, received := (&plan.Program{Channels: []plan.Channel{lane}}).Traffic(router.Ranks, nil)
		for peer := range router.Ranks {
			if received[peer] > 0 && !near(peer) {
				say("NET", peer, rank, "[receive] via "+r.networkPath())
			}
			if sent[peer] > 0 && !near(peer) {
				say("NET", rank, peer, "[send] via "+r.networkPath())
			} else if sent[peer] > 0 {
				path := r.memoryPath(peer)
				say(path[:len("P2P")], rank, peer, "via "+path)
			}
		}
	}
}

func (r *Rank) memoryPath(peer int) string {
	switch peers := r.Group.Peers(); {
	case r.GPU == nil:
		return "SHM/direct/direct"
	case peers[peer].Process == peers[r.Group.Rank()].Process:
		return "P2P/direct pointer"
	}
	return "P2P/IPC"
}

func (r *Rank) networkPath() string {
	frames := r.dataNetwork()
	if r.GPU != nil && frames.DeviceMemory() {
		return "NET/" + frames.Name() + "/0/GDRDMA"
	}
	return "NET/" + frames.Name() + "/0"
}

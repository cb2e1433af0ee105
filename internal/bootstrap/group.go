// Package bootstrap finds the other ranks, proves who they are, and notices when one is gone.
//
// Ranks first come to a rendezvous, where they learn each other's addresses; docs/bootstrap.md has its protocol. After
// that a Group has no centre: it keeps O(log N) connections for news of departures, and makes any other when it is needed.
// Every call that waits ends at its context's deadline, or after SHOAL_TIMEOUT if the context has none.
package bootstrap

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/shoal/shoal/internal/bootstrap/rendezvous"
	"github.com/shoal/shoal/internal/bootstrap/watch"
	"github.com/shoal/shoal/internal/bootstrap/wire"
	"github.com/shoal/shoal/internal/config"
)

const (
	// WireVersion covers everything that ranks exchange. Ranks with different versions cannot connect.
	WireVersion = wire.Version
	// MaxRanks is the size of the largest group.
	MaxRanks = wire.MaxRanks
	// MaxJobRanks bounds a rank's number in its job, which may be larger than any of its groups.
	MaxJobRanks = math.MaxInt32
	// MaxMessage is the most bytes in one rank's part of an AllGather, in a question and in an answer.
	MaxMessage = rendezvous.MaxMessage
	// SmallGroup is the most ranks that one rank talks to directly. Larger groups spread the work over a tree.
	SmallGroup = rendezvous.Star
	// MaxNews is the most bytes in an announcement or a final status.
	MaxNews = watch.MaxMessage
)

type (
	// Departure says that a rank is gone.
	Departure = watch.Departure
	// MissingError names the ranks that had not come by the deadline. It is a context.DeadlineExceeded.
	MissingError = rendezvous.MissingError
	// DepartedError names a rank that a call needed and that is gone.
	DepartedError = rendezvous.DepartedError
	// VersionError reports a peer with another WireVersion.
	VersionError = wire.VersionError
)

var (
	// ErrClosed is returned by calls that Close interrupts or precedes.
	ErrClosed = errors.New("the group is closed")
	// ErrConflict is wrapped by the error for a rank that joins twice, and for ranks that differ on the size.
	ErrConflict = rendezvous.ErrConflict
	// ErrSecret reports a peer with another secret.
	ErrSecret = wire.ErrSecret
)

// Group is one rank's view of the ranks that joined together. Its methods may be called from any goroutine,
// but all ranks must make their calls of AllGather in the same order, and likewise those of ShareFile, and
// those of Subgroup with equal members.
type Group struct {
	cfg       *config.Config
	rank      int
	key       wire.Key
	members   []member
	peers     []Peer
	addresses [][]netip.AddrPort // by rank; nil on one host
	listeners []net.Listener     // for TCP
	proven    netip.Addr         // see socket.Reach

	label      atomic.Pointer[string]
	renumbered bool // some rank has another number in the job

	home    *tenant
	monitor *watch.Monitor
	inbox   inbox
	// services holds a serviceFunc for each Service that is served.
	services sync.Map

	open    context.Context // ends at Close
	cancel  context.CancelFunc
	closing sync.Once

	mu      sync.Mutex
	calls   map[string]uint64 // how many there have been of each kind
	servers map[uint64]*rendezvous.Server
	reached map[string]netip.Addr // the address that works, for each machine
	nearest []netip.Addr          // by rank: the address beside its GPU, or none
	answer  func(question []byte) []byte
	// lastReached is the latest address that worked on another machine.
	lastReached netip.Addr
}

// Rank returns this rank's number.
func (g *Group) Rank() int { return g.rank }

// Name is the same on all ranks and differs between groups. It is no secret.
func (g *Group) Name() string {
	digest := wire.DigestOf("name", g.members[0].nonce)
	return hex.EncodeToString(digest[:4])
}

// Size returns the number of ranks, including those that have departed.
func (g *Group) Size() int { return len(g.peers) }

// Peers describes every rank, this one too. The caller must not change the slice.
func (g *Group) Peers() []Peer { return g.peers }

// Addresses returns where this rank listens for TCP. There are none if all ranks share a Host.
func (g *Group) Addresses() []netip.AddrPort { return listenerAddresses(g.listeners) }

// Departures delivers each other rank's departure once, and needs no reader. If the others gave this rank up
// while it was frozen, its own departure is the last that it hears of. Close closes the channel.
func (g *Group) Departures() <-chan Departure { return g.monitor.Departures() }

// Gone returns a channel that is closed once the rank has departed.
func (g *Group) Gone(rank int) <-chan struct{} { return g.monitor.Gone(rank) }

// Announce sends the first MaxNews bytes of a message to all other remaining ranks, without waiting. They get it
// before they hear of a Close that follows it. Of many messages with one topic, each rank gets the first 16 to reach it.
func (g *Group) Announce(topic int, message []byte) {
	g.monitor.Announce(topic, message[:min(len(message), MaxNews)])
}

// Flush waits briefly until the announcements so far, its own and those that this rank passes on, are on
// their way even if the process ends.
func (g *Group) Flush() { g.monitor.Flush() }

// Gossip sends up to MaxNews bytes to the next rank that remains, which keeps only the latest. It neither
// waits nor allocates, and reports false if it must be tried again.
func (g *Group) Gossip(message []byte) bool { return g.monitor.Gossip(message) }

// HasGossip reports whether TakeGossip has anything to take.
func (g *Group) HasGossip() bool { return g.monitor.HasGossip() }

// TakeGossip copies the latest gossip to this rank, unless it has been taken.
func (g *Group) TakeGossip(into []byte) (from int, ok bool) { return g.monitor.TakeGossip(into) }

// Announcements delivers what other ranks announce. If it is not read, later ones are dropped.
// Close closes the channel.
func (g *Group) Announcements() <-chan []byte { return g.monitor.Announcements() }

// Close says goodbye to the other ranks and frees everything but the connections that Dial and Accept have
// returned. A neighbour that does not answer delays it by half a second, or more under overload.
// Later calls do nothing.
func (g *Group) Close(finalStatus []byte) (err error) {
	g.closing.Do(func() {
		if len(finalStatus) > MaxNews {
			err = fmt.Errorf("a final status of %d bytes was left out: send at most %d", len(finalStatus), MaxNews)
			finalStatus = nil
		}
		openGroups.remove(g)
		g.cancel()
		g.monitor.Close(finalStatus)
		g.home.moveOut()
		g.inbox.close()
	})
	return err
}

// count returns how many calls of a kind came before this one.
func (g *Group) count(kind string) uint64 {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.calls[kind]++
	return g.calls[kind] - 1
}

func (g *Group) checkRank(rank int) error {
	if rank < 0 || rank >= g.Size() {
		return fmt.Errorf("there is no rank %d: use 0 to %d", rank, g.Size()-1)
	}
	return nil
}

func withTimeout(ctx context.Context, cfg *config.Config) (context.Context, context.CancelFunc) {
	if _, ok := ctx.Deadline(); ok {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, cfg.Timeout)
}

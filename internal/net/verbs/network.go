// Package verbs is the network of InfiniBand and RoCE adapters, on a libibverbs that is loaded at run time.
//
// A receive is offered to the sender, who writes the message straight into it:
//
//	receiver                                          sender
//	Receive  -- offer k: address, key, room -------->            a send, on the first queue pair
//	         <- message k, its length as immediate --  Send      an RDMA write, on the queue pair whose turn it is
//
// So both ends learn of everything by a completion, and can sleep. At most MaxRequests offers are unanswered, and each
// receive queue always holds that many entries, so nothing ever finds its peer unready.
package verbs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"time"

	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/net/adapter"
)

// leastLocked is the budget of one rank's buffers.
const leastLocked = 64 << 20

// port is a port that the network offers.
type port struct {
	Port
	// device is nil until a connection needs it.
	device *sharedDevice
	// fatal is the event after which it cannot be used.
	fatal error
	// downSince is zero while the port is up, and alarm wakes a sleeper when it has been down for too long.
	downSince time.Time
	alarm     *time.Timer
}

type network struct {
	config     *config.Config
	log        *slog.Logger
	ports      []*port
	properties []adapter.Properties
	devices    []*sharedDevice
	// conns has every connection, made or not, by its completion queue.
	conns map[uintptr]*conn
	frame *dl.Frame
	// timeout is the exponent of a try's duration.
	timeout int
	// reminder is nil until an acknowledgement has been awaited.
	reminder *time.Timer

	events
	handshakes
}

// Open returns the network of the active ports that the settings allow, or an error that says why there is none.
// The network is also an adapter.Sleeper.
func Open(cfg *config.Config) (adapter.Network, error) {
	allowed, err := AllowedPorts(cfg, Sysfs)
	if err != nil {
		return nil, err
	}
	if err := load(); err != nil {
		return nil, err
	}
	n := &network{config: cfg, log: cfg.Logger().With("subsystem", "NET"), conns: map[uintptr]*conn{}, timeout: tryExponent(cfg)}
	var unusable, unaddressed error // the first of each, since the others are mostly the same
	addressed, dmaBuf := false, map[string]bool{}
	usable := slices.DeleteFunc(allowed, func(p Port) bool {
		if dmaBuf[p.Adapter], err = probe(p); err != nil {
			n.log.Info("NET/IB: leaving out " + err.Error())
			unusable = cmp.Or(unusable, err)
		}
		return err != nil
	})
	link := mainLink(usable)
	for _, p := range usable {
		if p.Link != link {
			n.log.Info(fmt.Sprintf("NET/IB: leaving out %v, whose link is %s and not %s; NCCL_IB_HCA can choose otherwise", p, p.Link, link))
			continue
		}
		// As in NCCL, a port without its GID stays, and fails whoever uses it. Leaving it out would shift the rails.
		if !addressed {
			_, err = p.GID(cfg)
			addressed, unaddressed = err == nil, cmp.Or(unaddressed, err)
		}
		n.ports = append(n.ports, &port{Port: p})
		n.properties = append(n.properties, adapter.Properties{
			Name: p.Adapter, Port: p.Number, BusID: p.busID(), Link: link, GBps: p.gbps(), DmaBuf: dmaBuf[p.Adapter],
			PeerMemory: true, // if the GPU's driver has a module for it, which is for that to say
		})
	}
	if !addressed {
		return nil, cmp.Or(unaddressed, unusable)
	}
	// A limit that is found only at the first call would end a job that TCP can carry.
	if err := n.ports[0].CheckLockLimit(leastLocked); err != nil && cfg.Net != config.Verbs {
		return nil, err
	}
	n.frame, n.dials, n.logged = dl.NewFrame(), map[*adapter.Handle]*dial{}, map[string]bool{}
	n.open, n.cancel = context.WithCancel(context.Background())
	return n, nil
}

// tryExponent shortens the default where a call would otherwise time out before the adapter could name the cause.
func tryExponent(cfg *config.Config) int {
	const shortest = 14
	exponent := cfg.IBTimeout
	for !cfg.IBTimeoutGiven() && exponent > shortest && retryTime(exponent, cfg.IBRetries) > cfg.Timeout/2 {
		exponent--
	}
	return exponent
}

// retryTime is how long an adapter tries to deliver a packet.
func retryTime(exponent, retries int) time.Duration {
	if exponent == 0 {
		return math.MaxInt64
	}
	return time.Duration(retries+1) * 4096 * time.Nanosecond << exponent
}

func (n *network) Name() string                   { return "IB" }
func (n *network) Adapters() []adapter.Properties { return n.properties }
func (n *network) OneThread() bool                { return false }

// use returns a port whose device is open.
func (n *network) use(index int) (*port, error) {
	if index < 0 || index >= len(n.ports) {
		return nil, fmt.Errorf("there is no adapter %d among %d", index, len(n.ports))
	}
	p := n.ports[index]
	if p.device != nil {
		return p, nil
	}
	if i := slices.IndexFunc(n.devices, func(d *sharedDevice) bool { return d.name == p.Adapter }); i >= 0 {
		p.device = n.devices[i]
		return p, nil
	}
	d, err := n.acquire(p.Port)
	if err != nil {
		return nil, err
	}
	p.device, n.devices = d, append(n.devices, d)
	return p, nil
}

func (n *network) Close() (err error) {
	if n.frame == nil {
		return nil
	}
	n.endHandshakes()
	for _, c := range n.conns { // those that were still connecting
		err = errors.Join(err, c.Close())
	}
	for _, p := range n.ports {
		p.endOutage()
	}
	for _, d := range n.devices {
		err = errors.Join(err, n.release(d))
	}
	n.frame.Release()
	n.frame = nil
	return err
}

package verbs

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/dl"
)

// endpoint is what one end of a connection tells the other.
type endpoint struct {
	Port, Link string
	GID        netip.Addr
	LID        uint16
	MTU        uint32
	// PSN numbers the first packet. It is random, so that a packet from outside the connection is unlikely to fit.
	PSN        uint32
	QueuePairs []uint32
	// Extensions are those that the sender has, or in the answer those that both have. They are nil if there are none.
	Extensions *extensions
	// Refusal takes the place of the rest, and says why the connection cannot be made.
	Refusal string
}

func (e endpoint) String() string {
	if e.Link == InfiniBand {
		return fmt.Sprint("LID ", e.LID)
	}
	return fmt.Sprint("GID ", e.GID.Unmap())
}

// describeSelf fills in what the port contributes to this end.
func (c *conn) describeSelf() (err error) {
	frame, attributes := dl.NewFrame(), new(portAttributes)
	defer frame.Release()
	p := c.port
	if err := do(api.queryPort, p.device.context, uintptr(p.Number), frame.Pin(bytesOf(attributes))); err != nil {
		return p.refused("query the port", err)
	}
	if attributes.state < portActive {
		return p.failure(errors.New("the port is down"), checkPort)
	}
	gid, err := p.GID(c.network.config)
	if err != nil {
		return err
	}
	var random [4]byte
	_, _ = rand.Read(random[:]) // it never fails
	c.gidIndex, c.needsGlobal = uint8(gid.Index), attributes.flags&portNeedsGlobal != 0
	c.own = endpoint{
		Port: p.String(), Link: p.Link, GID: gid.Address, LID: attributes.lid, MTU: attributes.activeMTU,
		PSN: binary.LittleEndian.Uint32(random[:]) >> 8,
	}
	return nil
}

// newQueuePair returns one that takes receives, but is not connected.
func (c *conn) newQueuePair(access uint32) (uintptr, error) {
	frame := dl.NewFrame()
	defer frame.Release()
	wanted := qpInitAttributes{sendCQ: c.cq, recvCQ: c.cq, sends: depth, receives: depth, sendPieces: 1, receivePieces: 1, kind: reliableConnection}
	qp, err := create(api.createQP, c.domain, frame.Stage(bytesOf(&wanted)))
	if err != nil {
		return 0, c.port.refused("create a queue pair", err)
	}
	cfg := c.network.config
	err = modify(qp, fieldsInit, qpAttributes{state: stateInit, access: access, port: uint8(c.port.Number), keyIndex: uint16(cfg.IBKeyIndex)})
	if err != nil {
		advice := fmt.Sprintf("check that %s=%d is an index into the port's table of partition keys, and not a key", cfg.Spelling("SHOAL_IB_PKEY"), cfg.IBKeyIndex)
		return 0, errors.Join(c.port.failure(fmt.Errorf("cannot prepare a queue pair: %w", err), advice), destroy(api.destroyQP, qp))
	}
	return qp, nil
}

func modify(qp, fields uintptr, attributes qpAttributes) error {
	frame := dl.NewFrame()
	defer frame.Release()
	return do(api.modifyQP, qp, frame.Stage(bytesOf(&attributes)), fields)
}

// extensionsOf returns nil if the adapter has none, or the settings forbid them.
func (c *conn) extensionsOf(qp uintptr) *extensions {
	frame, found := dl.NewFrame(), new(extensions)
	defer frame.Release()
	if !c.network.config.IBExtensions || api.queryExtensions.Address == 0 || do(api.queryExtensions, qp, frame.Pin(bytesOf(found))) != nil {
		return nil
	}
	return found
}

func setExtensions(qp uintptr, wanted extensions) error {
	frame := dl.NewFrame()
	defer frame.Release()
	return do(api.setExtensions, qp, frame.Stage(bytesOf(&wanted)))
}

// join connects the queue pairs to the peer's. On RoCE it can take seconds, to resolve the peer's address.
func (c *conn) join(ctx context.Context, peer endpoint) error {
	switch {
	case peer.Link != c.own.Link:
		return c.port.failure(fmt.Errorf("its link is %s, but that of the peer's %s is %s", c.own.Link, peer.Port, peer.Link),
			"name adapters of one kind in NCCL_IB_HCA")
	case len(peer.QueuePairs) != len(c.queuePairs):
		return c.port.failure(fmt.Errorf("it has %d queue pairs for a connection, but the peer has %d", len(c.queuePairs), len(peer.QueuePairs)),
			"give every rank the same NCCL_IB_QPS_PER_CONNECTION")
	}
	c.peer = peer
	extended := c.own.Extensions != nil && peer.Extensions != nil
	for i, qp := range c.queuePairs {
		extended = extended && setExtensions(qp, *peer.Extensions) == nil // it fails for another vendor's
		if err := c.connect(ctx, qp, peer, peer.QueuePairs[i]); err != nil {
			return err
		}
	}
	if c.own.Extensions = nil; extended {
		c.own.Extensions = c.extensionsOf(c.queuePairs[0])
	}
	return nil
}

// resolve repeats a change of state while the peer's address is not found. When thousands of hosts start at once,
// switches drop some of their ARP requests.
func (c *conn) resolve(ctx context.Context, change func() error) error {
	const pause, longest = 100 * time.Millisecond, time.Minute
	ctx, cancel := context.WithTimeout(ctx, min(longest, c.network.config.Timeout/2))
	defer cancel()
	for {
		err := change()
		if !errors.Is(err, unix.ETIMEDOUT) {
			return err
		}
		select {
		case <-ctx.Done():
			return err
		case <-time.After(pause):
		}
	}
}

func (c *conn) connect(ctx context.Context, qp uintptr, peer endpoint, peerQP uint32) error {
	const notReadyTimer, notReadyForEver = 12, 7 // 0.64 ms
	ready := qpAttributes{
		state: stateReadyToReceive, mtu: min(c.own.MTU, peer.MTU), peerQP: peerQP, receivePSN: peer.PSN,
		address: c.route(peer), peerReads: 1, notReadyTimer: notReadyTimer,
	}
	err := c.resolve(ctx, func() error { return modify(qp, fieldsReadyToReceive, ready) })
	if err == nil {
		err = modify(qp, fieldsReadyToSend, qpAttributes{
			state: stateReadyToSend, sendPSN: c.own.PSN, reads: 1,
			timeout: uint8(c.network.timeout), retries: uint8(c.network.config.IBRetries), notReadyTries: notReadyForEver,
		})
	}
	if err != nil {
		return c.port.failure(fmt.Errorf("cannot connect %v to the peer's %s at %v: %w", c.own, peer.Port, peer, err),
			"check the cables, that the fabric has a route between them, and that NCCL_IB_HCA and NCCL_IB_GID_INDEX choose alike on both hosts")
	}
	return nil
}

// route returns how packets reach the peer.
func (c *conn) route(peer endpoint) addressAttributes {
	a := addressAttributes{port: uint8(c.port.Number), serviceLevel: uint8(c.network.config.IBServiceLevel)}
	if c.own.Link == InfiniBand {
		a.lid = peer.LID
		if subnetOf(peer.GID) != subnetOf(c.own.GID) {
			a.lid = cmp.Or(routerLID(peer.GID), peer.LID)
		} else if !c.needsGlobal {
			return a
		}
	} else {
		a.trafficClass = c.trafficClass
	}
	a.global, a.gid, a.gidIndex, a.hopLimit = 1, peer.GID.As16(), c.gidIndex, 255
	return a
}

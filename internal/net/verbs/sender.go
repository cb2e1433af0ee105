package verbs

import (
	"fmt"

	"github.com/shoal/shoal/internal/net/adapter"
)

type sender struct {
	*conn
	offered  uint64 // how many offers have come
	adaptive bool
}

func (n *network) newSender(index int) (*sender, error) {
	c, err := n.newConn(index, 0, n.config.IBTrafficClass)
	if err != nil {
		return nil, err
	}
	s := &sender{conn: c, adaptive: n.config.AdaptiveRouting(c.port.Link == InfiniBand)}
	c.take = s.take
	for first := 0; first < depth && err == nil; first += window {
		err = c.postReceives(c.queuePairs[0], idOffer, first)
	}
	if err != nil {
		_ = c.Close() // the first error says more
		return nil, err
	}
	return s, nil
}

func (s *sender) take(done *completion) {
	if done.id == idOffer {
		s.offered++
	} else {
		s.complete[(done.id>>idBits)%window] = true
		s.acknowledged++
	}
}

func (s *sender) Register(m adapter.Memory) (adapter.Region, error) {
	return s.register(m, s.relaxed())
}

func (s *sender) Send(r adapter.Region, address uintptr, bytes int) (adapter.Request, error) {
	if s.offered == s.started {
		s.poll()
	}
	if s.err != nil {
		return 0, s.err
	}
	from, err := s.find(r, address, bytes)
	if err != nil || s.offered == s.started || s.started-s.tested == window {
		return 0, err
	}
	offer := s.offers[s.started%depth]
	if bytes > int(offer.bytes) {
		return 0, fmt.Errorf("a message of %d bytes is longer than the peer's receive of %d", bytes, offer.bytes)
	}
	if next := s.started + 1; next%window == 0 {
		if err := s.postReceives(s.queuePairs[0], idOffer, int((next-window)%depth)); err != nil {
			return 0, err
		}
	}
	s.sendPiece = piece{address, uint32(bytes), from.localKey}
	last := sendRequest{
		id: s.started<<idBits | idMessage, opcode: opWriteImmediate, flags: signalled, immediate: uint32(bytes),
		remoteAddress: offer.address, remoteKey: offer.key, pieces: addressOf(&s.sendPiece), count: uint32(min(bytes, 1)),
	}
	s.sends[0] = last
	if s.adaptive && bytes > s.network.config.IBAdaptiveBytes {
		// Only a plain write may be routed adaptively. The empty one that follows completes after it.
		s.sends[0].opcode, s.sends[0].flags, s.sends[0].next = opWrite, 0, addressOf(&s.sends[1])
		last.count = 0
		s.sends[1] = last
	}
	if err := s.postSends(s.queuePairs[s.nextQueuePair()]); err != nil {
		return 0, err
	}
	return s.start(bytes), nil
}

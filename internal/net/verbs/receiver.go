package verbs

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/shoal/shoal/internal/net/adapter"
)

type receiver struct {
	*conn
	// arrived counts each queue pair's messages, and replenished those whose receives have been posted again.
	arrived, replenished                       []uint64
	flushesStarted, flushesDone, flushesTested uint64
}

func (n *network) newReceiver(index int) (*receiver, error) {
	c, err := n.newConn(index, accessRemoteWrite, cmp.Or(n.config.IBOfferTrafficClass, n.config.IBTrafficClass))
	if err != nil {
		return nil, err
	}
	r := &receiver{conn: c, arrived: make([]uint64, len(c.queuePairs)), replenished: make([]uint64, len(c.queuePairs))}
	c.take = r.take
	for i := 0; i < len(c.queuePairs)*depth/window && err == nil; i++ {
		err = r.replenish(i % len(c.queuePairs))
	}
	if err != nil {
		_ = c.Close() // the first error says more
		return nil, err
	}
	return r, nil
}

func (r *receiver) replenish(qp int) error {
	return r.postReceives(r.queuePairs[qp], uint64(qp)<<idBits|idMessage, 0)
}

func (r *receiver) take(done *completion) {
	switch number := done.id >> idBits; done.id & idKind {
	case idOffer:
		r.acknowledged++
	case idFlush:
		r.flushesDone++
	default:
		earlier := r.arrived[number]
		message := (earlier/turn*uint64(len(r.arrived))+number)*turn + earlier%turn
		r.arrived[number]++
		i := message % window
		if message >= r.started || int(done.immediate) > r.lengths[i] {
			r.err = r.port.failure(fmt.Errorf("a message of %d bytes came that fits no receive", done.immediate), checkDriver)
			return
		}
		r.lengths[i], r.complete[i] = int(done.immediate), true
	}
}

func (r *receiver) Register(m adapter.Memory) (adapter.Region, error) {
	if !m.OnDevice {
		return r.register(m, accessRemoteWrite|r.relaxed())
	}
	if err := r.openLoopback(); err != nil {
		return 0, err
	}
	const access = accessRemoteWrite | accessRemoteRead
	if m.Ordered {
		return r.register(m, access)
	}
	made, err := r.register(m, access|r.relaxed())
	if err != nil || m.Fence == 0 {
		return made, err
	}
	ordered, err := r.register(m, access)
	r.regions[made].ordered = ordered
	return made, err
}

func (r *receiver) Receive(region adapter.Region, address uintptr, bytes int) (adapter.Request, error) {
	if r.started-r.acknowledged == depth {
		r.poll()
	}
	if r.err != nil {
		return 0, r.err
	}
	into, err := r.find(region, address, bytes)
	if err != nil || r.started-r.tested == window || r.started-r.acknowledged == depth {
		return 0, err
	}
	if qp := r.nextQueuePair(); r.arrived[qp]-r.replenished[qp] >= window {
		if err := r.replenish(qp); err != nil {
			return 0, err
		}
		r.replenished[qp] += window
	}
	place := int(r.started % depth)
	r.offers[place], r.sendPiece = piece{address, uint32(bytes), into.remoteKey}, r.offerPiece(place)
	r.sends[0] = sendRequest{id: idOffer, opcode: opSend, flags: signalled, pieces: addressOf(&r.sendPiece), count: 1}
	if err := r.postSends(r.queuePairs[0]); err != nil {
		return 0, err
	}
	return r.start(bytes), nil
}

func (r *receiver) openLoopback() error {
	if r.loopback != 0 || r.err != nil {
		return r.err
	}
	qp, err := r.newQueuePair(accessRemoteWrite | accessRemoteRead)
	if err != nil {
		return err
	}
	if err := r.connect(r.network.open, qp, r.own, at[queuePair](qp).number); err != nil {
		return errors.Join(err, destroy(api.destroyQP, qp))
	}
	r.loopback = qp
	return nil
}

// Flush has the adapter read a byte of the message. PCIe answers a read only after the writes before it. With a
// fence it writes that, which cannot pass the message's relaxed writes, and reads it back, as RCCL does.
func (r *receiver) Flush(region adapter.Region, address uintptr, bytes int) (adapter.Request, error) {
	if r.err != nil {
		return 0, r.err
	}
	from, err := r.find(region, address, bytes)
	if err != nil || !from.OnDevice {
		return 0, err
	}
	if r.flushesStarted-r.flushesTested == window {
		return 0, fmt.Errorf("a connection takes at most %d flushes at once", window)
	}
	r.sendPiece = piece{addressOf(&r.flushed), 1, r.workKey}
	read := sendRequest{
		id: idFlush, opcode: opRead, flags: signalled, pieces: addressOf(&r.sendPiece), count: 1, remoteAddress: address, remoteKey: from.remoteKey,
	}
	if r.sends[0] = read; from.Fence != 0 {
		r.sendPiece.bytes, read.remoteAddress, read.remoteKey = adapter.FenceBytes, from.Fence, r.regions[from.ordered].remoteKey
		r.sends[0], r.sends[1] = read, read
		r.sends[0].opcode, r.sends[0].flags, r.sends[0].next = opWrite, 0, addressOf(&r.sends[1])
	}
	if err := r.postSends(r.loopback); err != nil {
		return 0, err
	}
	r.flushesStarted++
	return request(idFlush, r.flushesStarted), nil
}

func (r *receiver) Test(asked adapter.Request) (done bool, bytes int, err error) {
	if asked != request(idFlush, r.flushesTested+1) || r.flushesTested == r.flushesStarted {
		return r.conn.Test(asked)
	}
	if r.flushesDone == r.flushesTested {
		if r.poll(); r.flushesDone == r.flushesTested {
			return false, 0, r.err
		}
	}
	r.flushesTested++
	return true, 0, nil
}

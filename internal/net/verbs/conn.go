package verbs

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net/adapter"
)

const (
	window = adapter.MaxRequests
	// depth is that of every queue. Receives are posted a window at a time, and a message takes up to two sends.
	depth = 2 * window
	// longestMessage is what every adapter takes.
	longestMessage = 1 << 30
	// turn is how many messages in a row take one queue pair. Frames alternate a header with data, so with 1 every
	// other queue pair would carry only headers.
	turn = 2
)

// The id of a work request is a number, above one of these kinds.
const (
	idMessage = iota + 1 // at the sender, with the message's number; at the receiver, with the queue pair's index
	idOffer
	idFlush
	idBits = 2
	idKind = 1<<idBits - 1
)

// work is the part of a connection that the library and the adapter touch, which lies outside the Go heap.
type work struct {
	// An offer is a receive's address, room and remote key. Only these and flushed are registered.
	offers  [depth]piece
	flushed uint64

	sends         [2]sendRequest
	sendPiece     piece
	receives      [window]receiveRequest
	receivePieces [window]piece
	completions   [window]completion
	refused       uintptr // where the library points to a request that it does not take
}

type region struct {
	adapter.Memory
	handle              uintptr
	localKey, remoteKey uint32
	// ordered is the same memory without relaxed ordering, if there is a fence.
	ordered adapter.Region
}

// conn is what both ends of a connection have. With a protection domain of its own, only its peer can use its keys.
type conn struct {
	network    *network
	port       *port
	domain, cq uintptr
	queuePairs []uintptr
	loopback   uintptr // the queue pair that flushes, if there is one
	regions    []region
	mapped     []byte
	*work
	// workKey is the local key of the offers.
	workKey uint32

	own, peer              endpoint
	gidIndex, trafficClass uint8
	needsGlobal            bool

	// take is given each completion that is a success.
	take  func(*completion)
	armed atomic.Bool
	err   error

	// The messages from tested up to started are under way. Each has its length at its number modulo window.
	started, tested uint64
	lengths         [window]int
	complete        [window]bool
	// acknowledged counts the writes, or the offers, that the peer's adapter has taken.
	acknowledged uint64
	silence
}

// newConn makes an end whose queue pairs give the peer that access.
func (n *network) newConn(index int, access uint32, trafficClass string) (*conn, error) {
	p, err := n.use(index)
	if err != nil {
		return nil, err
	}
	class, _ := strconv.Atoi(trafficClass) // unset is 0
	c := &conn{network: n, port: p, trafficClass: uint8(class)}
	if err := c.open(access); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

func (c *conn) open(access uint32) (err error) {
	if err := c.describeSelf(); err != nil {
		return err
	}
	d, queuePairs := c.port.device, c.network.config.IBQueuePairs
	if c.domain, err = create(api.allocPD, d.context); err != nil {
		return c.port.refused("create a protection domain", err)
	}
	// After a failure, every request of every queue completes.
	if c.cq, err = create(api.createCQ, d.context, uintptr((queuePairs+2)*depth), 0, d.channel, 0); err != nil {
		return c.port.refused("create a completion queue", err)
	}
	c.network.conns[c.cq] = c
	d.add(c)
	for range queuePairs {
		qp, err := c.newQueuePair(access)
		if err != nil {
			return err
		}
		c.queuePairs, c.own.QueuePairs = append(c.queuePairs, qp), append(c.own.QueuePairs, at[queuePair](qp).number)
	}
	c.own.Extensions = c.extensionsOf(c.queuePairs[0])
	if c.mapped, err = memory.MapPrivate(int(unsafe.Sizeof(work{}))); err != nil {
		return err
	}
	c.work = memory.At[work](c.mapped, 0)
	if _, err := c.register(adapter.Memory{Address: addressOf(c.work), Bytes: int(unsafe.Offsetof(work{}.sends))}, 0); err != nil {
		return err
	}
	c.workKey = c.regions[0].localKey
	return nil
}

// relaxed returns the flag that lets PCIe reorder the adapter's writes. A completion still follows its data.
func (c *conn) relaxed() uintptr {
	if c.network.config.IBRelaxedOrdering && api.registerAt.Address != 0 {
		return accessRelaxed
	}
	return 0
}

func (c *conn) register(m adapter.Memory, access uintptr) (adapter.Region, error) {
	if c.err != nil {
		return 0, c.err
	}
	var handle uintptr
	var err error
	switch access |= accessLocalWrite; {
	case m.DmaBuf != nil && api.registerDmaBuf.Address == 0:
		err = unix.EOPNOTSUPP
	case m.DmaBuf != nil:
		// The address and the offset must be equally far into their pages.
		if (uint64(m.Address)-m.DmaBuf.Offset)%uint64(os.Getpagesize()) != 0 {
			return 0, fmt.Errorf("address %#x cannot be at offset %#x of a dma-buf", m.Address, m.DmaBuf.Offset)
		}
		handle, err = create(api.registerDmaBuf, c.domain, uintptr(m.DmaBuf.Offset), uintptr(m.Bytes), m.Address, uintptr(m.DmaBuf.FD), access)
	case access&accessRelaxed != 0:
		handle, err = create(api.registerAt, c.domain, m.Address, uintptr(m.Bytes), m.Address, access)
	default:
		handle, err = create(api.register, c.domain, m.Address, uintptr(m.Bytes), access)
	}
	if err != nil && m.OnDevice {
		return 0, c.port.failure(fmt.Errorf("cannot register %d bytes of a GPU's memory: %w", m.Bytes, err),
			"check that the GPU's driver offers dma-buf or peer memory and that its BAR has room, or set NCCL_NET_GDR_LEVEL=LOC")
	} else if err != nil {
		return 0, c.port.refused(fmt.Sprintf("register %d bytes", m.Bytes), err)
	}
	keys := at[memoryRegion](handle)
	index := slices.IndexFunc(c.regions, func(r region) bool { return r.handle == 0 })
	if index < 0 {
		index, c.regions = len(c.regions), append(c.regions, region{})
	}
	c.regions[index] = region{Memory: m, handle: handle, localKey: keys.localKey, remoteKey: keys.remoteKey}
	return adapter.Region(index), nil // the first is the connection's own, so none is zero
}

func (c *conn) Deregister(r adapter.Region) (err error) {
	if r == 0 || int(r) >= len(c.regions) {
		return nil
	}
	gone := c.regions[r]
	c.regions[r] = region{}
	return errors.Join(destroy(api.deregister, gone.handle), c.Deregister(gone.ordered))
}

// find returns the region of a message. An empty one may be anywhere.
func (c *conn) find(r adapter.Region, address uintptr, bytes int) (*region, error) {
	if bytes == 0 {
		return &c.regions[0], nil
	}
	if r > 0 && int(r) < len(c.regions) && bytes > 0 && bytes <= longestMessage {
		if found := &c.regions[r]; address >= found.Address && address-found.Address+uintptr(bytes) <= uintptr(found.Bytes) {
			return found, nil
		}
	}
	return nil, fmt.Errorf("a message of %d bytes at %#x is outside its region, or longer than %d", bytes, address, longestMessage)
}

// postSends posts the list that starts at the first of the sends.
func (c *conn) postSends(qp uintptr) error {
	return c.posted(c.network.frame.Call(c.port.device.postSend, qp, addressOf(&c.sends[0]), addressOf(&c.refused)))
}

// postReceives posts a window of receives with one id. They take the offers from that index on, or else no data.
func (c *conn) postReceives(qp uintptr, id uint64, firstOffer int) error {
	for i := range c.receives {
		r := receiveRequest{id: id}
		if id == idOffer {
			c.receivePieces[i] = c.offerPiece(firstOffer + i)
			r.pieces, r.count = addressOf(&c.receivePieces[i]), 1
		}
		if i+1 < window {
			r.next = addressOf(&c.receives[i+1])
		}
		c.receives[i] = r
	}
	return c.posted(c.network.frame.Call(c.port.device.postRecv, qp, addressOf(&c.receives[0]), addressOf(&c.refused)))
}

// offerPiece returns the memory that holds an offer.
func (c *conn) offerPiece(index int) piece {
	return piece{addressOf(&c.offers[index]), uint32(unsafe.Sizeof(piece{})), c.workKey}
}

func (c *conn) posted(result uintptr) error {
	if err := asError(result); err != nil {
		// A queue pair that has failed may refuse requests, and then a completion has the cause.
		if c.poll(); c.err == nil {
			c.err = c.port.refused("post a request", err)
		}
	}
	return c.err
}

// poll takes the completions that there are, up to the first failure.
func (c *conn) poll() {
	for count := window; count == window && c.err == nil; {
		count = int(int32(c.network.frame.Call(c.port.device.pollCQ, c.cq, window, addressOf(&c.completions[0]))))
		if count < 0 {
			c.err = c.port.failure(errors.New("cannot poll a completion queue"), checkDriver)
		}
		for i := range count {
			done := &c.completions[i]
			if done.status != 0 {
				c.err = c.explain(done)
				return
			}
			c.take(done)
		}
	}
}

// nextQueuePair returns the index of the one that the next message takes.
func (c *conn) nextQueuePair() int { return int(c.started / turn % uint64(len(c.queuePairs))) }

// start returns the request of the next message.
func (c *conn) start(bytes int) adapter.Request {
	c.lengths[c.started%window], c.complete[c.started%window] = bytes, false
	c.started++
	return request(idMessage, c.started)
}

func request(kind, count uint64) adapter.Request { return adapter.Request(count<<idBits | kind) }

var errOutOfOrder = errors.New("a connection's requests must be tested in order, and not once they are complete")

func (c *conn) Test(r adapter.Request) (done bool, bytes int, err error) {
	if r != request(idMessage, c.tested+1) || c.tested == c.started {
		return false, 0, errOutOfOrder
	}
	i := c.tested % window
	if !c.complete[i] {
		if c.poll(); !c.complete[i] {
			return false, 0, c.err
		}
	}
	c.tested++
	return true, c.lengths[i], nil
}

func (c *conn) Close() (err error) {
	c.port.device.remove(c)
	// The queue pairs go first, after which the adapter touches no memory.
	for _, qp := range append(c.queuePairs, c.loopback) {
		err = errors.Join(err, destroy(api.destroyQP, qp))
	}
	for _, r := range c.regions {
		err = errors.Join(err, destroy(api.deregister, r.handle))
	}
	err = errors.Join(err, destroy(api.destroyCQ, c.cq), destroy(api.freePD, c.domain))
	if c.mapped != nil {
		err = errors.Join(err, memory.Unmap(c.mapped))
	}
	delete(c.network.conns, c.cq)
	*c = conn{network: c.network, port: c.port, err: os.ErrClosed}
	return err
}

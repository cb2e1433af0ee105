package verbs

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/wire"
	"github.com/shoal/shoal/internal/net/adapter"
)

// The two ends swap their endpoints over TCP, in goroutines, once each has proved that it knows the handle's secret:
//
//	sender    -- the listener's number, its endpoint -->  receiver, which connects its queue pairs
//	connects  <- its endpoint --------------------------
//	          -- its endpoint again, as "ready" -------->  may now offer
//
// An end that fails sends a refusal instead, so that both name the cause.

// handshakes is the state of the connections that are being made.
type handshakes struct {
	open    context.Context
	cancel  context.CancelFunc
	dialing sync.WaitGroup
	dials   map[*adapter.Handle]*dial
	// logged has the pairs of ports that the log has named.
	logged map[string]bool

	// server runs while there are listeners, and invitation is the last that was given out.
	server     *socket.Server
	listeners  int
	invitation invitation
	// awaiting has the listeners that nobody has called yet, by number. Whoever removes one owns its queue pairs.
	awaiting sync.Map
}

func (h *handshakes) endHandshakes() {
	h.cancel()
	h.dialing.Wait()
	h.stopServer()
}

func (h *handshakes) stopServer() {
	if h.server != nil {
		h.server.Close()
		h.server, h.invitation.Used = nil, 0
	}
}

// outcome is how a handshake ended. Its error may be read once done is closed.
type outcome struct {
	done chan struct{}
	err  error
}

func (o *outcome) ended() bool {
	select {
	case <-o.done:
		return true
	default:
		return false
	}
}

func (n *network) finish(o *outcome, err error) {
	o.err = err
	close(o.done)
	n.ring()
}

type listener struct {
	outcome
	network  *network
	number   uint64
	receiver *receiver // nil once it has been accepted or closed
	open     context.Context
	cancel   context.CancelFunc
	closed   bool
}

func (n *network) Listen(index int) (adapter.Listener, adapter.Handle, error) {
	var handle adapter.Handle
	if err := n.startServer(); err != nil {
		return nil, handle, err
	}
	r, err := n.newReceiver(index)
	if err != nil {
		return nil, handle, err
	}
	n.listeners++
	n.invitation.Listener++
	l := &listener{outcome: outcome{done: make(chan struct{})}, network: n, number: n.invitation.Listener, receiver: r}
	l.open, l.cancel = context.WithCancel(n.open)
	n.awaiting.Store(l.number, l)
	_, err = binary.Encode(handle[:], binary.LittleEndian, &n.invitation)
	return l, handle, err
}

func (n *network) startServer() error {
	if n.server != nil {
		return nil
	}
	listeners, err := socket.ListenTCP(n.config, socket.Reach{OtherMachines: true})
	if err != nil {
		return fmt.Errorf("cannot listen for peers' queue pairs: %w", err)
	}
	listeners = slices.DeleteFunc(listeners, func(l net.Listener) bool {
		fits := n.invitation.add(socket.AddrPort(l.Addr()))
		if !fits {
			_ = l.Close() // nobody knows of it
		}
		return !fits
	})
	_, _ = rand.Read(n.invitation.Secret[:]) // it never fails
	n.server = &socket.Server{Listeners: listeners, Key: n.invitation.key(), Log: n.log, Handle: n.answer}
	n.server.Start()
	return nil
}

// call is the sender's first note.
type call struct {
	Listener uint64
	From     endpoint
}

func (n *network) answer(ctx context.Context, stream net.Conn) {
	defer n.limit(ctx, stream)()
	var c call
	if wire.ReadNote(stream, &c) != nil {
		return // the caller reports it
	}
	found, ok := n.awaiting.LoadAndDelete(c.Listener)
	if !ok {
		_ = wire.WriteNote(stream, endpoint{Refusal: "listener is closed, or has its connection already"})
		return
	}
	l := found.(*listener)
	defer n.limit(l.open, stream)()
	n.finish(&l.outcome, l.receiver.admit(l.open, stream, c.From))
}

// limit bounds the use of a stream by a context and by the timeout. The result closes the stream.
func (n *network) limit(ctx context.Context, stream net.Conn) (end func()) {
	_ = stream.SetDeadline(time.Now().Add(n.config.Timeout))
	return socket.CloseWith(ctx, stream)
}

func (r *receiver) admit(ctx context.Context, stream io.ReadWriter, peer endpoint) error {
	if err := r.joinAndReply(ctx, stream, peer); err != nil {
		return err
	}
	if err := wire.ReadNote(stream, &peer); err != nil {
		return r.cutOff(err)
	}
	return r.heed(peer)
}

func (c *conn) joinAndReply(ctx context.Context, stream io.Writer, peer endpoint) error {
	if err := c.join(ctx, peer); err != nil {
		_ = wire.WriteNote(stream, endpoint{Refusal: err.Error()})
		return err
	}
	return c.cutOff(wire.WriteNote(stream, c.own))
}

// heed returns the peer's refusal, if it is one.
func (c *conn) heed(peer endpoint) error {
	if peer.Refusal == "" {
		return nil
	}
	return c.port.failure(errors.New("the peer cannot connect to it"), "the peer's "+wire.Printable(peer.Refusal))
}

func (c *conn) cutOff(err error) error {
	if err == nil {
		return nil
	}
	return c.port.failure(fmt.Errorf("cannot swap queue pairs with the peer over TCP: %w", err),
		"if the peer still runs, check the firewalls and NCCL_SOCKET_IFNAME")
}

func (l *listener) Accept() (adapter.Receiver, error) {
	if !l.ended() {
		return nil, nil
	}
	if l.err != nil {
		return nil, l.err
	}
	r := l.receiver
	if r == nil {
		return nil, errors.New("a listener gives only one connection")
	}
	l.receiver = nil
	return r, nil
}

func (l *listener) Close() error {
	if l.closed {
		return nil
	}
	l.closed = true
	l.cancel()
	if _, uncalled := l.network.awaiting.LoadAndDelete(l.number); uncalled {
		l.network.finish(&l.outcome, net.ErrClosed)
	}
	<-l.done
	if l.network.listeners--; l.network.listeners == 0 {
		l.network.stopServer()
	}
	r := l.receiver
	if l.receiver = nil; r == nil {
		return nil
	}
	return r.Close()
}

type dial struct {
	outcome
	sender *sender
}

func (n *network) Connect(index int, handle *adapter.Handle) (adapter.Sender, error) {
	d := n.dials[handle]
	if d == nil {
		return nil, n.startDial(index, handle)
	}
	if !d.ended() {
		return nil, nil
	}
	delete(n.dials, handle)
	if d.err != nil {
		return nil, errors.Join(d.err, d.sender.Close())
	}
	s := d.sender
	if line := fmt.Sprintf("NET/IB: connected %v at %v to %s at %v", s.port.Port, s.own, s.peer.Port, s.peer); !n.logged[line] {
		n.logged[line] = true
		n.log.Info(line, "gid_index", s.gidIndex, "traffic_class", s.trafficClass, "queue_pairs", len(s.queuePairs))
	}
	return s, nil
}

func (n *network) startDial(index int, handle *adapter.Handle) error {
	var invited invitation
	if _, err := binary.Decode(handle[:], binary.LittleEndian, &invited); err != nil || invited.places() == nil {
		return errors.New("the handle is not from a listener of the network IB")
	}
	s, err := n.newSender(index)
	if err != nil {
		return err
	}
	d := &dial{outcome{done: make(chan struct{})}, s}
	n.dials[handle] = d
	n.dialing.Go(func() { n.finish(&d.outcome, s.call(&invited)) })
	return nil
}

func (s *sender) call(invited *invitation) error {
	n := s.network
	ctx, cancel := context.WithTimeout(n.open, n.config.Timeout)
	defer cancel()
	stream, err := socket.DialFor(ctx, invited.key(), socket.TCP(invited.places()...), socket.DataConnectTime)
	if err != nil {
		return s.cutOff(err)
	}
	defer n.limit(ctx, stream)()
	var peer endpoint
	if err = wire.WriteNote(stream, call{invited.Listener, s.own}); err == nil {
		err = wire.ReadNote(stream, &peer)
	}
	if err != nil {
		return s.cutOff(err)
	}
	if err := s.heed(peer); err != nil {
		return err
	}
	return s.joinAndReply(ctx, stream, peer)
}

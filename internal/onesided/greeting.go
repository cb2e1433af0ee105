package onesided

import (
	"encoding/binary"
	"net"

	"github.com/shoal/shoal/internal/bootstrap/socket"
)

// An origin greets a target before its first put, over the bootstrap. So a rank holds memory and connections only for
// the peers that put to it. A target that has accepted closes only after the first message, because some networks crash
// if it leaves while they connect.
const (
	unanswered uint32 = iota
	accepted
	closing
)

func (o *origin) greet() {
	conn, err := o.Group.Dial(o.open, o.peer, o.Network.OwnersTag())
	var answer uint32
	if err == nil {
		defer socket.CloseWith(o.open, conn)()
		if err = binary.Write(conn, binary.LittleEndian, uint32(o.Group.Rank())); err == nil {
			err = binary.Read(conn, binary.LittleEndian, &answer)
		}
	}
	if err != nil {
		o.Network.Broken(o.peer, err)
	}
	o.welcome.Store(answer)
	o.Network.Interrupt()
}

func (a *Agent) hearGreetings() {
	for {
		conn := a.Group.AcceptAny(a.open, a.Network.OwnersTag())
		if conn == nil {
			return
		}
		a.running.Go(func() { a.answerGreeting(conn) })
	}
}

func (a *Agent) answerGreeting(conn net.Conn) {
	defer socket.CloseWith(a.open, conn)()
	var peer uint32
	if binary.Read(conn, binary.LittleEndian, &peer) != nil || int(peer) >= a.Group.Size() {
		return
	}
	answer := closing
	if a.lock() {
		// A peer that this rank still puts to may have to confirm that.
		if !a.draining.Load() || a.origins[int(peer)] != nil && !a.origins[int(peer)].idle() {
			answer = accepted
			a.addTarget(int(peer))
		}
		a.mu.Unlock()
	} else if !a.draining.Load() {
		<-a.open.Done() // the peer is to hear of the failure, and not to drop its puts
		return
	}
	a.Network.Interrupt()
	_ = binary.Write(conn, binary.LittleEndian, answer) // if the peer has gone, the group says so
}

package tcp

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/wire"
	"github.com/shoal/shoal/internal/net/poll"
)

// A link's stream of bytes may continue over a new connection. Either end starts either step, on a connection of its
// own, and the other's rank need not be in any call:
//
//	to close                                          to reopen, when there is something to send
//	freeze -- bytes sent and received --> compare     dial -- which link ----> adopt this connection
//	close  <- yes ----------------------- close       adopt <- yes ------------
//
//  1. A connection is closed only when each end has read all that the other has written. So no byte is lost, and the
//     end of a connection that is open or thawed is still a failure.
//  2. A frozen end moves no byte, so its counts stay true. A "no", or no answer, thaws it.
//  3. Requests name the connection by the number of earlier ones, so a late request or answer changes nothing. A
//     request to reopen the next one stands for the "yes" that it has overtaken.
//  4. If both ends dial to reopen, the lower rank refuses the higher one's connection.
//  5. A request follows a greeting from the end that will answer it. A rank that has used no link sends none, so its
//     peer does not freeze to wait for it.

// phase is where a link's connection stands.
type phase uint8

const (
	unconnected phase = iota
	open
	frozen
	closed
	reopening
)

// request is what a connection with the transport's requestTag starts with. So many marks follow, and the answer is a
// byte for each.
type request struct {
	From, Marks uint32
	Reopens     bool
}

// mark names a connection, and says what the requester has moved over its link.
type mark struct{ Tag, Generation, Sent, Received uint64 }

// linkName tells a transport's links apart.
type linkName struct {
	peer int
	tag  uint64
}

// proposalTime bounds a proposal's wait for the greeting, since it is not urgent.
const proposalTime = 5 * time.Second

// proposals limits the proposals to close that are under way, since each takes a descriptor itself.
var proposals = make(chan struct{}, 16)

func (t *Transport) requestTag() uint64 { return t.FirstTag + MostStreams*streamTags }

// enrol lets the peer and the survey find a link. It runs in one of the goroutines that Stop waits for.
func (t *Transport) enrol(l *Link) {
	t.tables.Lock()
	t.byName[linkName{l.peer, l.tag}] = l
	first := len(t.byName) == 1
	if t.tables.Unlock(); first {
		t.connecting.Go(t.hearRequests)
	}
}

// hearRequests answers peers' requests to close and reopen. The transport is in the survey only while this runs, so the
// survey starts no goroutine after Stop's wait.
func (t *Transport) hearRequests() {
	t.joinSurvey()
	defer t.leaveSurvey()
	for conn := t.Group.AcceptAny(t.open, t.requestTag()); conn != nil; conn = t.Group.AcceptAny(t.open, t.requestTag()) {
		t.connecting.Go(func() { t.answer(conn) })
	}
}

// dialToAsk returns a connection on which the peer has greeted this rank.
func (t *Transport) dialToAsk(ctx context.Context, peer int) (net.Conn, error) {
	conn, err := t.Group.Dial(ctx, peer, t.requestTag())
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	if err = binary.Read(conn, binary.LittleEndian, new(bool)); !stop() {
		return nil, ctx.Err()
	} else if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

func (t *Transport) ask(conn net.Conn, reopens bool, marks []mark) (answers []bool, err error) {
	message, _ := binary.Append(nil, binary.LittleEndian, request{uint32(t.Group.Rank()), uint32(len(marks)), reopens}) // sizes are fixed
	message, _ = binary.Append(message, binary.LittleEndian, marks)
	answers = make([]bool, len(marks))
	if _, err = conn.Write(message); err == nil {
		err = binary.Read(conn, binary.LittleEndian, answers)
	}
	return answers, err
}

// answer drops a request that is cut short or out of range, which its sender notices.
func (t *Transport) answer(conn net.Conn) {
	defer socket.CloseWith(t.open, conn)()
	_ = binary.Write(conn, binary.LittleEndian, true) // the greeting
	var r request
	if binary.Read(conn, binary.LittleEndian, &r) != nil || int(r.Marks) > t.Channels*MostStreams || r.Reopens && r.Marks != 1 {
		return
	}
	marks, answers := make([]mark, r.Marks), make([]bool, r.Marks)
	if binary.Read(conn, binary.LittleEndian, marks) != nil {
		return
	}
	for i, m := range marks {
		t.tables.Lock()
		l := t.byName[linkName{int(r.From), m.Tag}]
		t.tables.Unlock()
		if l != nil && r.Reopens && l.admit(conn, m) {
			return
		}
		answers[i] = l != nil && !r.Reopens && l.agreeToClose(m)
	}
	_ = binary.Write(conn, binary.LittleEndian, answers)
}

// proposeClosing gives up in silence: the links work as before, and the group reports a peer that has gone.
func (t *Transport) proposeClosing(peer int, links []*Link) {
	conn := t.dialToPropose(peer)
	if conn == nil {
		return
	}
	defer socket.CloseWith(t.open, conn)()
	var marks []mark
	links = slices.DeleteFunc(links, func(l *Link) bool {
		m, ok := l.freeze()
		if ok {
			marks = append(marks, m)
		}
		return !ok
	})
	answers, _ := t.ask(conn, false, marks)
	for i, l := range links {
		l.conclude(marks[i], answers[i])
	}
}

func (t *Transport) dialToPropose(peer int) net.Conn {
	select {
	case proposals <- struct{}{}:
		defer func() { <-proposals }()
	case <-t.Group.Gone(peer):
		return nil
	case <-t.open.Done():
		return nil
	}
	ctx, cancel := context.WithTimeout(t.open, proposalTime)
	defer cancel()
	conn, _ := t.dialToAsk(ctx, peer)
	return conn
}

// lockBoth also keeps the goroutine that polls from reading.
func (l *Link) lockBoth() (unlock func()) {
	l.mu.Lock()
	l.reading.Lock()
	return func() {
		l.reading.Unlock()
		l.mu.Unlock()
	}
}

// sound reports whether the link has a connection that works both ways. It needs both locks.
func (l *Link) sound() bool {
	return l.phase == open && !l.mute && !l.parting && !l.stopped && l.readable.Load() != noSocket
}

func (l *Link) mark() mark { return mark{l.tag, l.generation, l.sent.Load(), l.received.Load()} }

func (l *Link) freeze() (_ mark, ok bool) {
	defer l.lockBoth()()
	if ok = l.sound() && l.out.length() == 0; ok {
		l.phase = frozen
		l.readable.Store(noSocket)
	}
	return l.mark(), ok
}

func (l *Link) conclude(m mark, agreed bool) {
	defer l.transport.Poller.Interrupt() // a sleeper may have found nothing to watch
	defer l.lockBoth()()
	switch {
	case l.generation != m.Generation:
	case agreed:
		l.hangUp()
	default:
		l.phase = open
		l.readable.Store(int32(l.socket))
	}
	l.write()
}

func (l *Link) agreeToClose(theirs mark) bool {
	defer l.lockBoth()()
	agrees := (l.sound() || l.phase == frozen) && l.mark() == mark{theirs.Tag, theirs.Generation, theirs.Received, theirs.Sent}
	if agrees {
		l.hangUp()
		l.write()
	}
	return agrees
}

// hangUp needs both locks, or mu alone if the link is frozen.
func (l *Link) hangUp() {
	l.readable.Store(noSocket)
	l.transport.Poller.Remove(l.socket)
	_ = unix.Close(l.socket) // nothing in it is unread or unsent
	l.sockets = slices.DeleteFunc(l.sockets, func(fd int) bool { return fd == l.socket })
	l.socket, l.phase = noSocket, closed
	l.generation++
}

// reopen needs the lock.
func (l *Link) reopen() {
	if l.phase != closed || l.stopped {
		return
	}
	l.phase = reopening
	m := l.mark()
	l.transport.connecting.Go(func() { l.redial(m) })
}

func (l *Link) redial(m mark) {
	t := l.transport
	var answers []bool
	conn, err := t.dialToAsk(t.open, l.peer)
	if err == nil {
		defer socket.CloseWith(t.open, conn)()
		answers, err = t.ask(conn, true, []mark{m})
	}
	if err == nil && !answers[0] && l.dials() {
		err = errors.New("the peer has no such link")
	}
	defer t.Poller.Interrupt()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.phase == reopening && l.generation == m.Generation && (err != nil || answers[0]) {
		l.resume(conn, err)
	}
}

// admit reports whether the connection has become the link's.
func (l *Link) admit(conn net.Conn, m mark) bool {
	defer l.transport.Poller.Interrupt()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.phase == frozen && m.Generation == l.generation+1 {
		l.hangUp()
	}
	if m.Generation != l.generation || l.phase != closed && (l.phase != reopening || l.dials()) {
		return false
	}
	l.resume(conn, binary.Write(conn, binary.LittleEndian, true)) // which a new socket has room for
	return true
}

// resume takes a connection, or the reason why there is none. It needs the lock.
func (l *Link) resume(conn net.Conn, err error) {
	if err == nil {
		l.name.Store(new(wire.NameOf(conn)))
		err = l.install(conn)
	}
	if err != nil {
		l.mute = true
		l.broken(poll.Explain("reopen a connection that was closed while idle", err))
	}
}

package watch

import (
	"errors"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/bootstrap/socket"
)

// A lifeline is a connection that carries nothing, to a rank whose process this one cannot see. The kernel at its far
// end speaks for the process, even one that is stopped: it answers keep-alives while the host is up, and closes the
// connection in good order when the process ends.
//
// That must hold whatever the process has forked. Linux lets a TCP socket be mapped into memory; the mapping keeps it
// open without a descriptor, and unlike a descriptor it can be withheld from children.

const (
	// goodbyeLag is how far behind the lifeline's end a goodbye may be, on its own connection.
	goodbyeLag = 200 * time.Millisecond
	// The rest between tries to make a lifeline doubles. It starts short, because an exit meanwhile looks like a reset.
	firstLifelinePause, longestLifelinePause = 5 * time.Millisecond, time.Second
)

var keepAlive = net.KeepAliveConfig{Enable: true, Idle: 10 * time.Second, Interval: 5 * time.Second, Count: 3}

// ServeLifeline holds a lifeline open until the peer departs or this process ends.
func (m *Monitor) ServeLifeline(conn net.Conn, peer int, number uint64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.state == stopped || m.hasDeparted(peer) {
		_ = conn.Close()
		return
	}
	if release := m.lifelines[peer]; release != nil { // the peer has lost that one
		defer release()
	}
	m.lifelines[peer] = holdShared(conn, number)
}

// hold keeps a connection open through a mapping, and closes its descriptor. Where Linux cannot map it, the descriptor
// stays, and a forked child can then hide this process's end.
func hold(conn net.Conn) (release func()) {
	var mapping []byte
	if tcp, ok := conn.(*net.TCPConn); !ok || socket.Control(tcp, func(fd int) (err error) {
		mapping, err = unix.Mmap(fd, 0, os.Getpagesize(), unix.PROT_READ, unix.MAP_SHARED)
		return err
	}) != nil {
		return func() { _ = conn.Close() }
	}
	_ = unix.Madvise(mapping, unix.MADV_DONTFORK) // without it, as above
	_ = conn.Close()
	return func() { _ = unix.Munmap(mapping) }
}

// followLifeline makes the lifeline again whenever it breaks, until the neighbour's process ends.
func (m *Monitor) followLifeline(rank int, n *neighbour) {
	slot, release := useSlot(m.StationOf(rank))
	defer release()
	for pause := firstLifelinePause; ; pause = min(2*pause, longestLifelinePause) {
		start := time.Now()
		err := m.awaitLifelineEnd(rank, n, slot)
		if err == nil {
			break
		}
		m.update(func() { n.lifelinePending, n.unreachable = false, cutOff(err) || unreachable(err) })
		if time.Since(start) > longestLifelinePause {
			pause = firstLifelinePause
		}
		if dropped := errors.Is(err, net.ErrClosed); n.ctx.Err() != nil || !dropped && !sleep(n.ctx, pause) {
			return
		}
	}
	m.update(func() {
		if n.exited = true; n.broken != "" && len(n.links) == 0 {
			m.ended(rank, n)
		}
	})
	if sleep(n.ctx, goodbyeLag) {
		m.update(func() { m.ended(rank, n) })
	}
}

func unreachable(err error) bool {
	_, is := errors.AsType[*socket.UnreachableError](err)
	return is
}

// awaitLifelineEnd returns nil when a lifeline that was made ends in good order. Dialling a stopped rank takes until it
// goes on.
func (m *Monitor) awaitLifelineEnd(rank int, n *neighbour, slot *lineSlot) error {
	line, err := slot.attach(n.ctx, func(number uint64) (net.Conn, error) { return m.DialLifeline(n.ctx, rank, number) })
	if err != nil {
		return err
	}
	defer slot.detach(line)
	m.update(func() {
		n.lifelinePending, n.lifelineMade, n.unreachable = false, true, false
		n.dropLifeline = func() { _ = line.conn.Close() }
	})
	select {
	case <-line.ended:
		return line.err
	case <-n.ctx.Done():
		return n.ctx.Err()
	}
}

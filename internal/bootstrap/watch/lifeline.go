package watch

import (
	"context"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/bootstrap/socket"
)

// A lifeline is a TCP connection that ends exactly when the process at its far end does, whatever that process
// has forked. Linux lets a TCP socket be mapped into memory; the mapping keeps it open without a descriptor,
// and unlike a descriptor it can be withheld from children.

// goodbyeLag is how far behind the lifeline's end a goodbye may be, on its own connection.
const goodbyeLag = 200 * time.Millisecond

// ServeLifeline holds the connection open until the peer departs or this process ends. Where the kernel
// cannot do that, the peer is left with its link and its timeout.
func (m *Monitor) ServeLifeline(conn net.Conn, peer int) {
	defer func() { _ = conn.Close() }()
	m.mu.Lock()
	defer m.mu.Unlock()
	tcp, ok := conn.(*net.TCPConn)
	if !ok || m.state == stopped || m.hasDeparted(peer) || m.lifelines[peer] != nil {
		return
	}
	var mapping []byte
	if err := socket.Control(tcp, func(fd int) (err error) {
		mapping, err = unix.Mmap(fd, 0, os.Getpagesize(), unix.PROT_READ, unix.MAP_SHARED)
		return err
	}); err != nil {
		return
	}
	m.lifelines[peer] = func() { _ = unix.Munmap(mapping) }
	if unix.Madvise(mapping, unix.MADV_DONTFORK) == nil {
		_, _ = conn.Write([]byte{1})
	}
}

func (m *Monitor) followLifeline(rank int, n *neighbour) {
	var confirmation [1]byte
	conn, err := m.DialLifeline(n.ctx, rank)
	if err == nil {
		defer func() { _ = conn.Close() }()
		defer context.AfterFunc(n.ctx, func() { _ = conn.Close() })()
		_, err = conn.Read(confirmation[:])
	}
	m.update(func() { n.tethering = false })
	if err != nil {
		return
	}
	_, _ = conn.Read(confirmation[:])
	select {
	case <-time.After(goodbyeLag):
		m.update(func() { m.ended(rank, n) })
	case <-n.ctx.Done():
	}
}

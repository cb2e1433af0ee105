package tcp

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/net/frame"
	"github.com/shoal/shoal/internal/net/poll"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/transport"
)

// copyBytes is the most data that is cheaper to copy behind its header than to gather in the kernel.
const copyBytes = 2 << 10

// backlog holds the frames that the socket had no room for. While there is none, one slot serves
// every frame, and stays in the cache.
type backlog struct {
	slots [plan.Depth][]byte
	// unsent is the rest of each frame from first up to next. The counts may wrap.
	unsent      [plan.Depth]parts
	first, next uint
}

// parts is bytes that follow each other in the stream. The head is empty only if both are.
type parts struct{ head, tail []byte }

func (p *parts) skip(bytes int) {
	if bytes < len(p.head) {
		p.head = p.head[bytes:]
	} else {
		p.head, p.tail = p.tail[bytes-len(p.head):], nil
	}
}

func (b *backlog) length() int { return int(b.next - b.first) }

// Reserve implements transport.Link.
func (l *Link) Reserve(*transport.Message) unsafe.Pointer {
	if !l.ready() || l.listed && l.push() == plan.Depth {
		return nil
	}
	return frame.Data(l.out.slots[l.out.next%plan.Depth])
}

// Send implements transport.Link. It writes straight from the caller's memory, and copies only what
// the socket does not take.
func (l *Link) Send(m *transport.Message, data unsafe.Pointer) {
	t, index := l.transport, l.out.next%plan.Depth
	whole, outside := l.out.slots[index][:frame.HeaderBytes+m.Bytes], unsafe.Slice((*byte)(data), m.Bytes)
	frame.Header{Signature: m.Signature, Bytes: m.Bytes}.Put(whole)
	if data == frame.Data(l.out.slots[index]) {
		outside = nil
	} else if m.Bytes <= copyBytes {
		copy(whole[frame.HeaderBytes:], outside)
		outside = nil
	}
	t.rouse()

	l.mu.Lock()
	defer l.mu.Unlock()
	sent, inside := 0, len(whole)-len(outside)
	if l.out.length() == 0 {
		if sent = l.transmit(whole[:inside], outside); sent == len(whole) {
			return
		}
	}
	taken := max(0, sent-inside)
	copy(whole[inside+taken:], outside[taken:])
	l.out.unsent[index] = parts{head: whole[sent:]}
	l.out.next++
	if !l.mute {
		l.watch(poll.Writable)
	}
	if !l.listed {
		l.listed, t.backlogged = true, append(t.backlogged, l)
	}
}

// push writes what it can, and returns how many frames still wait.
func (l *Link) push() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.write()
	return l.out.length()
}

// write needs the lock. It leaves the poller to go on with what the socket does not take, unless a proxy is awake to.
func (l *Link) write() {
	for ; l.out.length() > 0; l.out.first++ {
		unsent := &l.out.unsent[l.out.first%plan.Depth]
		if unsent.skip(l.transmit(unsent.head, unsent.tail)); len(unsent.head) > 0 {
			if t := l.transport; !l.mute && (!t.Proxied || t.drowsy.Load()) {
				l.watch(poll.Writable)
			}
			return
		}
	}
}

// transmit needs the lock, and returns how many bytes the socket took.
func (l *Link) transmit(head, tail []byte) int {
	if l.phase != open || l.mute {
		l.reopen()
		return 0
	}
	sent, errno := send(l.socket, head, tail)
	l.sent.Add(uint64(sent))
	if errno != 0 && errno != unix.EAGAIN && errno != unix.EINTR {
		l.mute = true
		l.broken(errno)
	}
	return sent
}

// settle reports whether the peer's host has all that was sent, or never will.
func (l *Link) settle() bool {
	l.discard()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.write()
	switch {
	case l.mute:
		return true
	case l.phase == unconnected && l.out.length() > 0:
		l.part()
		return false
	case l.phase == frozen, l.phase == reopening:
		return false
	case l.readable.Load() == noSocket:
		return true
	}
	// Closing may reset the connection, which drops what has not been acknowledged.
	return l.out.length() == 0 && (l.local || unacknowledged(l.socket) == 0)
}

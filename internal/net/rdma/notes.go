package rdma

import (
	"encoding/binary"
	"fmt"
	"net"

	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/net/adapter"
)

// Either end of a connection may need it first, and the other rank need not be in any call:
//
//	sender                          receiver
//	   |-- wish (if it is first) -->|  Listen
//	   |<-- offer, with the handle -|
//	Connect                          Accept
//
// Each note travels on one of the bootstrap's authenticated streams. A sender that cannot close repeats its wish, since
// a plugin may complete a send only while the receiver's pump is awake.
type note struct {
	From, Channel, Generation uint32
	Offers                    bool
	Handle                    adapter.Handle
}

const mostDials = 32

// post sends a note about an end in the background.
func (t *Transport) post(e *end, n note) {
	n.From, n.Channel, n.Generation = uint32(t.Group.Rank()), uint32(e.channel), e.generation
	t.tables.Lock()
	defer t.tables.Unlock()
	if t.open.Err() != nil {
		return
	}
	t.running.Go(func() {
		t.dials <- struct{}{}
		defer func() { <-t.dials }()
		conn, err := t.Group.Dial(t.open, e.peer, t.FirstTag)
		if err == nil {
			err = binary.Write(conn, binary.LittleEndian, &n)
			_ = conn.Close() // what was written is still delivered
		}
		if err != nil {
			e.abandon(fmt.Errorf("cannot tell it of a connection: %w", err))
		}
	})
}

func (t *Transport) readNotes() {
	for conn := t.Group.AcceptAny(t.open, t.FirstTag); conn != nil; conn = t.Group.AcceptAny(t.open, t.FirstTag) {
		t.running.Go(func() { t.readNote(conn) })
	}
}

// readNote drops a note that is cut short or out of range. The call that needs it then reports whom it waits for.
func (t *Transport) readNote(conn net.Conn) {
	defer socket.CloseWith(t.open, conn)()
	var n note
	if binary.Read(conn, binary.LittleEndian, &n) != nil || int(n.From) >= t.Group.Size() || int(n.Channel) >= t.Channels {
		return
	}
	r := &t.reclaimed
	r.notes.Lock()
	defer r.notes.Unlock()
	if int(n.Channel) < r.channels && n.Generation != r.generation.Load() {
		return
	}
	k := key{int(n.From), int(n.Channel)}
	if n.Offers {
		out := t.outbox(k)
		out.handle.CompareAndSwap(nil, &n.Handle)
		t.prod(out)
		return
	}
	in := t.inbox(k)
	if !t.Proxied {
		t.attachOwn(in)
	}
	t.prod(in)
}

package wire

import (
	"net"
	"sync"
)

// Outbox writes frames in order without ever blocking the sender, so a frozen peer holds up nobody.
// It drops what it cannot write: the connection's reader finds out why.
type Outbox struct {
	conn net.Conn
	done chan struct{}

	mu       sync.Mutex
	queue    net.Buffers
	writing  bool
	finished bool
}

// NewOutbox returns an outbox for conn. It runs a goroutine only while there is something to write.
func NewOutbox(conn net.Conn) *Outbox { return &Outbox{conn: conn, done: make(chan struct{})} }

// Send queues bytes, which must not change afterwards. After Finish it does nothing.
func (o *Outbox) Send(frame []byte) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.finished {
		o.queue = append(o.queue, frame)
		o.startWriting()
	}
}

// Finish ends the stream after what is queued. The returned channel is closed once that is done.
func (o *Outbox) Finish() <-chan struct{} {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.finished {
		o.finished = true
		o.startWriting()
	}
	return o.done
}

// Close closes the connection, whatever is still queued, and waits for the writer.
func (o *Outbox) Close() {
	o.shutDown()
	_ = o.conn.Close()
	<-o.Finish()
}

// shutDown ends the stream even if a forked child has a copy of the descriptor, which closing would not.
func (o *Outbox) shutDown() {
	if conn, ok := o.conn.(interface{ CloseWrite() error }); ok {
		_ = conn.CloseWrite()
	}
}

func (o *Outbox) startWriting() {
	if !o.writing {
		o.writing = true
		go o.write()
	}
}

func (o *Outbox) write() {
	for {
		o.mu.Lock()
		batch, finished := o.queue, o.finished
		o.queue, o.writing = nil, len(batch) > 0
		o.mu.Unlock()
		if len(batch) == 0 {
			if finished {
				o.shutDown()
				close(o.done)
			}
			return
		}
		_, _ = batch.WriteTo(o.conn)
	}
}

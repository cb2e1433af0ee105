package wire

import (
	"fmt"
	"net"
	"sync"
)

// Outbox writes frames in order without ever blocking the sender, so a frozen peer holds up nobody.
// It drops what it cannot write: the connection's reader finds out why.
type Outbox struct {
	conn net.Conn
	done chan struct{}
	// writer is the write method, bound once so that starting it allocates nothing.
	writer func()
	vector net.Buffers // the writer's, kept here for the same reason

	mu       sync.Mutex
	queue    [][]byte
	spare    [][]byte // the queue that was written last
	offered  []byte
	flushes  []chan struct{}
	writing  bool
	finished bool
}

// NewOutbox returns an outbox for conn. It runs a goroutine only while there is something to write.
func NewOutbox(conn net.Conn) *Outbox {
	o := &Outbox{conn: conn, done: make(chan struct{})}
	o.writer = o.write
	return o
}

// Send queues bytes, which must not change afterwards. After Finish it does nothing.
func (o *Outbox) Send(frame []byte) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.finished {
		o.queue = append(o.queue, frame)
		o.startWriting()
	}
}

// Offer sends a frame, copying its body, unless the outbox is busy. It reports whether it did.
func (o *Outbox) Offer(kind byte, body []byte) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.finished || o.writing {
		return false
	}
	o.offered = AppendFrame(o.offered[:0], kind, body)
	o.queue = append(o.queue, o.offered)
	o.startWriting()
	return true
}

// Flushed returns a channel that is closed once what is queued has been handed to the kernel.
func (o *Outbox) Flushed() <-chan struct{} {
	o.mu.Lock()
	defer o.mu.Unlock()
	flushed := make(chan struct{})
	if o.writing {
		o.flushes = append(o.flushes, flushed)
	} else {
		close(flushed)
	}
	return flushed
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
		go o.writer()
	}
}

func (o *Outbox) write() {
	o.mu.Lock()
	defer o.mu.Unlock()
	for len(o.queue) > 0 {
		batch := o.queue
		o.queue = o.spare
		o.mu.Unlock()
		if len(batch) == 1 {
			_, _ = o.conn.Write(batch[0])
		} else {
			o.vector = batch
			_, _ = o.vector.WriteTo(o.conn)
		}
		clear(batch)
		o.mu.Lock()
		o.spare = batch[:0]
	}
	for _, flushed := range o.flushes {
		close(flushed)
	}
	o.writing, o.flushes = false, nil
	if o.finished {
		o.shutDown()
		close(o.done)
	}
}

// NameOf describes a connection by its two ends, for messages.
func NameOf(conn net.Conn) string {
	return fmt.Sprintf("from %v to %v", conn.LocalAddr(), conn.RemoteAddr())
}

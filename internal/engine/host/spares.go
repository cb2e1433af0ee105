package host

// Reading messages that may lie in spare slots, which package shm describes.

import (
	"unsafe"

	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/transport"
	"github.com/shoal/shoal/internal/transport/shm"
)

// deliverFrom is deliver for the message that a link has opened. The link is nil for a copy within this rank.
func (t *Task) deliverFrom(link transport.Link, dst, data unsafe.Pointer, bytes int) {
	if shared, ok := link.(*shm.Link); ok && !t.streams() {
		copyOut(shared, dst, data, bytes)
	} else {
		t.deliver(dst, data, bytes)
	}
}

// copyOut copies the message that a link has opened. If this rank will write its slot next, it takes the lines too.
func copyOut(link *shm.Link, dst, data unsafe.Pointer, bytes int) {
	if link.InSpare() {
		reduce.Take(dst, data, bytes)
	} else {
		reduce.Copy(dst, data, bytes)
	}
}

// fetch asks for the first lines of the message that a link has opened.
func fetch(link *shm.Link, data unsafe.Pointer, bytes int) {
	if link.InSpare() {
		memory.PrefetchForWrite(data, min(bytes, eagerBytes))
	} else {
		memory.Prefetch(data, min(bytes, eagerBytes))
	}
}

// claim adds a long message in a spare slot to the targets of its reduction. Writing the result there takes over the
// lines that fetch has left.
func claim(link *shm.Link, data unsafe.Pointer, bytes int, targets []unsafe.Pointer) []unsafe.Pointer {
	if link.InSpare() && bytes > eagerBytes {
		return append(targets, data)
	}
	return targets
}

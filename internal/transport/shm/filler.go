package shm

import (
	"unsafe"

	"github.com/shoal/shoal/internal/clock"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// filler copies a queue's messages into their slots.
//
// Between cores that share no cache, such as those on two of an EPYC's dies, data goes about twice as fast through
// memory as from one cache to the other. Between neighbours it goes slower. A virtual machine hides which is the case,
// and may move its cores at any time, so a filler now and then times both ways. The reader need not know the choice.
type filler struct {
	// streams says that long messages are written past the caches.
	streams bool
	// doubted says that the last trial went against that choice. It may have been interrupted, so another follows soon.
	doubted bool
	count   uint8
	// usual is the cost of the message before a trial.
	usual uint64
}

const (
	leastStreamedBytes = 4 << 10
	messagesPerTrial   = 64
)

// cachedBytes returns how much of a message would be written into the cache.
func (f *filler) cachedBytes(bytes int) int {
	if f.streams && bytes >= leastStreamedBytes {
		return 0
	}
	return bytes
}

func (f *filler) fill(slot, data unsafe.Pointer, bytes int) {
	if bytes < leastStreamedBytes {
		reduce.Copy(slot, data, bytes)
		return
	}
	switch f.count++; {
	case f.count < messagesPerTrial-1 || !reduce.StreamingPays():
		write(slot, data, bytes, f.streams)
	case f.count < messagesPerTrial:
		f.usual = timeWrite(slot, data, bytes, f.streams)
	default:
		f.judge(timeWrite(slot, data, bytes, !f.streams))
	}
}

// judge ends a trial of the other way. Streaming must win by far, since it makes the reader wait for memory. On an
// EPYC it writes up to twice as fast between neighbours, where it loses in all, and 3 to 8 times as fast between dies.
func (f *filler) judge(other uint64) {
	cached, streamed := f.usual, other
	if f.streams {
		cached, streamed = other, f.usual
	}
	against := (2*cached > 5*streamed) != f.streams
	if against && f.doubted {
		f.streams, against = !f.streams, false
	}
	if f.doubted, f.count = against, 0; against {
		f.count = messagesPerTrial - plan.Depth
	}
}

func write(slot, data unsafe.Pointer, bytes int, streams bool) {
	if streams {
		reduce.CopyStreaming(slot, data, bytes)
	} else {
		reduce.Copy(slot, data, bytes)
	}
}

// timeWrite returns the clock's ticks for each MiB.
func timeWrite(slot, data unsafe.Pointer, bytes int, streams bool) uint64 {
	start := clock.Ticks()
	write(slot, data, bytes, streams)
	return (clock.Ticks() - start) << 20 / uint64(bytes)
}

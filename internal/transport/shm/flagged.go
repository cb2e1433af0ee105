package shm

import (
	"encoding/binary"
	"sync/atomic"
	"unsafe"

	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/transport"
)

// The flagged protocols interleave data and flags, so a receiver unpacks a message while it is
// still being written.
//
// ll: each 8-byte word is 4 bytes of data under a 32-bit flag, and is stored at once.
// ll128: each cache line is 56 bytes of data, then a 64-bit flag that is stored last.
const (
	wordData = 4
	lineData = lineBytes - 8
	// Flags repeat after this many messages. Each slot is rewritten in full twice as often, so that no
	// stale flag comes round.
	flagPeriod = 1 << 31
)

type line struct {
	data [lineData]byte
	flag uint64
}

type flaggedState struct {
	outgoing, incoming []byte // messages without their flags
	unpacked           int    // bytes of incoming
	// ll counts its own messages, so that its slots take turns whatever else the link carries.
	llSent, llReleased uint32
	holdsLL            bool
}

func (f *flaggedState) release() {
	if f.holdsLL {
		f.llReleased++
	}
	f.unpacked, f.holdsLL = 0, false
}

func (l *Link) staging(buffer *[]byte) unsafe.Pointer {
	if *buffer == nil {
		*buffer = make([]byte, l.transport.geometry.flaggedSlotBytes())
	}
	return unsafe.Pointer(unsafe.SliceData(*buffer))
}

func flaggedSlot[T any](l *Link, slots unsafe.Pointer, sequence uint64) []T {
	var unit T
	bytes := l.transport.geometry.flaggedSlotBytes()
	return unsafe.Slice((*T)(unsafe.Add(slots, int(sequence%plan.Depth)*bytes)), bytes/int(unsafe.Sizeof(unit)))
}

// Neither kind of flag is ever zero, which is what fresh memory holds.
func llFlag(count uint32) uint64 { return uint64(count|flagPeriod) << 32 }

func stamp(count uint64) uint64 { return count | 1<<63 }

func (l *Link) sendFlagged(m *transport.Message, data unsafe.Pointer) {
	rest := unsafe.Slice((*byte)(data), m.Bytes)
	if m.Protocol == plan.LL128 {
		lines := flaggedSlot[line](l, l.out.ll128, l.sent)
		for i := 0; len(rest) > 0; i++ {
			rest = rest[copy(lines[i].data[:], rest):]
			memory.StoreRelease(&lines[i].flag, stamp(l.sent))
		}
		return
	}
	count := l.flagged.llSent
	words, flag := flaggedSlot[uint64](l, l.out.ll, uint64(count)), llFlag(count)
	scrub := count%(flagPeriod/2) < plan.Depth
	for i := 0; len(rest) > 0 || (scrub && i < len(words)); i++ {
		var word [wordData]byte
		rest = rest[copy(word[:], rest):]
		memory.StoreRelease(&words[i], flag|uint64(binary.LittleEndian.Uint32(word[:])))
	}
	l.flagged.llSent++
}

func (l *Link) receiveFlagged(m *transport.Message) unsafe.Pointer {
	f := &l.flagged
	data := l.staging(&f.incoming)
	if m.Protocol == plan.LL128 {
		lines := flaggedSlot[line](l, l.in.ll128, l.released)
		for ; f.unpacked < m.Bytes; f.unpacked += lineData {
			next := &lines[f.unpacked/lineData]
			if atomic.LoadUint64(&next.flag) != stamp(l.released) {
				return nil
			}
			copy(f.incoming[f.unpacked:], next.data[:])
		}
		return data
	}
	f.holdsLL = true
	words, flag := flaggedSlot[uint64](l, l.in.ll, uint64(f.llReleased)), llFlag(f.llReleased)
	for ; f.unpacked < m.Bytes; f.unpacked += wordData {
		word := atomic.LoadUint64(&words[f.unpacked/wordData])
		if word>>32<<32 != flag {
			return nil
		}
		binary.LittleEndian.PutUint32(f.incoming[f.unpacked:], uint32(word))
	}
	return data
}

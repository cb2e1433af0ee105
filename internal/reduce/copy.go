package reduce

import "unsafe"

type copyKind uint8

const (
	cached copyKind = iota
	streaming
	taking
)

// Copy copies between disjoint ranges. It is meant for pieces of a few KiB whose cache lines another core
// owns, and so uses a plain vector loop where the built-in copy may use REP MOVS.
func Copy(dst, src unsafe.Pointer, bytes int) { movingLevel.copy(dst, src, bytes, cached) }

// CopyStreaming is Copy for data that will not be read soon. Where it can, it uses non-temporal stores, which
// bypass the caches. It fences them, so a flag stored afterwards publishes the data as it would after Copy.
func CopyStreaming(dst, src unsafe.Pointer, bytes int) { movingLevel.copy(dst, src, bytes, streaming) }

// Take is Copy from memory that this core will write next. It takes those lines out of other cores' caches.
func Take(dst, src unsafe.Pointer, bytes int) { movingLevel.copy(dst, src, bytes, taking) }

// Trade copies a slot to dst and src to the slot, in one pass, so that the slot's lines come from another core once.
// The three are disjoint.
func Trade(dst, slot, src unsafe.Pointer, bytes int) {
	movingLevel.trade(dst, slot, src, bytes, cached)
}

// TradeStreaming is Trade that writes dst as CopyStreaming does. Memory then serves its reads and writes at once.
func TradeStreaming(dst, slot, src unsafe.Pointer, bytes int) {
	movingLevel.trade(dst, slot, src, bytes, streaming)
}

// StreamingPays reports whether CopyStreaming beats Copy on data that is too large for the caches.
func StreamingPays() bool { return streamingPays }

func copyPortable(dst, src unsafe.Pointer, bytes int) {
	copy(unsafe.Slice((*byte)(dst), bytes), unsafe.Slice((*byte)(src), bytes))
}

func tradePortable(dst, slot, src unsafe.Pointer, bytes int) {
	copyPortable(dst, slot, bytes)
	copyPortable(slot, src, bytes)
}

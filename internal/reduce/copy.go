package reduce

import "unsafe"

type storeKind uint8

const (
	cached storeKind = iota
	streaming
)

// Copy copies between disjoint ranges. It is meant for pieces of a few KiB whose cache lines another core
// owns, and so uses a plain vector loop where the built-in copy may use REP MOVS.
func Copy(dst, src unsafe.Pointer, bytes int) { activeLevel.copy(dst, src, bytes, cached) }

// CopyStreaming is Copy for data that will not be read soon. Where it can, it uses non-temporal stores, which
// bypass the caches. It fences them, so a flag stored afterwards publishes the data as it would after Copy.
func CopyStreaming(dst, src unsafe.Pointer, bytes int) { activeLevel.copy(dst, src, bytes, streaming) }

// StreamingPays reports whether CopyStreaming beats Copy on data that is too large for the caches.
func StreamingPays() bool { return streamingPays }

func copyPortable(dst, src unsafe.Pointer, bytes int) {
	copy(unsafe.Slice((*byte)(dst), bytes), unsafe.Slice((*byte)(src), bytes))
}

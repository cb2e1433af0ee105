package reduce

import "unsafe"

// Copy copies between disjoint ranges.
func Copy(dst, src unsafe.Pointer, bytes int) { copyPortable(dst, src, bytes) }

// CopyStreaming is Copy for data that will not be read soon.
func CopyStreaming(dst, src unsafe.Pointer, bytes int) { copyPortable(dst, src, bytes) }

func copyPortable(dst, src unsafe.Pointer, bytes int) {
	copy(unsafe.Slice((*byte)(dst), bytes), unsafe.Slice((*byte)(src), bytes))
}

//go:build !race

package onesided

import (
	"unsafe"

	"github.com/shoal/shoal/internal/reduce"
)

// streamingBytes is the length of a put from which its data would only push more useful data out of the cache.
const streamingBytes = 16 << 20

// copyToWindow copies some bytes of a put that has so many in all.
func copyToWindow(dst, src unsafe.Pointer, bytes, total int) {
	if total >= streamingBytes && reduce.StreamingPays() {
		reduce.CopyStreaming(dst, src, bytes)
	} else {
		reduce.Copy(dst, src, bytes)
	}
}

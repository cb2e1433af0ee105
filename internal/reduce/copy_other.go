//go:build !amd64 || purego

package reduce

import "unsafe"

const streamingPays = false

func (l level) forMoving() level { return l }

// The built-in copy is already a plain loop on arm64.
func (level) copy(dst, src unsafe.Pointer, bytes int, _ copyKind) { copyPortable(dst, src, bytes) }

func (level) trade(dst, slot, src unsafe.Pointer, bytes int, _ copyKind) {
	tradePortable(dst, slot, src, bytes)
}

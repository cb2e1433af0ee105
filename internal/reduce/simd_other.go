//go:build !(amd64 || arm64) || purego

package reduce

import "unsafe"

const streamingPays = false

var levelNames = [...]string{portable: "portable"}

func bestLevel() level { return portable }

func (k *Kernel) run(dsts, srcs []unsafe.Pointer, bytes, divisor int) {
	k.runPortable(dsts, srcs, bytes, divisor)
}

func (level) copy(dst, src unsafe.Pointer, bytes int, _ storeKind) { copyPortable(dst, src, bytes) }

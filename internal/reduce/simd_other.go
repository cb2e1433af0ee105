//go:build !(amd64 || arm64) || purego

package reduce

import "unsafe"

var levelNames = [...]string{portable: "portable"}

func bestLevel() level { return portable }

func (k *Kernel) run(dsts, srcs []unsafe.Pointer, bytes, divisor int) {
	k.runPortable(dsts, srcs, bytes, divisor)
}

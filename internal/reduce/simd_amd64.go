//go:build !purego

package reduce

import (
	"unsafe"

	"golang.org/x/sys/cpu"
)

const (
	avx2 level = portable + 1 + iota
	avx512
)

var levelNames = [...]string{portable: "portable", avx2: "avx2", avx512: "avx512"}

const (
	cacheLine = 64
	// copyStride is what the assembly's copy loops move in one iteration.
	copyStride = 128
	// Below these sizes a second call, for the head or the tail, costs more than wider vectors save.
	minAVX512Bytes     = 256
	minVectorCopyBytes = 512
)

// On the Xeons from Skylake to Cooper Lake, which alone have AVX-512 without VBMI, a core's non-temporal stores
// are slower than prefetched ordinary ones, and wide vectors slow down work that waits for memory.
var (
	earlyAVX512   = cpu.X86.HasAVX512F && !cpu.X86.HasAVX512VBMI
	streamingPays = !earlyAVX512
)

func (l level) forMoving() level {
	if earlyAVX512 {
		return min(l, avx2)
	}
	return l
}

func bestLevel() level {
	// Package cpu does not report F16C, but no CPU has AVX2 and FMA without it.
	switch x86 := &cpu.X86; {
	case !x86.HasAVX2 || !x86.HasFMA:
		return portable
	case x86.HasAVX512F && x86.HasAVX512BW && x86.HasAVX512DQ && x86.HasAVX512VL:
		return avx512
	default:
		return avx2
	}
}

func (k *Kernel) run(dsts, srcs []unsafe.Pointer, bytes, divisor int) {
	_, _ = dsts[0], srcs[0] // the assembly reads these unchecked
	switch {
	case k.level == portable:
		k.runPortable(dsts, srcs, bytes, divisor)
	case divisor > 1 && !k.typ.IsFloat():
		k.averageIntegers(dsts, srcs, bytes, divisor)
	case k.level == avx2 || bytes < minAVX512Bytes:
		k.runAVX2(dsts, srcs, 0, bytes, divisor)
	default:
		body := bytes &^ (cacheLine - 1)
		k.runAVX512(dsts, srcs, 0, body, divisor)
		if body < bytes {
			k.runAVX2(dsts, srcs, body, bytes, divisor)
		}
	}
}

func (l level) copy(dst, src unsafe.Pointer, bytes int, kind copyKind) {
	if l == portable || bytes < minVectorCopyBytes {
		copyPortable(dst, src, bytes)
		return
	}
	head := int(-uintptr(dst) % cacheLine)
	body := (bytes - head) &^ (copyStride - 1)
	if head > 0 {
		copyPortable(dst, src, head)
	}
	switch dst, src := unsafe.Add(dst, head), unsafe.Add(src, head); {
	case kind == cached && l == avx2:
		copyLinesAVX2(dst, src, body)
	case kind == cached:
		copyLinesAVX512(dst, src, body)
	case kind == taking && l == avx2:
		takeLinesAVX2(dst, src, body)
	case kind == taking:
		takeLinesAVX512(dst, src, body)
	case l == avx2:
		streamLinesAVX2(dst, src, body)
	default:
		streamLinesAVX512(dst, src, body)
	}
	if done := head + body; done < bytes {
		copyPortable(unsafe.Add(dst, done), unsafe.Add(src, done), bytes-done)
	}
}

func (l level) trade(dst, slot, src unsafe.Pointer, bytes int, kind copyKind) {
	if head := int(-uintptr(dst) % cacheLine); kind == streaming && head > 0 && head < bytes {
		tradePortable(dst, slot, src, head)
		dst, slot, src, bytes = unsafe.Add(dst, head), unsafe.Add(slot, head), unsafe.Add(src, head), bytes-head
	}
	body := bytes &^ (copyStride - 1)
	switch {
	case l == portable || body == 0:
		body = 0
	case kind == cached && l == avx2:
		tradeLinesAVX2(dst, slot, src, body)
	case kind == cached:
		tradeLinesAVX512(dst, slot, src, body)
	case l == avx2:
		streamTradeLinesAVX2(dst, slot, src, body)
	default:
		streamTradeLinesAVX512(dst, slot, src, body)
	}
	if body < bytes {
		tradePortable(unsafe.Add(dst, body), unsafe.Add(slot, body), unsafe.Add(src, body), bytes-body)
	}
}

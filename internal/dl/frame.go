package dl

import (
	"runtime"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
)

// StageBytes is the most that Stage takes.
const StageBytes = 4096

// Frame holds the arguments and results of C calls on the heap, because a goroutine's stack may
// move. Only Pin, CString and CStrings allocate. One goroutine uses a frame at a time.
type Frame struct {
	arguments [16]uintptr
	words     [8]uintptr
	stage     [StageBytes]byte
	aside     [8]uint64
	pinner    runtime.Pinner
}

var frames = sync.Pool{New: func() any { return new(Frame) }}

// Invoke may be set at start by a program with cgo, which calls a function faster than purego does.
var Invoke func(function uintptr, arguments *[16]uintptr) uintptr

// NewFrame takes a frame from a pool.
func NewFrame() *Frame { return frames.Get().(*Frame) }

// Release ends the life of every address that the frame gave out.
func (f *Frame) Release() {
	f.Unpin()
	frames.Put(f)
}

// Unpin ends the life of the addresses from Pin, CString and CStrings, in a frame that is kept.
func (f *Frame) Unpin() { f.pinner.Unpin() }

// Call returns the whole result register: convert it to the function's result type.
func (f *Frame) Call(fn Func, arguments ...uintptr) uintptr {
	// SyscallN makes its slice escape, so passing on the caller's would allocate.
	held := f.arguments[:len(arguments)]
	copy(held, arguments)
	if Invoke != nil {
		return Invoke(fn.Address, &f.arguments)
	}
	result, _, _ := purego.SyscallN(fn.Address, held...)
	return result
}

// In sets one of eight consecutive words and returns its address.
func (f *Frame) In(index int, value uintptr) uintptr {
	f.words[index] = value
	return uintptr(unsafe.Pointer(&f.words[index]))
}

// Out clears a word and returns its address, for a result of up to eight bytes.
func (f *Frame) Out(index int) uintptr { return f.In(index, 0) }

// Word reads what a call left at In or Out.
func (f *Frame) Word(index int) uintptr { return f.words[index] }

// Stage copies the bytes into the frame, over those staged before, and returns their address.
func (f *Frame) Stage(bytes []byte) uintptr {
	copy(f.stage[:len(bytes)], bytes)
	return uintptr(unsafe.Pointer(&f.stage))
}

// StageAside is Stage for up to 64 more bytes, which it keeps in another place.
func (f *Frame) StageAside(bytes []byte) uintptr {
	copy(unsafe.Slice((*byte)(unsafe.Pointer(&f.aside)), unsafe.Sizeof(f.aside))[:len(bytes)], bytes)
	return uintptr(unsafe.Pointer(&f.aside))
}

// Pin lets C read and write the bytes in place.
func (f *Frame) Pin(bytes []byte) uintptr { return pin(f, bytes) }

// CString returns the address of a copy that ends in a zero byte.
func (f *Frame) CString(text string) uintptr { return pin(f, append([]byte(text), 0)) }

// CStrings returns the address of an array of C strings.
func (f *Frame) CStrings(texts []string) uintptr {
	addresses := make([]uintptr, len(texts))
	for i, text := range texts {
		addresses[i] = f.CString(text)
	}
	return pin(f, addresses)
}

func pin[T any](f *Frame, values []T) uintptr {
	if len(values) == 0 {
		return 0
	}
	f.pinner.Pin(&values[0])
	return uintptr(unsafe.Pointer(&values[0]))
}

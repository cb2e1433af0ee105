package reduce_test

import (
	"bytes"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/reduce"
)

// failer is what *testing.T and *rapid.T have in common.
type failer interface {
	Helper()
	Fatalf(format string, args ...any)
}

const (
	guardBytes = 256
	guardValue = 0xa5
)

// guarded is a buffer between two runs of bytes that nothing may change.
type guarded struct {
	all         []byte
	start, size int
}

// newGuarded places a copy of content the given number of bytes past the start of a cache line.
func newGuarded(content []byte, misalignment int) guarded {
	all := bytes.Repeat([]byte{guardValue}, len(content)+2*guardBytes+128)
	start := guardBytes + int(-uintptr(pointer(all))%64) + misalignment
	copy(all[start:], content)
	return guarded{all, start, len(content)}
}

func (g guarded) pointer() unsafe.Pointer { return pointer(g.all[g.start:]) }

func (g guarded) expect(t failer, typ reduce.Type, want []byte) {
	t.Helper()
	before, after := g.all[:g.start], g.all[g.start+g.size:]
	for _, guard := range [][]byte{before, after} {
		if bytes.Count(guard, []byte{guardValue}) != len(guard) {
			t.Fatalf("%v: bytes outside a buffer of %d were written", typ, g.size)
		}
	}
	expectElements(t, typ, g.all[g.start:][:g.size], want)
}

// expectElements reports the first difference, along with the inputs at that place if they are given.
func expectElements(t failer, typ reduce.Type, got, want []byte, inputs ...[]byte) {
	t.Helper()
	if bytes.Equal(got, want) {
		return
	}
	for i, size := 0, typ.Size(); ; i += size {
		if bytes.Equal(got[i:i+size], want[i:i+size]) {
			continue
		}
		var column [][]byte
		for _, input := range inputs {
			column = append(column, input[i:i+size])
		}
		t.Fatalf("%v element %d of %d is %x, want %x (little-endian; inputs %x)",
			typ, i/size, len(want)/size, got[i:i+size], want[i:i+size], column)
	}
}

// fencedPage returns a page whose neighbours fault when touched, which catches stray reads too.
func fencedPage(t *testing.T) []byte {
	t.Helper()
	size := unix.Getpagesize()
	region, err := unix.Mmap(-1, 0, 3*size, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(region) })
	page := region[size : 2*size]
	if err := unix.Mprotect(page, unix.PROT_READ|unix.PROT_WRITE); err != nil {
		t.Fatal(err)
	}
	return page
}

func pointer(buffer []byte) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(buffer)) }

func pointers(buffers ...[]byte) []unsafe.Pointer {
	list := make([]unsafe.Pointer, len(buffers))
	for i, buffer := range buffers {
		list[i] = pointer(buffer)
	}
	return list
}

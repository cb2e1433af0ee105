package emulator

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/device/driver"
)

const (
	alignment = 256
	// guardBytes is a multiple of every page size.
	guardBytes = 64 << 10
	junkBytes  = 2 << 20
	// capacity makes an absurd request fail as it would on a GPU.
	capacity = 32 << 30
)

// junkFile is mapped, copy on write, as fresh memory. So only the pages in use cost anything.
var junkFile = sync.OnceValues(func() (int, error) {
	junk := make([]byte, junkBytes)
	_, _ = rand.NewChaCha8([32]byte{}).Read(junk)
	return memoryFile(junk)
})

// memoryKind says how an allocation is shared and reached. The zero value is Alloc's.
type memoryKind struct {
	segments []int  // of VMM memory, which is shared by descriptors and not by an IPC handle
	refusal  string // why Share refuses it
	private  bool   // other devices can use it only through Map
}

// allocation lies between two guards, as close to the second as its alignment allows.
type allocation struct {
	memoryKind
	device   *device
	id       uintptr
	mappings int  // made by Map
	freed    bool // but still mapped
	mapping  []byte
	memory   []byte
	// slack is the gap before the second guard, and untouched is its first content.
	slack, untouched []byte
}

func roundUp(n, multiple int) int { return (n + multiple - 1) / multiple * multiple }

func address(memory []byte) driver.Ptr { return uintptr(unsafe.Pointer(unsafe.SliceData(memory))) }

func allocate(size int) (*allocation, error) {
	if size <= 0 || size > capacity {
		return nil, fmt.Errorf("out of memory or bad size: %d bytes on an emulated GPU; ask for 1 to %d", size, capacity)
	}
	junk, err := junkFile()
	if err != nil {
		return nil, err
	}
	usable := roundUp(size, unix.Getpagesize())
	mapping, err := unix.Mmap(-1, 0, usable+2*guardBytes, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("reserving %d bytes of emulated memory: %w", size, err)
	}
	body := mapping[guardBytes : guardBytes+usable]
	for offset := 0; offset < usable; offset += junkBytes {
		_, err := unix.MmapPtr(junk, 0, unsafe.Pointer(&body[offset]), uintptr(min(junkBytes, usable-offset)),
			unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_FIXED|unix.MAP_NORESERVE)
		if err != nil {
			return nil, errors.Join(fmt.Errorf("mapping %d bytes of emulated memory: %w", size, err), unix.Munmap(mapping))
		}
	}
	body = body[usable-roundUp(size, alignment):]
	return &allocation{mapping: mapping, memory: body[:size], slack: body[size:], untouched: bytes.Clone(body[size:])}, nil
}

// zero maps fresh pages over whole ones, so that these too cost nothing until they are used.
func zero(memory []byte) {
	page := unix.Getpagesize()
	head := min(len(memory), roundUp(int(address(memory)), page)-int(address(memory)))
	whole := memory[head:][:(len(memory)-head)/page*page]
	clear(memory[:head])
	clear(memory[head+len(whole):])
	if _, err := unix.MmapPtr(-1, 0, unsafe.Pointer(unsafe.SliceData(whole)), uintptr(len(whole)), unix.PROT_READ|unix.PROT_WRITE,
		unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED|unix.MAP_NORESERVE); err != nil { // as when there are none
		clear(whole)
	}
}

// release also reports an overrun that was too short to reach the guard.
func (a *allocation) release() error {
	var overrun error
	if !bytes.Equal(a.slack, a.untouched) {
		overrun = fmt.Errorf("a kernel wrote past the end of the %d bytes at %#x", len(a.memory), address(a.memory))
	}
	return errors.Join(overrun, unix.Munmap(a.mapping))
}

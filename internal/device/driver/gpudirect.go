package driver

import (
	"errors"
	"os"
)

// ErrNoDmaBuf is in ExportDmaBuf's error on a device whose GPUDirect does not offer it.
var ErrNoDmaBuf = errors.New("the GPU's driver exports no dma-buf")

// GPUDirect says how a network adapter can reach a device's memory. With neither way, queues belong in pinned memory.
//
// Nothing has to be flushed before a send. RCCL flushes the HDP only on GPUs before gfx90a, which Shoal refuses.
type GPUDirect struct {
	// DmaBuf says that ExportDmaBuf works, and PeerMemory that a kernel module lets adapters register the device's addresses.
	DmaBuf, PeerMemory bool
	// DmaBufOnRequest says that an adapter may refuse such a dma-buf, or have the memory moved to the host.
	DmaBufOnRequest bool
	// NeedsFlush says that a kernel may not yet see what an adapter has received, until the receiver has flushed it.
	// NeedsFence says that a read alone is no flush of writes with relaxed ordering: an ordered write must come first.
	NeedsFlush, NeedsFence bool
	// OnC2C says that the GPU hangs on its CPU by a coherent link, and not by PCIe.
	OnC2C bool
}

// DmaBuf stands for whole pages of device memory. It is those pages that an adapter registers.
type DmaBuf struct {
	File    *os.File
	Address Ptr
	Bytes   int
	// Offset is where Address lies in the file.
	Offset uint64
}

// WholePages widens a range to the host's pages.
func WholePages(p Ptr, bytes int) (Ptr, int) {
	mask := uintptr(os.Getpagesize() - 1)
	start, end := p&^mask, (p+uintptr(bytes)+mask)&^mask
	return start, int(end - start)
}

// Package driver is what the GPU engine needs from a vendor's runtime. Its comments are the contract.
package driver

import (
	"errors"
	"io/fs"
	"log/slog"
)

// ErrNoGPU is in the error of a machine that shows this process no GPU at all, because it has no runtime
// or no device. A GPU that is there but does not work gives other errors.
var ErrNoGPU = errors.New("no GPU")

// Handles and device addresses have the vendor's own values, so callers may pass in theirs.
type (
	// Ptr is an address that kernels can use.
	Ptr = uintptr
	// Stream is a queue of device work. Zero is the default stream.
	Stream = uintptr
	// Event marks a point on a stream.
	Event uintptr
	// Kernel is an entry point of a loaded module.
	Kernel uintptr
	// Graph is captured work, ready to replay.
	Graph uintptr
)

// UUID identifies a physical device across processes.
type UUID [16]byte

// Info describes a device.
type Info struct {
	Vendor     Vendor
	Name       string
	UUID       UUID
	Target     string // what the compiler builds for, such as sm_90 or gfx942:sramecc+:xnack-
	Processors int    // multiprocessors or compute units
	Threads    int    // per block, for Shoal's kernels
	BusID      string // on PCI, such as 0000:1b:00.0
	// TimeSliced says that the kernels of different processes take turns, instead of running side by side.
	TimeSliced bool
	// FNUZ says that the device's own 8-bit floats are the FNUZ ones. Every device reduces both kinds.
	FNUZ bool
}

// Memory is a kind of memory. Kernels can use all but the first.
type Memory int

// The kinds of memory.
const (
	Ordinary Memory = iota
	Pinned
	OnDevice // managed memory too
)

// Link describes the path from one device to another's memory.
type Link struct {
	// Known is false for a device that is hidden from this process. Reachable is then a guess, which Map settles.
	Known     bool
	Reachable bool
	// WholeLines says that a cache line stored by one warp instruction arrives at once.
	WholeLines bool
}

// Module is one compilation of the kernel source.
type Module struct {
	Files   fs.FS    // the source and its headers, in one folder
	Main    string   // the file to compile
	Defines []string // NAME=VALUE
	Kernels []string // the entry points wanted
}

// Options says where a driver finds its compiler and keeps what it compiles. Empty means the default.
type Options struct {
	Compiler string
	CacheDir string
	// Log, if set, is told where the code of modules came from.
	Log *slog.Logger
}

// Driver is a vendor's runtime.
type Driver interface {
	Vendor() Vendor
	// Count returns the number of visible devices.
	Count() (int, error)
	// Open returns the device's primary context, which other libraries in the process share. Opening
	// an ordinal again gives the same Device. It stays open until the process ends.
	Open(ordinal int) (Device, error)
	// Current returns the ordinal that the vendor's runtime has selected on the calling thread, or 0.
	Current() (int, error)
	// MemoryAt says what kind of memory holds an address. For device memory it may add a span around the address that
	// is all of that kind. It allocates nothing.
	MemoryAt(address uintptr) (Memory, Span)
}

// Span is a range of addresses.
type Span struct{ Start, Bytes uintptr }

// Holds reports whether the address lies in the span.
func (s Span) Holds(address uintptr) bool { return address-s.Start < s.Bytes }

// StreamWaiter is the part of a Device that lets a stream wait without a kernel. A device that is TimeSliced has it.
type StreamWaiter interface {
	// WaitForDoorbell holds up the stream until the pinned 32-bit word is not zero, then clears it. It can be captured.
	WaitForDoorbell(word Ptr, stream Stream) error
}

// QueueSharer is the part of a Device whose streams share a few hardware queues, where one can hold up another.
type QueueSharer interface {
	// NewServiceStream makes an independent stream for work that waits for no peer. It shares no queue with NewStream's.
	NewServiceStream() (Stream, error)
}

// Device may be used from any goroutine: each method binds the context to its thread, and puts back the one that was
// current there, or none. None disturbs the capture of another stream, even one in global mode, on any thread.
// Launch, Record, Follow, Done and CaptureID allocate nothing and take no lock, unless they are captured.
type Device interface {
	Info() Info
	// BindThread locks the goroutine to its thread and makes the context current there, until the same goroutine
	// calls unbind. It is for other libraries that need the context, and makes each call here a little cheaper.
	BindThread() (unbind func(), err error)
	// LinkTo describes the path to a device, which may be this one or one that is not visible here.
	LinkTo(peer UUID) (Link, error)
	// EnablePeer lets kernels use the memory of another device of this process. It is idempotent.
	EnablePeer(peer Device) error

	// Alloc returns uninitialised memory, aligned to 256 bytes, that Share accepts.
	Alloc(bytes int) (Ptr, error)
	// AllocScratch is Alloc for memory that running kernels of several devices poll and write.
	AllocScratch(bytes int) (Ptr, error)
	// AllocMappable is Alloc for memory that peers can unmap without waiting, where the device has such memory.
	// The kernels of every visible device with a path to this one can use it, given EnablePeer.
	AllocMappable(bytes int) (Ptr, error)
	// Free takes the memory of all three. It waits for every running kernel of the device.
	Free(p Ptr) error
	// Allocation returns the allocation that holds p, or an error if p is not device memory.
	Allocation(p Ptr) (base Ptr, bytes int, err error)
	// Pin lets kernels use page-aligned host memory at the returned address, until Unpin.
	Pin(memory []byte) (Ptr, error)
	// Unpin waits for every running kernel of the device.
	Unpin(memory []byte) error

	// Share names a range to other processes, and the caller closes the handle. It returns ErrNotShareable for
	// pools, managed and host memory, VMM memory that was made without descriptors or has more than MaxSegments
	// under the range, another device's memory, and a range that is empty or leaves its allocation. On AMD it
	// refuses all VMM memory.
	Share(p Ptr, bytes int) (Handle, error)
	// Map lets kernels use what this or another process has shared, and may be given the same memory many times. It
	// waits for no kernel, and leaves the handle's files open.
	Map(handle Handle) (Mapping, error)
	// Reaches reports whether kernels can read and write a range of this process's memory, given EnablePeer
	// for the device that holds it. They cannot use another device's pool, or VMM memory without access.
	Reaches(p Ptr, bytes int) bool

	// GPUDirect says how network adapters can reach memory from AllocScratch. It may read files, so keep its answer.
	GPUDirect() GPUDirect
	// ExportDmaBuf takes a range of such memory, whose allocation should be whole pages. The caller closes the file.
	ExportDmaBuf(p Ptr, bytes int) (DmaBuf, error)

	// Upload, Download and Zero are ordered on the stream, and return when they are complete.
	Upload(dst Ptr, src []byte, stream Stream) error
	Download(dst []byte, src Ptr, stream Stream) error
	Zero(dst Ptr, bytes int, stream Stream) error
	// Copy only queues its work.
	Copy(dst, src Ptr, bytes int, stream Stream) error

	// Load compiles the modules side by side, or finds them in the disk cache, and makes their kernels
	// resident, so that no launch loads anything. A module is loaded once per Device and stays.
	// The result is indexed by module, then as Module.Kernels.
	Load(modules []Module, options Options) ([][]Kernel, error)
	// Launch queues a kernel that takes one struct by value. The bytes are copied before it returns.
	Launch(kernel Kernel, blocks, threads int, argument []byte, stream Stream) error

	// NewStream makes a stream. An independent one is not ordered with the default stream.
	NewStream(independent bool) (Stream, error)
	DestroyStream(stream Stream) error
	Synchronize(stream Stream) error

	NewEvent(timed bool) (Event, error)
	DestroyEvent(event Event) error
	Record(event Event, stream Stream) error
	// Follow makes later work on the stream wait for the event's latest Record. On AMD the caller waits instead, if that
	// Record's stream has since begun a capture.
	Follow(stream Stream, event Event) error
	// Done reports whether the event's latest Record has been reached; true if there was none. It
	// does not disturb another thread's capture. On AMD an event that NewEvent did not make must be a timed one.
	Done(event Event) (bool, error)
	// Microseconds returns the time between two timed events that are done.
	Microseconds(from, to Event) (float64, error)

	// CaptureID identifies the capture that the stream is part of; zero if there is none.
	CaptureID(stream Stream) (uint64, error)
	// Capture records the work that queue puts on the stream, and on streams that Follow it.
	Capture(stream Stream, queue func() error) (Graph, error)
	Replay(graph Graph, stream Stream) error
	DestroyGraph(graph Graph) error
}

package kernels

import (
	"sync/atomic"

	"github.com/shoal/shoal/internal/device/driver"
)

// The limits of the kernels that put to, and wait for, ranks across the network.
const (
	// RingSlots is the length of both rings, and RingSlotBytes the most data in one of their slots.
	RingSlots     = 8
	RingSlotBytes = 512 << 10

	RemotePutCapacity  = 16
	RemoteWaitCapacity = 32
)

// The bits of RemotePut.Flags.
const (
	// ReadInPlace asks that an adapter read the source. Without it the data is in the slot.
	ReadInPlace = 1 << iota
	// Confirm keeps the kernel until the data has landed.
	Confirm
)

// A command's turn is its ticket times Phases, plus one of these. The kernel frees a slot that the host has answered.
const (
	SlotFree = iota
	SlotPosted
	SlotAnswered
	SlotRefused
	Phases
)

// RemotePut is a put, a signal or both, or one piece of a put.
type RemotePut struct {
	Src           driver.Ptr `c:"const char*"`
	Offset, Bytes uint64
	Window, Peer  uint32
	// Signal is one more than its counter, or zero.
	Signal, Flags uint32
}

// Command is a slot of the ring from kernels to the host.
type Command struct {
	Turn atomic.Uint64
	Put  RemotePut
	_    [2]uint64
}

// Delivery is a slot of the ring from the host to kernels, whose data belongs in a window.
type Delivery struct{ To, Bytes uint64 }

// Rings is the host memory through which kernels and the relay talk. The data of the slots lies elsewhere.
type Rings struct {
	Commands   [RingSlots]Command
	Deliveries [RingSlots]Delivery
	// The deliveries from Delivered up to Posted have yet to land.
	Posted, Delivered atomic.Uint64
}

// RemoteState is what those kernels keep on the device.
type RemoteState struct {
	Tickets uint64
	// Delivering is a lock. Delivered repeats that of Rings, where it is quicker to read.
	Delivering, Delivered uint64
}

// Remote starts the argument of those kernels.
type Remote struct {
	Comm               `c:"comm"`
	Rings              driver.Ptr `c:"Rings*"`
	State              driver.Ptr `c:"RemoteState*"`
	Outgoing, Incoming driver.Ptr `c:"char*"`
	// Arrived, in host memory, and Taken count signals. Each pair of a peer and a counter has a cell in both.
	Arrived, Taken driver.Ptr `c:"u64*"`
	Count          uint64
}

// RemotePuts is the argument of RemoteKernels.Put.
type RemotePuts struct {
	Remote `c:"all"`
	List   [RemotePutCapacity]RemotePut
}

// RemoteWait is a wait for some signals.
type RemoteWait struct{ Cell, Rank, Count uint32 }

// RemoteWaits is the argument of RemoteKernels.Wait.
type RemoteWaits struct {
	Remote `c:"all"`
	List   [RemoteWaitCapacity]RemoteWait
}

// RemoteKernels each have one block.
type RemoteKernels struct{ Put, Wait, Deliver driver.Kernel }

// RemoteModule is not among Modules, because few communicators need it.
func RemoteModule() driver.Module {
	return driver.Module{Files: source, Main: "remote.cu", Kernels: []string{"remote_puts", "remote_waits", "deliver"}}
}

// LoadRemote is Load for RemoteModule.
func LoadRemote(device driver.Device, options driver.Options) (RemoteKernels, error) {
	loaded, err := device.Load([]driver.Module{RemoteModule()}, options)
	if err != nil {
		return RemoteKernels{}, err
	}
	return RemoteKernels{Put: loaded[0][0], Wait: loaded[0][1], Deliver: loaded[0][2]}, nil
}

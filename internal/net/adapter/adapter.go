// Package adapter is what Shoal needs from a network of RDMA adapters. It has the shape of NCCL's net plugins, and its
// comments are the contract.
//
// A connection goes one way, and carries messages in order between registered memory at its two ends. No method waits
// for the peer, and those that move data allocate nothing and make no call to a GPU's driver.
package adapter

import "fmt"

const (
	// HandleBytes is the length of what a listener gives the rank that is to connect.
	HandleBytes = 128
	// MaxRequests is how many requests a connection takes at once.
	MaxRequests = 32
	// FenceBytes is the length of Memory.Fence.
	FenceBytes = 4
)

// Properties describes one port of an adapter.
type Properties struct {
	Name  string // such as mlx5_0
	Port  int
	BusID string // on PCI; empty if it is not known
	// Link is the kind of fabric, if it is known. Ports of different kinds cannot connect.
	Link string `json:",omitzero"`
	// GBps is the port's rate in one direction, and Latency is in microseconds. Zero is unknown.
	GBps, Latency float64
	// PeerMemory says that Register takes a GPU's address, and DmaBuf that it takes a descriptor for one.
	PeerMemory, DmaBuf bool
	// ForceFlush says that data received in a GPU's memory needs Flush, whatever the GPU.
	ForceFlush bool
}

// Network is one communicator's use of a library. One goroutine at a time may use it and all that it has made.
type Network interface {
	// Name is what NCCL's log and NCCL_NET would call it.
	Name() string
	// Adapters lists the ports that are up and that the settings allow. The methods take an index into it.
	Adapters() []Properties
	// OneThread says that all calls, from opening to Close, must come from one locked thread.
	OneThread() bool
	// Listen waits for one connection. Its handle must reach the peer by other, authenticated means.
	Listen(adapter int) (Listener, Handle, error)
	// Connect returns nil until the peer has accepted. It must then be called again with the same handle, unmoved.
	Connect(adapter int, handle *Handle) (Sender, error)
	// Check returns what has gone wrong with an adapter that is in use, such as a port that went down.
	Check() error
	// Close must come after every connection and listener has been closed.
	Close() error
}

// Sleeper is the part of a Network that can wake a goroutine. Without it, an idle one has to poll.
type Sleeper interface {
	// Arm asks for one call of wake, from any goroutine, at the next completion or event, or when Check may find a
	// fault. Test every request once more before waiting for that, and call Arm again afterwards. Wake must not block,
	// and must be the same every time.
	Arm(wake func()) error
}

// Handle names a listener.
type Handle [HandleBytes]byte

// Listener is the receiving end of a connection that has yet to be made.
type Listener interface {
	// Accept returns nil until the peer has connected.
	Accept() (Receiver, error)
	Close() error
}

// Memory is a range of host memory outside the Go heap, or of a GPU's.
type Memory struct {
	Address  uintptr
	Bytes    int
	OnDevice bool
	// DmaBuf is nil unless a descriptor stands for the GPU's memory. It may be closed once it is registered.
	DmaBuf *DmaBuf
	// Fence is zero, or the address of FenceBytes spare bytes in the range. A flush then writes those and reads them back.
	Fence uintptr
	// Ordered stands in for a Fence where there is no room for one. The adapter then writes without relaxed ordering.
	Ordered bool
}

// DmaBuf is a descriptor, and where the range starts in it.
type DmaBuf struct {
	FD     int
	Offset uint64
}

// Region is memory that has been registered for one connection.
type Region uintptr

// Request is a message under way. Zero is none.
type Request uintptr

// Conn is what both ends of a connection have.
type Conn interface {
	// Register may call a GPU's driver. The region lasts until Deregister or Close.
	Register(memory Memory) (Region, error)
	// Deregister ends a region that no request uses.
	Deregister(region Region) error
	// Test reports whether a request is complete, and how long its message was. A complete request must not be tested again.
	// A connection's requests must be tested in the order in which they were made.
	Test(request Request) (done bool, bytes int, err error)
	// Close abandons the requests that are left. Their memory is not touched afterwards.
	Close() error
}

// Sender is the sending end.
type Sender interface {
	Conn
	// Send returns zero if it must be called again, as when the peer has no receive waiting. A message may be empty.
	// Its memory is free again once its request is complete.
	Send(region Region, address uintptr, bytes int) (Request, error)
}

// Receiver is the receiving end.
type Receiver interface {
	Conn
	// Receive takes the next message, which may be shorter. It returns zero if it must be called again.
	Receive(region Region, address uintptr, bytes int) (Request, error)
	// Flush makes a received message visible to the GPU that holds it. It returns zero if there is nothing to wait for.
	// Its requests are in an order of their own.
	Flush(region Region, address uintptr, bytes int) (Request, error)
}

// Error is a failure of one adapter.
type Error struct {
	Adapter Properties
	Cause   error
	// Advice gives the likely cause, and what to change.
	Advice string
}

func (e *Error) Error() string {
	return fmt.Sprintf("adapter %s:%d: %v; %s", e.Adapter.Name, e.Adapter.Port, e.Cause, e.Advice)
}

func (e *Error) Unwrap() error { return e.Cause }

package net

import (
	"github.com/shoal/shoal/internal/transport"
)

// Link is a transport.Link that can also be read by someone who does not know the plan. It ignores
// a message's protocol.
type Link interface {
	transport.Link
	// Peek returns the next frame, whatever it is, once it is all there. It may be called again before
	// Release, with the same result.
	Peek() (signature uint64, data []byte, ok bool)
}

// DeviceLink is what every Link is when DeviceMemory holds. Its frames are the same as any other's,
// so either end may use host memory instead.
type DeviceLink interface {
	Link
	// SendDevice is Send for data that the link reads later. It stays the link's until Sent counts it.
	SendDevice(m *transport.Message, address uintptr)
	// Sent returns how many of the link's frames, from the first and of either kind, have left their memory.
	Sent() uint64
	// PeekDevice is Peek with the data put at an address that has room for MaxBytes. Until it succeeds,
	// call it with the same address, and neither Peek nor Receive. Release follows as usual.
	PeekDevice(address uintptr) (signature uint64, bytes int, ok bool)
}

// Package frame is the format of messages between hosts, whatever carries them and whatever device made them.
//
// A frame is a header, then the data. The header is little-endian: the signature (8 bytes), the
// data's length (4) and the format's version (4).
package frame

import (
	"encoding/binary"
	"fmt"
	"unsafe"

	"github.com/shoal/shoal/internal/transport"
)

const (
	// Version changes with the format.
	Version = 1
	// HeaderBytes is the length of a header.
	HeaderBytes = 16

	lineBytes = 64
)

// Header describes the data that follows it.
type Header struct {
	Signature uint64
	Bytes     int
}

// Put writes the header at the start of a frame.
func (h Header) Put(frame []byte) {
	binary.LittleEndian.PutUint64(frame, h.Signature)
	binary.LittleEndian.PutUint32(frame[8:], uint32(h.Bytes))
	binary.LittleEndian.PutUint32(frame[12:], Version)
}

// Parse reads the header at the start of a frame whose data may take maxBytes.
func Parse(frame []byte, maxBytes int) (Header, error) {
	bytes, version := binary.LittleEndian.Uint32(frame[8:]), binary.LittleEndian.Uint32(frame[12:])
	switch {
	case version != Version:
		return Header{}, fmt.Errorf("a frame has version %d, not %d; run the same release of Shoal on every host", version, Version)
	case uint64(bytes) > uint64(maxBytes):
		return Header{}, fmt.Errorf("a frame claims %d bytes, but at most %d were agreed; check the network for corruption", bytes, maxBytes)
	}
	return Header{binary.LittleEndian.Uint64(frame), int(bytes)}, nil
}

// ParseMessage is Parse for a backend that keeps boundaries. A message is a whole frame, or else a header
// whose data is the next message.
func ParseMessage(message []byte, maxBytes int) (header Header, whole bool, err error) {
	if len(message) >= HeaderBytes {
		header, err = Parse(message, maxBytes)
	}
	whole = len(message) == HeaderBytes+header.Bytes
	if err == nil && !whole && len(message) != HeaderBytes {
		err = fmt.Errorf("a message of %d bytes is neither a frame nor a header; check the network for corruption", len(message))
	}
	return header, whole, err
}

// Match returns a *transport.SignatureError unless the header announces the message.
func (h Header) Match(m *transport.Message) error {
	switch {
	case h.Signature != m.Signature:
		return &transport.SignatureError{Got: h.Signature, Want: m.Signature}
	case h.Bytes != m.Bytes:
		return &transport.SignatureError{Got: h.Signature + uint64(h.Bytes), Want: m.Signature + uint64(m.Bytes)}
	}
	return nil
}

// SlotBytes returns the memory that holds one frame with its data aligned to a cache line.
func SlotBytes(maxBytes int) int { return lineBytes + (maxBytes+lineBytes)&^(lineBytes-1) }

// Slot returns room for a frame in memory that is divided by SlotBytes.
func Slot(memory []byte, index, maxBytes int) []byte {
	return memory[index*SlotBytes(maxBytes)+lineBytes-HeaderBytes:][:HeaderBytes+maxBytes]
}

// Data returns where the data of a slot's frame starts.
func Data(slot []byte) unsafe.Pointer { return unsafe.Pointer(&slot[HeaderBytes]) }

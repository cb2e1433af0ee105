package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"iter"
	"net"
)

// MaxRanks bounds every rank number and every list of ranks on the wire.
const MaxRanks = 1 << 16

// ErrMalformed means that a peer sent something that no rank would send.
var ErrMalformed = errors.New("malformed message")

const headerSize = 5

// Frame returns a message ready to write: its kind, the length of its body, and the body.
func Frame(kind byte, body []byte) []byte {
	return AppendFrame(make([]byte, 0, headerSize+len(body)), kind, body)
}

// AppendFrame is Frame in the caller's memory.
func AppendFrame(to []byte, kind byte, body []byte) []byte {
	return append(binary.BigEndian.AppendUint32(append(to, kind), uint32(len(body))), body...)
}

// ReadFrame reads exactly one frame, whose body may have up to limit bytes.
func ReadFrame(r io.Reader, limit int) (kind byte, body []byte, err error) {
	return new(FrameReader).Read(r, limit)
}

// FrameReader reads frames into memory that it reuses.
type FrameReader struct {
	header [headerSize]byte
	body   []byte
}

// Read is ReadFrame with a body that is valid until the next Read.
func (f *FrameReader) Read(r io.Reader, limit int) (kind byte, body []byte, err error) {
	if _, err := io.ReadFull(r, f.header[:]); err != nil {
		return 0, nil, err
	}
	length := int(binary.BigEndian.Uint32(f.header[1:]))
	if length > limit {
		return 0, nil, fmt.Errorf("%w: %d bytes where at most %d may come", ErrMalformed, length, limit)
	}
	if f.body == nil || length > len(f.body) {
		f.body = make([]byte, length)
	}
	if _, err := io.ReadFull(r, f.body[:length]); err != nil {
		return 0, nil, err
	}
	return f.header[0], f.body[:length], nil
}

// StopReading ends conn's stream after what has already arrived. A deadline would throw that away.
func StopReading(conn net.Conn) {
	if conn, ok := conn.(interface{ CloseRead() error }); ok {
		_ = conn.CloseRead()
	}
}

// Encoder builds the body of a frame.
type Encoder []byte

// Uint appends a number.
func (e *Encoder) Uint(n uint64) { *e = binary.AppendUvarint(*e, n) }

// Int appends a number that is not negative.
func (e *Encoder) Int(n int) { e.Uint(uint64(n)) }

// Bool appends a flag.
func (e *Encoder) Bool(b bool) {
	if b {
		e.Uint(1)
	} else {
		e.Uint(0)
	}
}

// Text appends a string of any bytes.
func (e *Encoder) Text(s string) {
	e.Int(len(s))
	*e = append(*e, s...)
}

// Bytes appends what Text would.
func (e *Encoder) Bytes(b []byte) {
	e.Int(len(b))
	*e = append(*e, b...)
}

// Ranks appends an ascending list as runs, so that a long stretch of ranks takes a few bytes.
func (e *Encoder) Ranks(ranks []int) {
	end := 0
	for first, count := range Runs(ranks) {
		e.Int(count)
		e.Int(first - end)
		end = first + count
	}
	e.Int(0)
}

// Runs yields the first rank and the length of each stretch of consecutive ranks.
func Runs(ranks []int) iter.Seq2[int, int] {
	return func(yield func(first, count int) bool) {
		for rest := ranks; len(rest) > 0; {
			count := 1
			for count < len(rest) && rest[count] == rest[0]+count {
				count++
			}
			if !yield(rest[0], count) {
				return
			}
			rest = rest[count:]
		}
	}
}

// Decoder reads what an Encoder built. After a fault it returns zero values, so check Err once at the end.
type Decoder struct {
	rest   []byte
	failed bool
}

// NewDecoder returns a decoder of body.
func NewDecoder(body []byte) *Decoder { return &Decoder{rest: body} }

// Uint reads a number.
func (d *Decoder) Uint() uint64 {
	n, width := binary.Uvarint(d.rest)
	if width <= 0 {
		d.fail()
		return 0
	}
	d.rest = d.rest[width:]
	return n
}

// Int reads a number from 0 to most.
func (d *Decoder) Int(most int) int {
	n := d.Uint()
	if most < 0 || n > uint64(most) {
		d.fail()
		return 0
	}
	return int(n)
}

// Count reads the length of a list. It cannot exceed the bytes that are left, so it is safe to allocate by.
func (d *Decoder) Count() int {
	n := d.Int(len(d.rest))
	if n > len(d.rest) {
		d.fail()
		return 0
	}
	return n
}

// Bool reads a flag.
func (d *Decoder) Bool() bool { return d.Int(1) == 1 }

// Text reads a string.
func (d *Decoder) Text() string { return string(d.Bytes()) }

// Bytes is Text without the copy.
func (d *Decoder) Bytes() []byte {
	n := d.Count()
	b := d.rest[:n:n]
	d.rest = d.rest[n:]
	return b
}

// Ranks reads an ascending list of ranks below size.
func (d *Decoder) Ranks(size int) (ranks []int) {
	for end := 0; ; {
		count := d.Int(size - end)
		if count == 0 {
			return ranks
		}
		first := end + d.Int(size-end-count)
		for end = first; end < first+count; end++ {
			ranks = append(ranks, end)
		}
	}
}

// More reports whether anything is left to read.
func (d *Decoder) More() bool { return len(d.rest) > 0 }

// Err returns ErrMalformed if any read failed.
func (d *Decoder) Err() error {
	if d.failed {
		return ErrMalformed
	}
	return nil
}

func (d *Decoder) fail() { d.rest, d.failed = nil, true }

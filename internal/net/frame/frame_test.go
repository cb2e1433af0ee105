package frame

import (
	"bytes"
	"slices"
	"strings"
	"testing"
)

const testMaxBytes = 64

func encode(signature uint64, data []byte) []byte {
	header := make([]byte, HeaderBytes)
	Header{signature, len(data)}.Put(header)
	return append(header, data...)
}

func TestTheFormatIsFixed(t *testing.T) {
	whole := encode(0x0807060504030201, []byte("abc"))
	if want := "\x01\x02\x03\x04\x05\x06\x07\x08\x03\x00\x00\x00\x01\x00\x00\x00abc"; string(whole) != want {
		t.Errorf("got %q, want %q", whole, want)
	}
	whole[12]++
	if _, err := Parse(whole, testMaxBytes); err == nil || !strings.Contains(err.Error(), "version 2") {
		t.Errorf("another version gave %v", err)
	}
}

// decode reads a stream in parts whose lengths, and whether to divert, the choices decide.
func decode(stream, choices []byte) (frames []byte) {
	d, turn := NewDecoder(make([]byte, HeaderBytes+testMaxBytes)), 0
	choose := func() int { turn++; return int(choices[turn%len(choices)]) }
	read := func(room []byte) int {
		n := copy(room[:min(len(room), 1+choose())], stream)
		stream = stream[n:]
		return n
	}
	for {
		header, ok, err := d.Header()
		switch {
		case err != nil, len(stream) == 0 && (!ok || d.Missing() > 0):
			return frames
		case ok && choose()%3 == 0:
			data := make([]byte, header.Bytes)
			for room := d.Divert(data); len(room) > 0; room = d.Divert(data) {
				if len(stream) == 0 {
					return frames
				}
				d.Diverted(read(room))
			}
			frames = append(frames, encode(header.Signature, data)...)
			d.Release()
		case ok && d.Missing() == 0:
			frames = append(frames, encode(header.Signature, d.Data())...)
			d.Release()
		default:
			d.Filled(read(d.Room(choose())))
		}
	}
}

// However a stream is cut, the decoder gives the well-formed frames at its start and nothing else.
func FuzzDecoder(f *testing.F) {
	f.Add(slices.Concat(encode(1, nil), encode(2, []byte("data")), encode(3, make([]byte, testMaxBytes)), encode(4, nil)), []byte{200, 3, 0, 17})
	f.Add(encode(1, make([]byte, testMaxBytes+1)), []byte{255})
	f.Fuzz(func(t *testing.T, stream, choices []byte) {
		_, _, _ = ParseMessage(stream, testMaxBytes)
		valid := 0
		for len(stream)-valid >= HeaderBytes {
			header, err := Parse(stream[valid:], testMaxBytes)
			if err != nil || valid+HeaderBytes+header.Bytes > len(stream) {
				break
			}
			valid += HeaderBytes + header.Bytes
		}
		if got := decode(stream, slices.Concat(choices, []byte{1})); !bytes.Equal(got, stream[:valid]) {
			t.Errorf("got %x, want %x", got, stream[:valid])
		}
	})
}

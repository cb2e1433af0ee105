package wire

import (
	"bytes"
	"errors"
	"io"
	"net"
	"slices"
	"testing"
)

// tap records what is written to a connection, after letting alter change it.
type tap struct {
	net.Conn
	alter   func([]byte)
	written bytes.Buffer
}

func (t *tap) Write(p []byte) (int, error) {
	p = bytes.Clone(p)
	if t.alter != nil && t.written.Len() == 0 {
		t.alter(p)
	}
	t.written.Write(p)
	return t.Conn.Write(p)
}

func shake(dialer, listener *tap, dialerKey, listenerKey Key) (dialerErr, listenerErr error) {
	dialer.Conn, listener.Conn = net.Pipe()
	done := make(chan error)
	go func() {
		defer func() { _ = listener.Close() }()
		done <- Admit(listener, listenerKey)
	}()
	dialerErr = Introduce(dialer, dialerKey)
	_ = dialer.Close()
	return dialerErr, <-done
}

// playback is a peer that says fixed bytes.
func playback(said []byte) io.ReadWriter {
	return struct {
		io.Reader
		io.Writer
	}{bytes.NewReader(said), io.Discard}
}

var key = NewKey("job", "secret")

func TestHandshake(t *testing.T) {
	for other, want := range map[Key]error{
		key: nil, NewKey("job", "guess"): ErrSecret, NewKey("job", ""): ErrSecret,
		NewKey("other", "secret"): ErrStranger, key.Derive("1"): ErrStranger,
	} {
		if a, b := shake(&tap{}, &tap{}, other, key); !errors.Is(a, want) || !errors.Is(b, want) {
			t.Errorf("got %v and %v, want %v", a, b, want)
		}
	}
}

func TestBothSidesLearnOfAnotherVersion(t *testing.T) {
	newer := func(greeting []byte) { greeting[nameAt-1]++ }
	a, b := shake(&tap{alter: newer}, &tap{alter: newer}, key, key)
	for _, err := range []error{a, b} {
		if version := (*VersionError)(nil); !errors.As(err, &version) || version.Theirs != Version+1 {
			t.Errorf("got %v", err)
		}
	}
}

func TestARecordingProvesNothing(t *testing.T) {
	var dialer, listener tap
	if a, b := shake(&dialer, &listener, key, key); a != nil || b != nil {
		t.Fatal(a, b)
	}
	for _, said := range [][]byte{dialer.written.Bytes(), listener.written.Bytes()} {
		if a, b := Introduce(playback(said), key), Admit(playback(said), key); !errors.Is(a, ErrSecret) || !errors.Is(b, ErrSecret) {
			t.Errorf("got %v and %v", a, b)
		}
	}
}

func FuzzHandshake(f *testing.F) {
	f.Add(append(newGreeting(key.name), make([]byte, 32)...))
	f.Fuzz(func(t *testing.T, said []byte) {
		if Admit(playback(said), key) == nil || Introduce(playback(said), key) == nil {
			t.Error("a peer without the secret was believed")
		}
	})
}

func FuzzFrames(f *testing.F) {
	f.Add(Frame(1, []byte("\x03abc\x01")))
	f.Add([]byte("\x01\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, data []byte) {
		kind, body, err := ReadFrame(bytes.NewReader(data), 100)
		if err == nil && (len(body) > 100 || !bytes.HasPrefix(data, Frame(kind, body))) {
			t.Errorf("read %d %q", kind, body)
		}
		d := NewDecoder(data)
		if text, count, n := d.Text(), d.Count(), d.Int(7); len(text)+count > len(data) || n < 0 || n > 7 {
			t.Errorf("decoded %q, %d, %d", text, count, n)
		}
	})
}

func TestRanksTravelAsRuns(t *testing.T) {
	for _, ranks := range [][]int{nil, {0}, {9}, {0, 1, 2, 5, 8, 9}} {
		var e Encoder
		e.Ranks(ranks)
		if d := NewDecoder(e); !slices.Equal(d.Ranks(10), ranks) || d.Err() != nil || d.More() || len(e) > 7 {
			t.Errorf("%v became %v", ranks, e)
		}
		if d := NewDecoder(e); slices.Contains(d.Ranks(9), 9) || slices.Contains(ranks, 9) && d.Err() == nil {
			t.Errorf("%v passed for ranks below 9", ranks)
		}
	}
}

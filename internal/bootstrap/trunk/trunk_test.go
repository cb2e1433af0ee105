package trunk

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// pair returns the two ends of a trunk, of which only the first runs, and what the second accepts.
func pair(t *testing.T) (near, far *Trunk, accepted chan *Stream) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	var conns [2]net.Conn
	for i, fd := range fds {
		file := os.NewFile(uintptr(fd), "")
		if conns[i], err = net.FileConn(file); errors.Join(err, file.Close()) != nil {
			t.Fatal(err)
		}
	}
	accepted = make(chan *Stream, 8)
	near, far = New(conns[0], nil), New(conns[1], func(s *Stream) { accepted <- s })
	run(t, near)
	return near, far, accepted
}

func run(t *testing.T, trunk *Trunk) {
	var running sync.WaitGroup
	running.Go(trunk.Run)
	t.Cleanup(func() {
		trunk.Close()
		running.Wait()
	})
}

func wantAll(t *testing.T, s *Stream, want []byte) {
	t.Helper()
	if got, err := io.ReadAll(s); err != nil || !bytes.Equal(got, want) {
		t.Errorf("got %d of %d bytes: %v", len(got), len(want), err)
	}
}

func TestStreamsAreApartAndTheLastClosesTheTrunk(t *testing.T) {
	near, far, accepted := pair(t)
	run(t, far)
	first, second, long := near.Open(), near.Open(), bytes.Repeat([]byte("abc"), 100_000)
	_, _ = first.Write(long)
	_, _ = second.Write([]byte("short"))
	_ = first.Close()
	wantAll(t, <-accepted, long)
	_, _ = second.Write([]byte(" too"))
	_ = second.Close()
	wantAll(t, <-accepted, []byte("short too"))
	if near.Open() != nil {
		t.Error("the trunk is still open")
	}
}

func TestCloseReadKeepsWhatHasArrivedAndSparesOtherStreams(t *testing.T) {
	near, far, _ := pair(t)
	streams := []*Stream{near.Open(), near.Open()}
	_, _ = streams[0].Write([]byte("goodbye"))
	stopped, spared := far.newStream(1), far.newStream(2)
	_ = stopped.CloseRead()
	run(t, far)
	wantAll(t, stopped, []byte("goodbye"))
	_, _ = streams[1].Write([]byte("still here"))
	_ = streams[1].CloseWrite()
	wantAll(t, spared, []byte("still here"))
}

func TestAPeerThatDoesNotReadHoldsAWriteOnlyUntilItsDeadline(t *testing.T) {
	near, far, _ := pair(t)
	defer far.Close()
	s := near.Open()
	_ = s.SetDeadline(time.Now().Add(10 * time.Millisecond))
	if _, err := s.Write(make([]byte, 16<<20)); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}

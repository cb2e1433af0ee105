package socket

import (
	"context"
	"crypto/rand"
	"log/slog"
	"net"
	"os"
	"runtime"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/bootstrap/wire"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func listen(t *testing.T, endpoint Endpoint) net.Listener {
	listener, err := endpoint.Listen()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func serve(t *testing.T, key wire.Key, listener net.Listener) {
	s := Server{
		Listeners: []net.Listener{listener}, Key: key, Log: slog.New(slog.DiscardHandler),
		Handle: func(_ context.Context, conn net.Conn) { _ = conn.Close() },
	}
	s.Start()
	t.Cleanup(s.Close)
}

func TestDialPassesOverWrongEndpoints(t *testing.T) {
	key := wire.NewKey("job", "secret")
	absent, silent, foreign, right := Local(rand.Text()), Local(rand.Text()), Local(rand.Text()), Local(rand.Text())
	listen(t, silent)
	serve(t, wire.NewKey("other", "secret"), listen(t, foreign))
	serve(t, key, listen(t, right))

	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
	defer cancel()
	conn, err := Dial(ctx, key, []Endpoint{absent, silent, foreign, right})
	if err != nil {
		t.Fatal(err)
	}
	_ = conn.Close()
	if _, err := Dial(ctx, key, []Endpoint{absent, foreign}); !Refused(err) {
		t.Errorf("got %v, want a refusal", err)
	}
	ctx, cancel = context.WithTimeout(ctx, 20*time.Millisecond)
	defer cancel()
	if _, err := Dial(ctx, key, []Endpoint{silent}); err == nil || Refused(err) {
		t.Errorf("got %v from a listener that is only slow", err)
	}
}

func TestOtherUsersAreTurnedAway(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can act as another user")
	}
	key, endpoint := wire.NewKey("job", ""), Local(rand.Text())
	serve(t, key, listen(t, endpoint))
	done := make(chan struct{})
	go func() {
		defer close(done)
		// The raw call changes only this thread, which ends with the goroutine.
		runtime.LockOSThread()
		const nobody, unchanged = 65534, ^uintptr(0)
		if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, unchanged, nobody, unchanged); errno != 0 {
			t.Error(errno)
			return
		}
		conn, err := net.Dial(endpoint.Network, endpoint.Address)
		_, _, _ = unix.RawSyscall(unix.SYS_SETRESUID, unchanged, 0, unchanged)
		if err != nil {
			t.Error(err)
			return
		}
		defer func() { _ = conn.Close() }()
		if wire.Introduce(conn, key) == nil {
			t.Error("another user was admitted")
		}
	}()
	<-done
}

func TestThousandsThatWaitTryNoMoreOftenThanOneThousand(t *testing.T) {
	rate := func(dialers int) float64 {
		return float64(dialers) / dialer{among: dialers}.pause(time.Minute).Seconds()
	}
	if rate(16384) > 1.01*rate(1000) {
		t.Errorf("16,384 try %.0f times a second, and 1,000 try %.0f times", rate(16384), rate(1000))
	}
	if pause := (dialer{among: 16384}).pause(0); pause > time.Millisecond {
		t.Errorf("the first pause is %v", pause)
	}
}

func TestDialForOutlastsAFullQueue(t *testing.T) {
	t.Parallel()
	key, listener := wire.NewKey("job", ""), listen(t, Endpoint{Network: "tcp", Address: "127.0.0.1:0"})
	if err := Control(listener.(*net.TCPListener), func(fd int) error { return unix.Listen(fd, 0) }); err != nil {
		t.Fatal(err)
	}
	filler, err := net.Dial("tcp", listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	_ = filler.Close()
	dialled := make(chan error)
	go func() {
		conn, err := DialFor(t.Context(), key, []Endpoint{{Network: "tcp", Address: listener.Addr().String()}}, time.Minute)
		if err == nil {
			err = conn.Close()
		}
		dialled <- err
	}()
	time.Sleep(connectTime + connectTime/10)
	serve(t, key, listener)
	if err := <-dialled; err != nil {
		t.Error(err)
	}
}

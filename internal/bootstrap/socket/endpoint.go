// Package socket makes authenticated connections, over abstract Unix sockets and TCP.
package socket

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// Endpoint is a place to listen or dial, in the terms of package net.
type Endpoint struct{ Network, Address string }

// Local returns the abstract Unix socket of that name for this user. It leaves nothing on disk.
func Local(name string) Endpoint {
	return Endpoint{"unix", fmt.Sprintf("@shoal-%x", wire.DigestOf(strconv.Itoa(os.Geteuid()), name))}
}

func (e Endpoint) String() string { return e.Address }

// Listen opens the endpoint.
func (e Endpoint) Listen() (net.Listener, error) {
	// Ranks ping each other, and TCP's keep-alives would overrule SHOAL_PEER_TIMEOUT.
	options := net.ListenConfig{KeepAlive: -1}
	options.SetMultipathTCP(false)
	listener, err := options.Listen(context.Background(), e.Network, e.Address)
	return listener, Explain(err)
}

// CloseAll closes listeners.
func CloseAll(listeners []net.Listener) {
	for _, listener := range listeners {
		_ = listener.Close()
	}
}

// Explain adds the remedy to an error that comes from running out of descriptors.
func Explain(err error) error {
	if OutOfDescriptors(err) {
		return fmt.Errorf("%w: raise the limit with ulimit -n", err)
	}
	return err
}

// OutOfDescriptors reports whether err comes from a limit on open files.
func OutOfDescriptors(err error) bool {
	return errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE)
}

// Control calls use with the descriptor of a socket or file, and leaves its blocking mode alone.
func Control(conn syscall.Conn, use func(fd int) error) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var useErr error
	if err := raw.Control(func(fd uintptr) { useErr = use(int(fd)) }); err != nil {
		return err
	}
	return useErr
}

// CheckUser refuses another user's Unix socket: abstract names have no permissions.
func CheckUser(conn net.Conn) error {
	local, ok := conn.(*net.UnixConn)
	if !ok {
		return nil
	}
	return Control(local, func(fd int) error {
		peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		if err == nil && int(peer.Uid) != os.Geteuid() {
			return fmt.Errorf("%w, run by user %d", wire.ErrStranger, peer.Uid)
		}
		return err
	})
}

// Introduce proves a key on a connection that this process has made, and closes that unless it succeeds.
func Introduce(ctx context.Context, conn net.Conn, key wire.Key) error {
	return handshake(ctx, conn, func() error { return wire.Introduce(conn, key) })
}

// handshake closes conn unless it succeeds.
func handshake(ctx context.Context, conn net.Conn, prove func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	err := CheckUser(conn)
	if err == nil {
		err = prove()
	}
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		_ = conn.Close()
	}
	return err
}

// Incompatible reports whether a handshake reached the right job but with the wrong version or secret.
func Incompatible(err error) bool {
	var version *wire.VersionError
	return errors.Is(err, wire.ErrSecret) || errors.As(err, &version)
}

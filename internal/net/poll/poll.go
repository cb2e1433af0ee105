// Package poll watches descriptors for a rank that is asleep or outside the library.
//
// A descriptor is watched only from Arm until its next event. So while a rank polls its sockets
// itself, their traffic wakes no other thread.
package poll

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// The events that Arm takes. Errors and hang-ups count as either.
const (
	Readable = unix.EPOLLIN
	Writable = unix.EPOLLOUT
)

// Poller calls a descriptor's handler when it is ready, and then rings its doorbell.
type Poller struct {
	Doorbell
	epoll int
	// file puts the epoll set in the Go runtime's own, so that waiting holds no thread.
	file    *os.File
	running sync.WaitGroup

	mu       sync.Mutex
	handlers map[int]func()
	closed   bool
}

// New returns a poller, which holds a descriptor only while it has one to watch.
func New() *Poller { return &Poller{epoll: -1, handlers: map[int]func(){}} }

func (p *Poller) start() error {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return Explain("create an epoll set", err)
	}
	if err := unix.SetNonblock(epoll, true); err != nil {
		return errors.Join(err, unix.Close(epoll))
	}
	file := os.NewFile(uintptr(epoll), "epoll")
	raw, err := file.SyscallConn()
	if err != nil {
		return errors.Join(err, file.Close())
	}
	p.epoll, p.file = epoll, file
	p.running.Go(func() { _ = raw.Read(p.dispatch) }) // until the file is closed
	return nil
}

// Add registers a descriptor, unarmed. Handlers may be called for no reason.
func (p *Poller) Add(fd int, handler func()) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return os.ErrClosed
	}
	if p.file == nil {
		if err := p.start(); err != nil {
			return err
		}
	}
	p.handlers[fd] = handler
	return Explain("watch a descriptor", p.control(unix.EPOLL_CTL_ADD, fd, 0))
}

// Remove undoes Add, before the descriptor is closed. A handler that is already due may still be called.
func (p *Poller) Remove(fd int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed || p.handlers[fd] == nil {
		return
	}
	_ = p.control(unix.EPOLL_CTL_DEL, fd, 0) // as in Arm
	if delete(p.handlers, fd); len(p.handlers) == 0 {
		// Closing waits for a running handler, which may need a lock of the caller's.
		file := p.file
		p.file = nil
		p.running.Go(func() { _ = file.Close() })
	}
}

// Arm asks for one call of the handler, as soon as the descriptor has any of the events.
func (p *Poller) Arm(fd int, events uint32) {
	_ = p.control(unix.EPOLL_CTL_MOD, fd, events) // it fails only for a descriptor that Add did not take
}

// Close returns when no handler runs. It leaves the descriptors open.
func (p *Poller) Close() (err error) {
	p.mu.Lock()
	p.closed = true
	if p.mu.Unlock(); p.file != nil {
		err = p.file.Close()
	}
	p.running.Wait()
	p.Interrupt()
	return err
}

func (p *Poller) control(operation, fd int, events uint32) error {
	return unix.EpollCtl(p.epoll, operation, fd, &unix.EpollEvent{Events: events | unix.EPOLLONESHOT, Fd: int32(fd)})
}

func (p *Poller) dispatch(epoll uintptr) (done bool) {
	var events [32]unix.EpollEvent
	for {
		ready, err := unix.EpollWait(int(epoll), events[:], 0)
		if ready <= 0 && !errors.Is(err, unix.EINTR) {
			return false
		}
		for _, event := range events[:max(ready, 0)] {
			p.mu.Lock()
			handler := p.handlers[int(event.Fd)]
			if p.mu.Unlock(); handler != nil {
				handler()
			}
		}
		p.Interrupt()
	}
}

// Explain describes the failure of a call that needs a descriptor, or returns nil.
func Explain(action string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, unix.EMFILE), errors.Is(err, unix.ENFILE):
		return fmt.Errorf("cannot %s: %w; close unused communicators or raise ulimit -n", action, err)
	}
	return fmt.Errorf("cannot %s: %w", action, err)
}

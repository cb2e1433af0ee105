package hybrid

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/net/poll"
)

// A process has one eventfd for all its communicators, and one copy of each neighbour's. A ring wakes whichever of its
// ranks sleep, and one that has no news goes back to sleep.

// bellService gives a neighbour the eventfd, and a name that tells it from the process's earlier ones.
const bellService = bootstrap.Service[struct{}, string](24)

// bell is an eventfd, of this process or of another.
type bell struct {
	name  string
	fd    int
	users int
	// file is set for the process's own. Only that is in the Go runtime's poller, or a ring would wake every process.
	file      *os.File
	listening sync.WaitGroup
}

var bells = struct {
	sync.Mutex
	own    *bell
	byName map[string]*bell
}{byName: map[string]*bell{}}

// sleepers are the doorbells that a ring of the process's eventfd rings.
var sleepers struct {
	sync.Mutex
	all []*poll.Doorbell
}

var one = binary.NativeEndian.AppendUint64(nil, 1)

// ring ignores errors: an eventfd that is full needs no more.
func (b *bell) ring() { _, _ = unix.Write(b.fd, one) }

func (b *bell) listen() {
	for count := make([]byte, len(one)); ; {
		if _, err := b.file.Read(count); err != nil {
			return
		}
		sleepers.Lock()
		for _, doorbell := range sleepers.all {
			doorbell.Interrupt()
		}
		sleepers.Unlock()
	}
}

// Bells is one rank's share of the eventfds.
type Bells struct {
	group   *bootstrap.Group
	failure error
	held    []*bell
	sleeper *poll.Doorbell
}

// OfferBell lets the rank's neighbours fetch its process's eventfd. All ranks must have called it before any calls New,
// which reports its error.
func OfferBell(group *bootstrap.Group) *Bells {
	b := &Bells{group: group}
	own, failure := useOwnBell()
	if b.failure = failure; failure == nil {
		b.held = append(b.held, own)
	}
	bellService.Serve(group, func(context.Context, int, struct{}, []*os.File) (string, []*os.File, error) {
		if failure != nil {
			return "", nil, failure
		}
		return own.name, []*os.File{own.file}, nil
	})
	return b
}

func useOwnBell() (*bell, error) {
	bells.Lock()
	defer bells.Unlock()
	if bells.own == nil {
		fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
		if err != nil {
			return nil, poll.Explain("create an eventfd", err)
		}
		own := &bell{name: rand.Text(), fd: fd, file: os.NewFile(uintptr(fd), "eventfd")}
		own.listening.Go(own.listen)
		bells.own, bells.byName[own.name] = own, own
	}
	bells.own.users++
	return bells.own, nil
}

// fetch returns the bell of a neighbour's process.
func (b *Bells) fetch(ctx context.Context, rank int) (*bell, error) {
	name, files, err := bellService.Call(ctx, b.group, rank, struct{}{}, nil)
	for _, file := range files {
		defer func() { _ = file.Close() }() // nothing was written through it
	}
	if err != nil {
		return nil, err
	}
	bells.Lock()
	defer bells.Unlock()
	if bells.byName[name] == nil {
		if len(files) == 0 {
			return nil, errors.New("a neighbour has sent no eventfd; run the same release on every rank")
		}
		fd, err := unix.FcntlInt(files[0].Fd(), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			return nil, poll.Explain("keep an eventfd", err)
		}
		bells.byName[name] = &bell{name: name, fd: fd}
	}
	theirs := bells.byName[name]
	theirs.users++
	b.held = append(b.held, theirs)
	return theirs, nil
}

func (b *Bells) wake(sleeper *poll.Doorbell) {
	sleepers.Lock()
	defer sleepers.Unlock()
	b.sleeper, sleepers.all = sleeper, append(sleepers.all, sleeper)
}

// Close follows that of the group and of the transport. It takes a nil receiver.
func (b *Bells) Close() (err error) {
	if b == nil {
		return nil
	}
	sleepers.Lock()
	sleepers.all = slices.DeleteFunc(sleepers.all, func(d *poll.Doorbell) bool { return d == b.sleeper })
	sleepers.Unlock()
	bells.Lock()
	defer bells.Unlock()
	for _, held := range b.held {
		if held.users--; held.users > 0 {
			continue
		}
		if delete(bells.byName, held.name); held.file == nil {
			err = errors.Join(err, unix.Close(held.fd))
		} else {
			bells.own, err = nil, errors.Join(err, held.file.Close())
			held.listening.Wait()
		}
	}
	b.held = nil
	return err
}

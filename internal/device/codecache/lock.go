package codecache

import (
	"errors"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// The holder of a lock touches its file at every beat, however long it compiles. Others take a holder that has been
	// still for lockPatience to be frozen, and compile for themselves.
	lockBeat     = time.Second
	lockPatience = time.Minute
	lockPoll     = 5 * time.Millisecond
)

// lock claims the compilation of a key. It fails where the folder or its file system allows no locks.
func lock(folder string, key Key, wait bool) (unlock func(), err error) {
	if err := os.MkdirAll(folder, 0o755); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(filepath.Join(folder, key.String()+".lock"), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err := acquire(file, wait); err != nil {
		_ = file.Close()
		return nil, err
	}
	done := make(chan struct{})
	go beat(file, done)
	return func() {
		done <- struct{}{}
		// Whoever still waits on the removed file finds the entry next.
		_ = os.Remove(file.Name())
		_ = file.Close()
	}, nil
}

func acquire(file *os.File, wait bool) error {
	var touched time.Time
	for seen := time.Now(); time.Since(seen) < lockPatience; time.Sleep(lockPoll) {
		if err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB); !errors.Is(err, unix.EWOULDBLOCK) {
			return err
		}
		if !wait {
			return ErrBusy
		}
		if info, err := file.Stat(); err == nil && !info.ModTime().Equal(touched) {
			touched, seen = info.ModTime(), time.Now()
		}
	}
	return nil
}

func beat(file *os.File, done <-chan struct{}) {
	for {
		select {
		case <-done:
			return
		case <-time.After(lockBeat):
			_ = unix.Futimes(int(file.Fd()), nil)
		}
	}
}

// Package userkey keeps other users out of a job that has no secret of its own. Ranks on different machines
// prove that they can read the same private file.
package userkey

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	fileName = ".shoal.key"
	shortest = 16
	longest  = 4096
	nobody   = 65534 // owns what NFS cannot map to a user
)

// load returns the key in the user's home, which it makes if there is none.
func load() (path, key string, err error) {
	home := os.Getenv("HOME")
	if home == "" {
		account, err := user.Current()
		if err != nil || account.HomeDir == "" {
			return "", "", errors.New("there is no home for a key file: set HOME to a folder that all hosts share")
		}
		home = account.HomeDir
	}
	path = filepath.Join(home, fileName)
	if key, err = read(path); !errors.Is(err, fs.ErrNotExist) {
		return path, key, err
	}
	// Whoever won the race, the file now has the key. NFS may even report a link that it made as failed.
	failure := create(path)
	if key, err = read(path); errors.Is(err, fs.ErrNotExist) {
		err = fmt.Errorf("cannot make the key file %s (%w): set HOME to a writable folder that all hosts share", path, cmp.Or(failure, err))
	}
	return path, key, err
}

// create never replaces a file, and never shows one that is not complete.
func create(path string) error {
	draft, err := os.CreateTemp(filepath.Dir(path), fileName+".*")
	if err != nil {
		return errors.Unwrap(err) // the draft's name would only confuse
	}
	defer func() { _ = os.Remove(draft.Name()) }()
	_, err = fmt.Fprintln(draft, rand.Text()+rand.Text())
	if err := cmp.Or(err, draft.Sync(), draft.Close()); err != nil {
		return err
	}
	if err := unix.Link(draft.Name(), path); err == nil || errors.Is(err, fs.ErrExist) {
		return nil
	}
	// NFS has only links, and some other file systems only this.
	return unix.Renameat2(unix.AT_FDCWD, draft.Name(), unix.AT_FDCWD, path, unix.RENAME_NOREPLACE)
}

func read(path string) (string, error) {
	unreadable := func(err error) (string, error) {
		return "", fmt.Errorf("cannot read the key file (%w): set HOME to a folder of your own that all hosts share", err)
	}
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0) // a pipe would block
	if err != nil {
		return unreadable(err)
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return unreadable(err)
	}
	switch owner := int(info.Sys().(*syscall.Stat_t).Uid); {
	case !info.Mode().IsRegular() || info.Size() > longest:
		return "", fmt.Errorf("the key file %s is not a plain file of at most %d bytes: remove it to get a new one", path, longest)
	case owner != os.Geteuid() && owner != 0 && owner != nobody:
		return "", fmt.Errorf("the key file %s belongs to user %d: set HOME to a folder of your own", path, owner)
	case info.Mode().Perm()&0o077 != 0:
		return "", fmt.Errorf("the key file is open to other users: run chmod 600 %s", path)
	}
	text, err := io.ReadAll(io.LimitReader(file, longest))
	if err != nil {
		return unreadable(err)
	}
	key := strings.TrimSpace(strings.TrimPrefix(string(text), "\ufeff"))
	if len(key) < shortest {
		return "", fmt.Errorf("the key file %s has fewer than %d characters: remove it to get a new one", path, shortest)
	}
	return key, nil
}

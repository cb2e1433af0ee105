// Package codecache keeps compiled kernels on disk. The cache only saves time: when it is damaged
// or cannot be written, the kernels are compiled again.
package codecache

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// format is part of every key. Change it with the layout of an entry.
	format = "shoal-kernels-1"
	// lockPatience bounds the wait for another process's compilation, since that process may be frozen.
	lockPatience = time.Minute
	lockPoll     = 5 * time.Millisecond
)

// Entry is the result of a compilation.
type Entry struct {
	Code []byte
	Log  string
	// Generation is the compiler's major version. A runtime cannot load a later generation's code.
	Generation int
}

// Cache is a folder of entries that many processes may share.
type Cache struct {
	// Dir is the folder. Empty means shoal/kernels in the user's cache folder.
	Dir string
	// MaxGeneration, unless zero, makes entries of later generations count as missing.
	MaxGeneration int
}

// Get returns the key's entry. If there is none, one of the callers that want it compiles it while
// the others wait.
func (c Cache) Get(key Key, compile func() (Entry, error)) (Entry, error) {
	if c.Dir == "" {
		root, err := os.UserCacheDir()
		if err != nil {
			return compile()
		}
		c.Dir = filepath.Join(root, "shoal", "kernels")
	}
	path := filepath.Join(c.Dir, key.String())
	if entry, found := c.read(path); found {
		return entry, nil
	}
	if os.MkdirAll(c.Dir, 0o700) != nil {
		return compile()
	}
	defer lock(path + ".lock")()
	if entry, found := c.read(path); found {
		return entry, nil
	}
	entry, err := compile()
	if err == nil {
		write(path, entry)
	}
	return entry, err
}

// An entry's file is a digest of the rest, the generation, the log's length, the log and the code.
const headerBytes = sha256.Size + 4 + 4

func (c Cache) read(path string) (Entry, bool) {
	data, err := os.ReadFile(path)
	if err != nil || len(data) < headerBytes {
		return Entry{}, false
	}
	body := data[sha256.Size:]
	if digest := sha256.Sum256(body); !bytes.HasPrefix(data, digest[:]) {
		return Entry{}, false
	}
	generation := int(binary.LittleEndian.Uint32(body))
	codeStart := headerBytes + int(binary.LittleEndian.Uint32(body[4:]))
	if codeStart > len(data) || c.MaxGeneration != 0 && generation > c.MaxGeneration {
		return Entry{}, false
	}
	// The copy is aligned, as loaders of ELF images expect.
	code := bytes.Clone(data[codeStart:])
	return Entry{Code: code, Log: string(data[headerBytes:codeStart]), Generation: generation}, true
}

func write(path string, entry Entry) {
	body := binary.LittleEndian.AppendUint32(nil, uint32(entry.Generation))
	body = binary.LittleEndian.AppendUint32(body, uint32(len(entry.Log)))
	body = append(append(body, entry.Log...), entry.Code...)
	digest := sha256.Sum256(body)

	file, err := os.CreateTemp(filepath.Dir(path), "partial-")
	if err != nil {
		return
	}
	_, err = file.Write(append(digest[:], body...))
	if errors.Join(err, file.Close()) != nil || os.Rename(file.Name(), path) != nil {
		_ = os.Remove(file.Name())
	}
}

// lock gives up silently where the folder or its file system allows no locks.
func lock(path string) (unlock func()) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return func() {}
	}
	for start := time.Now(); time.Since(start) < lockPatience; time.Sleep(lockPoll) {
		if err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB); !errors.Is(err, unix.EWOULDBLOCK) {
			break
		}
	}
	return func() {
		// Whoever still waits on the removed file finds the entry next.
		_ = os.Remove(path)
		_ = file.Close()
	}
}

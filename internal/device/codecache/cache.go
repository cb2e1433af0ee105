// Package codecache keeps compiled kernels on disk: those that a release carries, and those compiled on this machine.
// It only saves time: when a file is damaged or cannot be written, the kernels are compiled again.
package codecache

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// ErrBusy says that another process is compiling the entry.
var ErrBusy = errors.New("another process is compiling")

// Cache finds and keeps entries in folders that many processes may share. Each of those has a subfolder for each target
// and generation, such as sm_90-v13, with a file for each key.
type Cache struct {
	// Dir is where new entries go. Empty means shoal/kernels in the user's cache folder. If it cannot be written, they go
	// to a private folder among the temporary files, so that a host's ranks still compile once between them.
	Dir string
	// Carried, unless empty, is one more folder to read.
	Carried string
	// Target is the GPU that the entries are for. Those without one, the emulator's, lie in no subfolder.
	Target string
	// MaxGeneration, unless zero, makes entries of later generations count as missing.
	MaxGeneration int
	// Refused lists the files whose code the driver would not load, which count as missing too.
	Refused []Digest
}

// Find returns the key's entry from the first folder that has one, and there that of the latest generation.
func (c Cache) Find(key Key) (Entry, bool) {
	for _, root := range []string{c.dir(), c.Carried, spare(false)} {
		for _, folder := range c.subfolders(root) {
			entry, err := readEntry(filepath.Join(folder, key.String()), key)
			if err == nil && (c.MaxGeneration == 0 || entry.Generation <= c.MaxGeneration) && !slices.Contains(c.Refused, entry.Digest) {
				return entry, true
			}
		}
	}
	return Entry{}, false
}

// Get returns the key's entry. If there is none, one of the callers that want it compiles it while the others wait.
func (c Cache) Get(key Key, compile func() (Entry, error)) (Entry, error) {
	return c.get(key, compile, true)
}

// Try is Get for a caller that has other work: instead of waiting, it returns ErrBusy.
func (c Cache) Try(key Key, compile func() (Entry, error)) (Entry, error) {
	return c.get(key, compile, false)
}

func (c Cache) get(key Key, compile func() (Entry, error), wait bool) (Entry, error) {
	if entry, found := c.Find(key); found {
		return entry, nil
	}
	unlock, err := lock(c.dir(), key, wait)
	if err != nil && !errors.Is(err, ErrBusy) {
		unlock, err = lock(spare(true), key, wait)
	}
	if errors.Is(err, ErrBusy) {
		return Entry{}, err
	} else if err == nil {
		defer unlock()
	}
	if entry, found := c.Find(key); found {
		return entry, nil
	}
	entry, err := compile()
	if err == nil && c.Put(key, entry) != nil {
		_ = writeEntry(c.subfolder(spare(true), entry.Generation), key, entry)
	}
	return entry, err
}

// Has reports whether Dir itself holds a whole entry of one generation.
func (c Cache) Has(key Key, generation int) bool {
	_, err := readEntry(filepath.Join(c.subfolder(c.dir(), generation), key.String()), key)
	return err == nil
}

// Put writes an entry to Dir.
func (c Cache) Put(key Key, entry Entry) error {
	return writeEntry(c.subfolder(c.dir(), entry.Generation), key, entry)
}

// dir returns "" for a user who has no cache folder.
func (c Cache) dir() string {
	if root, err := os.UserCacheDir(); c.Dir == "" && err == nil {
		return filepath.Join(root, "shoal", "kernels")
	}
	return c.Dir
}

func (c Cache) subfolder(root string, generation int) string {
	if root == "" || c.Target == "" {
		return root
	}
	return filepath.Join(root, fmt.Sprint(c.Target, "-v", generation))
}

// subfolders returns those of the target, latest generation first.
func (c Cache) subfolders(root string) (folders []string) {
	if root == "" {
		return nil
	} else if c.Target == "" {
		return []string{root}
	}
	var generations []int
	files, _ := os.ReadDir(root)
	for _, file := range files {
		number, ours := strings.CutPrefix(file.Name(), c.Target+"-v")
		if generation, err := strconv.Atoi(number); ours && err == nil {
			generations = append(generations, generation)
		}
	}
	slices.Sort(generations)
	for _, generation := range slices.Backward(generations) {
		folders = append(folders, c.subfolder(root, generation))
	}
	return folders
}

package codecache

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io/fs"
	"path"

	"github.com/shoal/shoal/internal/device/driver"
)

// Key names one compilation.
type Key [sha256.Size]byte

func (k Key) String() string { return hex.EncodeToString(k[:]) }

// File is a source file, named as #include names it.
type File struct {
	Name string
	Text []byte
}

// Source is everything that a compiler is given.
type Source struct {
	Main    File
	Headers []File
	Flags   []string
}

// Read collects a module's files, and adds its defines to the flags.
func Read(module driver.Module, flags ...string) (Source, error) {
	if module.Files == nil {
		return Source{}, fmt.Errorf("kernel module %q has no files", module.Main)
	}
	folder, main := path.Dir(module.Main), path.Base(module.Main)
	entries, err := fs.ReadDir(module.Files, folder)
	if err != nil {
		return Source{}, fmt.Errorf("reading the kernel source: %w", err)
	}
	var source Source
	for _, entry := range entries {
		if entry.IsDir() {
			continue
		}
		text, err := fs.ReadFile(module.Files, path.Join(folder, entry.Name()))
		if err != nil {
			return Source{}, fmt.Errorf("reading the kernel source: %w", err)
		}
		if file := (File{Name: entry.Name(), Text: text}); file.Name == main {
			source.Main = file
		} else {
			source.Headers = append(source.Headers, file)
		}
	}
	if source.Main.Name == "" {
		return Source{}, fmt.Errorf("kernel source %q: %w", module.Main, fs.ErrNotExist)
	}
	source.Flags = append(source.Flags, flags...)
	for _, define := range module.Defines {
		source.Flags = append(source.Flags, "-D"+define)
	}
	return source, nil
}

// Files returns the main file, then the headers.
func (s Source) Files() []File { return append([]File{s.Main}, s.Headers...) }

// Key covers the files and the flags. It leaves out the compiler's version, so that a cache hit
// needs no compiler.
func (s Source) Key() Key {
	digest := sha256.New()
	_, _ = fmt.Fprintf(digest, "%s %q\n", format, s.Flags)
	for _, file := range s.Files() {
		_, _ = fmt.Fprintf(digest, "%q %d\n%s", file.Name, len(file.Text), file.Text)
	}
	return Key(digest.Sum(nil))
}

package cdna

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"

	"github.com/shoal/shoal/internal/device/codecache"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/memory"
)

// Coverage counts a function's instructions, and those that have run. A vector instruction needs an active lane for that.
type Coverage struct{ Ran, Instructions int }

// Coverage returns that of each of a module's functions, its kernels among them.
func (l *Loader) Coverage(source driver.Module) (map[string]Coverage, error) {
	m, err := l.load(source)
	if err != nil {
		return nil, err
	}
	all := map[string]Coverage{}
	for _, f := range m.functions {
		all[f.name] = Coverage{bytes.Count(m.ran[f.first:f.end], []byte{1}), f.end - f.first}
	}
	return all, nil
}

// newMarks returns a byte for each instruction of a module.
func (l *Loader) newMarks(key codecache.Key, instructions int) (marks []byte, err error) {
	if l.CoverageDir == "" {
		return make([]byte, instructions), nil
	}
	file, err := os.OpenFile(filepath.Join(l.CoverageDir, key.String()), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err = file.Truncate(int64(instructions)); err == nil {
		marks, err = memory.MapShared(file, instructions)
	}
	return marks, errors.Join(err, file.Close())
}

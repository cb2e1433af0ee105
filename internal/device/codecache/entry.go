package codecache

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
)

// format is part of every key. Change it with the layout of an entry.
const format = "shoal-kernels-2"

// Entry is the result of a compilation.
type Entry struct {
	Code []byte
	Log  string
	// Generation is the compiler's major version. A runtime cannot load a later generation's code.
	Generation int
	// File and Digest say where the entry was found. They are empty for one that has just been compiled.
	File   string
	Digest Digest
}

// Digest covers an entry and its key, so that a file is of no use under another key's name.
type Digest [sha256.Size]byte

// An entry's file is its digest, the generation, the log's length, the log and the code.
const headerBytes = sha256.Size + 4 + 4

var errDamaged = errors.New("the file is damaged")

func digest(key Key, body []byte) Digest {
	hash := sha256.New()
	_, _ = hash.Write(key[:])
	_, _ = hash.Write(body)
	return Digest(hash.Sum(nil))
}

func readEntry(path string, key Key) (Entry, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return Entry{}, err
	}
	if len(data) < headerBytes || Digest(data) != digest(key, data[sha256.Size:]) {
		return Entry{}, errDamaged
	}
	body := data[sha256.Size:]
	codeStart := headerBytes + int(binary.LittleEndian.Uint32(body[4:]))
	if codeStart > len(data) {
		return Entry{}, errDamaged
	}
	return Entry{
		Code:       bytes.Clone(data[codeStart:]), // the copy is aligned, as loaders of ELF images expect
		Log:        string(data[headerBytes:codeStart]),
		Generation: int(binary.LittleEndian.Uint32(body)),
		File:       path,
		Digest:     Digest(data),
	}, nil
}

// writeEntry lets every user read the file, since an image is seldom run by the user who built it.
func writeEntry(folder string, key Key, entry Entry) error {
	body := binary.LittleEndian.AppendUint32(nil, uint32(entry.Generation))
	body = binary.LittleEndian.AppendUint32(body, uint32(len(entry.Log)))
	body = append(append(body, entry.Log...), entry.Code...)
	sum := digest(key, body)

	if err := os.MkdirAll(folder, 0o755); err != nil {
		return err
	}
	file, err := os.CreateTemp(folder, "partial-")
	if err != nil {
		return err
	}
	_ = file.Chmod(0o644) // some file systems have no modes
	_, err = file.Write(append(sum[:], body...))
	if err = errors.Join(err, file.Close()); err == nil {
		err = os.Rename(file.Name(), filepath.Join(folder, key.String()))
	}
	if err != nil {
		_ = os.Remove(file.Name())
	}
	return err
}

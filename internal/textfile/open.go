package textfile

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"syscall"
	"time"
)

// writerPatience lets a script start a named pipe's reader just before its writer.
const writerPatience = time.Second

// ErrTooLarge is wrapped by the refusal of a file that is read whole.
var ErrTooLarge = errors.New("it is larger than the limit")

// A File is open for reading.
type File struct {
	io.Reader
	file *os.File
	mode fs.FileMode
}

// Open opens a file, pipe or device. Unlike os.Open, it gives up on a named pipe that has no writer.
func Open(path string) (*File, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	f := &File{Reader: file, file: file}
	if err := f.check(); err != nil {
		f.Close()
		return nil, Errorf(path, 0, "%w", err)
	}
	return f, nil
}

func (f *File) check() error {
	info, err := f.file.Stat()
	if err != nil {
		return err
	}
	switch f.mode = info.Mode(); f.mode.Type() {
	case fs.ModeDir:
		return errors.New("it is a directory: name a file")
	case fs.ModeNamedPipe:
		return f.awaitWriter()
	}
	return nil
}

// awaitWriter relies on a pipe reading as ended only while it has no writer. A slow writer is waited for.
func (f *File) awaitWriter() error {
	buffered := bufio.NewReader(f.file)
	f.Reader = buffered
	for start := time.Now(); time.Since(start) < writerPatience; time.Sleep(writerPatience / 100) {
		if _, err := buffered.Peek(1); !errors.Is(err, io.EOF) {
			return err
		}
	}
	return errors.New("nothing writes to this pipe: start its writer first, or name a file")
}

// Close reports nothing, because nothing was written.
func (f *File) Close() { _ = f.file.Close() }

// ReadAll reads to the end, unless that lies beyond limit bytes. The caller names the source in an error.
func ReadAll(source io.Reader, limit int) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(source, int64(limit)+1))
	if len(data) > limit {
		return nil, fmt.Errorf("%w of %s: check that it is the right file, or shorten it", ErrTooLarge, FormatSize(limit))
	}
	return data, err
}

// ReadBytes returns a file of at most limit bytes as it is stored.
func ReadBytes(path string, limit int) ([]byte, error) {
	file, err := Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := ReadAll(file, limit)
	if err != nil {
		return nil, Errorf(path, 0, "%w", err)
	}
	return data, nil
}

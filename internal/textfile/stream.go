package textfile

import (
	"bufio"
	"bytes"
	"errors"
	"io/fs"
	"strings"

	"golang.org/x/term"
	"golang.org/x/text/transform"
)

const (
	// MaxLineBytes is the limit of a line that Stream reads, with its end.
	MaxLineBytes = 4 << 20
	// maxKeptBytes is more than any name in a log has.
	maxKeptBytes = 128
)

// Stream gives take each decoded line of a file of any length, without its end, and with its number counted from 1.
// It stops at take's first error, and returns that.
func Stream(path string, take func(number int, line string) error) error {
	file, err := Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	if file.mode&fs.ModeDevice != 0 && !term.IsTerminal(int(file.file.Fd())) { // such as /dev/urandom, whose lines never run out
		return Errorf(path, 0, "it is a device: name a file or a pipe")
	}
	blocks, number := bufio.NewScanner(transform.NewReader(file, decoder())), 0
	blocks.Buffer(nil, MaxLineBytes)
	blocks.Split(wholeLines)
	for blocks.Scan() {
		for line := range strings.Lines(lineEnds.Replace(blocks.Text())) {
			number++
			if err := take(number, strings.TrimSuffix(line, "\n")); err != nil {
				return err
			}
		}
	}
	if err := blocks.Err(); errors.Is(err, bufio.ErrTooLong) {
		return Errorf(path, number+1, "this line is longer than the limit of %s: check that it is the right file, or delete the line",
			FormatSize(MaxLineBytes))
	} else if err != nil {
		return Errorf(path, 0, "%w", err)
	}
	return nil
}

// wholeLines splits after the last line end. It holds back a final \r, which a \n may yet follow.
func wholeLines(data []byte, atEOF bool) (advance int, block []byte, _ error) {
	certain := bytes.TrimRight(data, "\r")
	switch {
	case atEOF && len(data) > 0:
		advance = len(data)
	case bytes.IndexByte(certain, '\n') >= 0 || bytes.IndexByte(certain, '\r') >= 0: // far quicker on a long line
		advance = bytes.LastIndexAny(certain, "\r\n") + 1
	default:
		return 0, nil, nil
	}
	return advance, data[:advance], nil
}

// Keep copies the start of a part of a streamed line. Holding the part itself would hold all that was read with it.
func Keep(part string) string {
	return strings.Clone(part[:min(len(part), maxKeptBytes)])
}

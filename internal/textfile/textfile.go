// Package textfile reads text as people and their tools save it, within a limit, and says where it is wrong.
package textfile

import (
	"fmt"
	"iter"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Read returns the decoded text of a file of at most limit bytes.
func Read(path string, limit int) (string, error) {
	data, err := ReadBytes(path, limit)
	return Decode(data), err
}

func decoder() transform.Transformer { return unicode.BOMOverride(unicode.UTF8.NewDecoder()) }

var lineEnds = strings.NewReplacer("\r\r\n", "\n", "\r\n", "\n", "\r", "\n", "\ufeff", "")

// Decode turns UTF-8, or UTF-16 with a byte order mark, into text whose lines end in \n.
// Bytes that are neither become U+FFFD.
func Decode(data []byte) string {
	text, _, _ := transform.Bytes(decoder(), data) // these decoders never fail
	return lineEnds.Replace(string(text))
}

// Lines yields each line of decoded text that is not blank, trimmed, with its number counted from 1.
func Lines(text string) iter.Seq2[int, string] {
	return func(yield func(int, string) bool) {
		number := 0
		for line := range strings.Lines(text) {
			number++
			if line = strings.TrimSpace(line); line != "" && !yield(number, line) {
				return
			}
		}
	}
}

// Errorf returns an error that starts with "path:line: ", or with "path: " if line is 0.
func Errorf(path string, line int, format string, args ...any) error {
	if line > 0 {
		path = fmt.Sprintf("%s:%d", path, line)
	}
	return fmt.Errorf("%s: %w", path, fmt.Errorf(format, args...))
}

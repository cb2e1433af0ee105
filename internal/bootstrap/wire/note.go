package wire

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode"
)

// A note is what processes that have proved nothing tell each other, to explain why they cannot join.
const (
	noteFrame   = 'n'
	longestNote = 16 << 10
)

// WriteNote sends a value as a note.
func WriteNote(w io.Writer, value any) error {
	body, err := json.Marshal(value)
	if err == nil {
		_, err = w.Write(Frame(noteFrame, body))
	}
	return err
}

// ReadNote receives what WriteNote sent. Pass any text from it through Printable.
func ReadNote(r io.Reader, value any) error {
	kind, body, err := ReadFrame(r, longestNote)
	if err == nil && (kind != noteFrame || json.Unmarshal(body, value) != nil) {
		return ErrMalformed
	}
	return err
}

// Printable keeps a stranger's text from forging lines in a log or steering a terminal.
func Printable(text string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return ' '
		}
		return r
	}, text)
}

// OtherUser explains that a peer runs as another user than this process.
func OtherUser(who string, user int) string {
	return fmt.Sprintf("%s runs as another user, %d, than this process, %d: run every rank as one user, and give every job its own port",
		who, user, os.Geteuid())
}

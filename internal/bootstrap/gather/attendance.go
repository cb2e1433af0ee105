package gather

import (
	"bytes"

	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// Seated reports whether a rank has taken its seat, even if it has left since.
func (t *Table) Seated(rank int) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	_, seated := t.seated[rank]
	return seated
}

// Outcome returns the number of seats of a table that has ended, and the error that its ranks got.
func (t *Table) Outcome() (size int, _ error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	_, body, _ := wire.ReadFrame(bytes.NewReader(t.fault.frame()), MaxMessage)
	return t.first.Size, decodeFault(body, t.first.Size)
}

package test

import (
	"bytes"
	"errors"
	"testing"

	"github.com/shoal/shoal"
)

// A root may be many small calls ahead, with longer ones between them, and each must still arrive whole.
func TestARootRunsAhead(t *testing.T) {
	const calls, unanswered = 400, 48
	content := func(call int) []byte {
		lengths := []int{1, 41, 2048, 2049, 40 << 10}
		if call < unanswered {
			lengths = lengths[:3]
		}
		return bytes.Repeat([]byte{byte(call)}, lengths[call%len(lengths)])
	}
	ahead := make(chan struct{})
	newWorld(t, onHost, 3).each(t, func(m *member) (err error) {
		if m.Rank() != 0 {
			<-ahead
		}
		for call := range calls {
			if m.Rank() == 0 && call == unanswered {
				close(ahead)
			}
			want := content(call)
			got := make([]byte, len(want))
			failure := m.Broadcast(background, shoal.Slice(got), shoal.Slice(want), 0, shoal.WithAlgorithm(shoal.DDAFlat))
			err = errors.Join(err, failure, sameBytes(got, want))
		}
		return err
	})
}

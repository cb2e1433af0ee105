package test

import (
	"bytes"
	"errors"
	"testing"

	"github.com/shoal/shoal"
)

// A root may be many small calls ahead, with longer ones between them, and each must still arrive whole.
func TestARootRunsAhead(t *testing.T) {
	const calls, unanswered, unansweredMedium = 400, 48, 15
	content := func(call int) []byte {
		lengths := []int{1, 33, 2048, 2049, 16 << 10, 16<<10 + 1, 40 << 10}
		if call < unansweredMedium {
			lengths = lengths[:5]
		} else if call < unanswered {
			lengths = lengths[:3]
		}
		return bytes.Repeat([]byte{byte(call)}, lengths[call%len(lengths)])
	}
	for size := 2; size <= 3; size++ { // through a link, and through a multicast queue
		rootRunsAhead(t, size, calls, unanswered, content)
	}
}

func rootRunsAhead(t *testing.T, size, calls, unanswered int, content func(call int) []byte) {
	ahead := make(chan struct{})
	newWorld(t, onHost, size).each(t, func(m *member) (err error) {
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

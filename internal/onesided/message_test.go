package onesided

import (
	"math"
	"math/big"
	"testing"

	"pgregory.net/rapid"

	"github.com/shoal/shoal/internal/call"
)

func TestOnlyAPieceThatFitsIsAdmitted(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		near := func(label string, edges ...int64) int64 {
			return rapid.SampledFrom(edges).Draw(t, label) + rapid.Int64Range(-1, 1).Draw(t, "beside")
		}
		window := &exposure{Exposure: Exposure{Bytes: int(near("window", 1, 100, PieceBytes, 1<<40))}}
		m := message{Window: 1, Flags: apart, Bytes: near("bytes", 0, 100, PieceBytes, math.MaxInt64), Counter: int32(near("counter", 0, NoCounter, call.Counters))}
		m.Offset = near("offset", 0, int64(window.Bytes)-m.Bytes, math.MaxInt64)
		end := new(big.Int).Add(big.NewInt(m.Offset), big.NewInt(m.Bytes))
		fits := m.Offset >= 0 && m.Bytes > 0 && m.Bytes <= PieceBytes && end.Cmp(big.NewInt(int64(window.Bytes))) <= 0
		counts := m.Counter == NoCounter || m.Counter >= 0 && m.Counter < call.Counters
		if err := m.check(messageRoom, window, 1); (err == nil) != (fits && counts) {
			t.Fatalf("%+v for a window of %d bytes gives %v", m, window.Bytes, err)
		}
	})
}

func TestAPieceMustMatchItsFrameAndAWindowThatWasOpened(t *testing.T) {
	m := message{Window: 2, Bytes: 100, Counter: NoCounter}
	if err := m.check(messageRoom+100, nil, 2); err != nil {
		t.Errorf("a piece for a closed window is to be dropped, but gives %v", err)
	}
	if m.check(messageRoom+99, nil, 2) == nil || m.check(messageRoom+100, nil, 1) == nil {
		t.Error("a short frame, or a window that does not exist yet, was admitted")
	}
}

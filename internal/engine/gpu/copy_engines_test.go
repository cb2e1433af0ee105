package gpu

import "testing"

func TestPiecesCoverTheirCopy(t *testing.T) {
	const to, from = 1 << 40, 2 << 40
	for _, c := range []struct {
		bytes, pieces int
		cut           bool
	}{{1, 1, true}, {8<<20 - 1, 1, true}, {8<<20 + 1, 2, true}, {1<<32 + 5, mostPieces, true}, {64 << 20, 1, false}} {
		var e Engine
		e.addPart(to, from, c.bytes, c.cut)
		copies, done := &e.oneSided.copies, 0
		for i, bytes := range copies.Bytes {
			if int(copies.To[i]) != to+done || int(copies.From[i]) != from+done || bytes <= 0 {
				t.Errorf("%+v: piece %d of %+v is out of place", c, i, copies)
			}
			done += bytes
		}
		if done != c.bytes || len(copies.Bytes) != c.pieces {
			t.Errorf("%+v gave the pieces %v", c, copies.Bytes)
		}
	}
}

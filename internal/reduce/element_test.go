package reduce_test

import (
	"encoding/binary"
	"math"
	"testing"
	"unsafe"

	"github.com/shoal/shoal/internal/oracle"
	"github.com/shoal/shoal/internal/reduce"
)

func TestEncodeAndDecodeKnownValues(t *testing.T) {
	for _, c := range []struct {
		typ     reduce.Type
		value   float64
		code    uint64
		decoded float64
	}{
		{reduce.Int8, -3.9, 0xfd, -3},
		{reduce.Uint8, 257, 1, 1},
		{reduce.Int32, -2, 0xfffffffe, -2},
		{reduce.Uint32, 1 << 31, 1 << 31, 1 << 31},
		{reduce.Int64, -1, math.MaxUint64, -1},
		{reduce.Uint64, 1 << 63, 1 << 63, 1 << 63},
		{reduce.Float32, 1.5, 0x3fc00000, 1.5},
		{reduce.Float64, -2, 0xc000000000000000, -2},
		{reduce.Float16, 0x1p-24, 1, 0x1p-24},
		{reduce.Float16, 1e300, 0x7c00, math.Inf(1)},
		{reduce.Float16, 1 + 0x1p-11 + 0x1p-40, 0x3c01, 1 + 0x1p-10}, // a tie if first rounded to float32
		{reduce.BFloat16, 1 + 0x3p-8 - 0x1p-40, 0x3f81, 1 + 0x1p-7},
		{reduce.BFloat16, 1e300, 0x7f80, math.Inf(1)},
		{reduce.BFloat16, 1e-300, 0, 0},
		{reduce.Float8E4M3, 1000, 0x7e, 448},
		{reduce.Float8E4M3, 0x1p-9, 1, 0x1p-9},
		{reduce.Float8E4M3FNUZ, 1000, 0x7f, 240},
		{reduce.Float8E4M3FNUZ, 0x1p-10, 1, 0x1p-10},
		{reduce.Float8E4M3FNUZ, -0x1p-12, 0, 0},
		{reduce.Float8E5M2FNUZ, math.Inf(-1), 0xff, -57344},
		{reduce.Float8E5M2FNUZ, 0x1p-17, 1, 0x1p-17},
		{reduce.Float8E5M2, math.Inf(-1), 0xfb, -57344},
	} {
		var element [8]byte
		reduce.Encode(c.typ, unsafe.Pointer(&element), c.value)
		if got := binary.LittleEndian.Uint64(element[:]); got != c.code {
			t.Errorf("Encode(%v, %v) = %#x, want %#x", c.typ, c.value, got, c.code)
		}
		if got := reduce.Decode(c.typ, unsafe.Pointer(&element)); got != c.decoded {
			t.Errorf("Decode(%v, %#x) = %v, want %v", c.typ, c.code, got, c.decoded)
		}
	}
}

func TestEncodeUndoesDecode(t *testing.T) {
	for _, typ := range smallFloats {
		every := codes(typ, func(i int) int { return i })
		got := make([]byte, len(every))
		for i := 0; i < len(every); i += typ.Size() {
			reduce.Encode(typ, pointer(got[i:]), reduce.Decode(typ, pointer(every[i:])))
		}
		expectElements(t, typ, got, oracle.Reduce(typ, reduce.Sum, [][]byte{every}), every)
	}
}

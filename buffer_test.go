package shoal

import (
	"testing"

	"github.com/shoal/shoal/internal/comm"
)

func TestSliceKnowsEveryElement(t *testing.T) {
	type weight float32
	got := []Buffer{
		Slice([]int8{}), Slice([]uint8{}), Slice([]uint16{}), Slice([]int32{}), Slice([]uint32{}), Slice([]int64{}),
		Slice([]uint64{}), Slice([]int{}), Slice([]uint{}), Slice([]float32{}), Slice([]float64{}), Slice([]weight{}),
	}
	const bits16 = Type(comm.Bits16)
	for i, want := range []Type{Int8, Uint8, bits16, Int32, Uint32, Int64, Uint64, Int64, Uint64, Float32, Float64, Float32} {
		if got[i].Type() != want {
			t.Errorf("slice %d holds %v, want %v", i, got[i].Type(), want)
		}
	}
}

package quant

import (
	"cmp"
	"encoding/binary"
	"math"
	"os"
	"os/exec"
	"testing"
	"unsafe"

	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/reduce"
)

// tablesScript prints the E4M3 code of every bfloat16, then the float32 of every code.
const tablesScript = `
import sys, numpy as np, ml_dtypes as ml
sys.stdout.buffer.write(np.arange(65536, dtype=np.uint16).view(ml.bfloat16).astype(ml.float8_e4m3fn).tobytes())
sys.stdout.buffer.write(np.arange(256, dtype=np.uint8).view(ml.float8_e4m3fn).astype("<f4").tobytes())
`

func TestFP8AgreesWithMLDtypes(t *testing.T) {
	python := os.Getenv("SHOAL_TEST_ML_DTYPES")
	tables, err := exec.CommandContext(t.Context(), cmp.Or(python, "python3"), "-c", tablesScript).Output()
	if err != nil && python == "" {
		t.Skip("needs ml_dtypes in python3, or in the Python that SHOAL_TEST_ML_DTYPES names")
	}
	if err != nil || len(tables) != 1<<16+4*256 {
		t.Fatalf("got %d bytes, %v", len(tables), err)
	}
	codes := tables[:1<<16]
	valueOf := func(code uint8) uint32 { return binary.LittleEndian.Uint32(tables[1<<16+4*int(code):]) }

	// Beside 256 the scale is one, so blocks show the bare conversions, for all that scaling can give them.
	var inputs []uint16
	for bits, want := range codes {
		x := math.Float32frombits(uint32(bits) << 16)
		if got := narrowE4M3(x); got != want {
			t.Fatalf("%g (%#x) became %#x, want %#x", x, bits, got, want)
		}
		if math.Abs(float64(x)) <= 256 {
			inputs = append(inputs, uint16(bits), uint16(math.Float32bits(256)>>16))
		}
	}
	for _, set := range []*routines{&portable, active} {
		message, decoded := encoded(newCodec(FP8, reduce.BFloat16, set), memory.Bytes(inputs), len(inputs)), make([]uint32, len(inputs))
		newCodec(FP8, reduce.Float32, set).Convert(Elements(unsafe.Pointer(&decoded[0])), Message(start(message)), len(inputs))
		for i, bits := range inputs {
			if want := codes[bits]; message[i] != want || decoded[i] != valueOf(want) {
				t.Fatalf("%#x became %#x and then %#x, want %#x and %#x", bits, message[i], decoded[i], want, valueOf(want))
			}
		}
	}
}

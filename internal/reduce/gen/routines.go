package main

import (
	"math"
	"strings"
)

// routine is one assembly function: an op on all the types for which it gives the same bits.
// Types and ops go by their Go names in package reduce.
type routine struct {
	op      string
	types   []string
	subject string // what the function's name calls those types
	layout  layout
	combine combiner
}

func (r routine) name() string { return strings.ToLower(r.op) + r.subject }

// divides reports whether the routine honours its divisor. Integer averages divide in Go.
func (r routine) divides() bool { return r.op == "Sum" && r.layout.floatBytes > 0 }

func routines() []routine {
	var all []routine
	var integerTypes []string
	for _, width := range []struct {
		bits  string
		bytes int
	}{{"8", 1}, {"32", 4}, {"64", 8}} {
		signed, unsigned := "Int"+width.bits, "Uint"+width.bits
		both := []string{signed, unsigned}
		integerTypes = append(integerTypes, both...)
		layout := integerLayout(width.bytes)
		all = append(all,
			routine{"Sum", both, signed, layout, addIntegers(width.bytes)},
			routine{"Prod", both, signed, layout, multiplyIntegers(width.bytes)})
		for _, typ := range both {
			all = append(all,
				routine{"Max", []string{typ}, typ, layout, selectInteger(typ, maximum)},
				routine{"Min", []string{typ}, typ, layout, selectInteger(typ, minimum)})
		}
	}
	all = append(all,
		routine{"And", integerTypes, "Bits", integerLayout(1), bitwise((*emitter).and)},
		routine{"Or", integerTypes, "Bits", integerLayout(1), bitwise((*emitter).or)},
		routine{"Xor", integerTypes, "Bits", integerLayout(1), bitwise((*emitter).xor)})

	for _, float := range []struct {
		typ    string
		layout layout
	}{
		{"Float16", float16Layout},
		{"Float32", float32Layout},
		{"Float64", float64Layout},
		{"BFloat16", bfloat16Layout},
		{"Float8E4M3", float8Layout(widenE4M3, e4m3)},
		{"Float8E5M2", float8Layout(widenE5M2, float8{mantissaBits: 2, bias: 15, largest: math.Float32bits(57344)})},
	} {
		only, lane := []string{float.typ}, float.layout.floatBytes
		all = append(all,
			routine{"Sum", only, float.typ, float.layout, addFloats(lane)},
			routine{"Prod", only, float.typ, float.layout, multiplyFloats(lane)},
			routine{"Max", only, float.typ, float.layout, selectFloat(lane, maximum)},
			routine{"Min", only, float.typ, float.layout, selectFloat(lane, minimum)})
	}
	return all
}

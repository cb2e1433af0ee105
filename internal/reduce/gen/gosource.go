package main

import (
	"bytes"
	"fmt"
	"go/format"
	"strings"
)

// goSource declares the emitted functions and selects among the reductions. It selects with a switch, not a
// table of functions, because the arguments of an indirect call escape to the heap.
func goSource(set string, declarations []string, all []routine) ([]byte, error) {
	var out bytes.Buffer
	fmt.Fprintf(&out, "%spackage reduce\n\nimport \"unsafe\"\n\n", preamble)

	fmt.Fprintf(&out, "func (k *Kernel) run%s(dsts, srcs []unsafe.Pointer, start, end, divisor int) {\n", set)
	fmt.Fprintf(&out, "switch int(k.typ)*int(NumOps) + int(k.op) {\n")
	for _, r := range all {
		var cases []string
		for _, typ := range r.types {
			cases = append(cases, fmt.Sprintf("int(%s)*int(NumOps) + int(%s)", typ, r.op))
		}
		fmt.Fprintf(&out, "case %s:\n", strings.Join(cases, ",\n"))
		fmt.Fprintf(&out, "%s%s(dsts, srcs, start, end, divisor)\n", r.name(), set)
	}
	fmt.Fprintf(&out, "}\n}\n")

	for _, declaration := range declarations {
		fmt.Fprintf(&out, "\n//go:noescape\n%s\n", declaration)
	}
	return format.Source(out.Bytes())
}

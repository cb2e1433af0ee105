package main

import (
	"bytes"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// Vector registers. Accumulators count up from 0, and each has an operand neonAccumulators above it.
// R0 to R3 hold the two lists, R4 the offset, R5 the bytes that remain, R6 the divisor, R7 a list's index,
// and R8 the position in a buffer.
const (
	neonAccumulators = 8
	neonScratch      = 16
	neonNaN          = 17
	neonDivisor      = 18
	neonBelowHalf    = 19 // of a bfloat16's last place
)

// neonEmitter writes one routine as text, since avo knows only amd64.
type neonEmitter struct {
	out *bytes.Buffer
	routine
}

// generateNEON leaves out the 8-bit floats, and the 64-bit product, for which NEON has no instruction.
func generateNEON(dir string) error {
	all := slices.DeleteFunc(routines(), func(r routine) bool {
		return strings.HasPrefix(r.subject, "Float8") || r.name() == "prodInt64"
	})
	var out bytes.Buffer
	var declarations []string
	fmt.Fprintf(&out, "%s#include \"textflag.h\"\n", preamble)
	for _, r := range all {
		declarations = append(declarations, "func "+r.name()+"NEON(dsts, srcs []unsafe.Pointer, start, end, divisor int)")
		(&neonEmitter{&out, r}).reduction()
	}
	source, err := goSource("NEON", declarations, all)
	if err != nil {
		return err
	}
	return write(filepath.Join(dir, "neon_gen_arm64"), out.Bytes(), source)
}

func (g *neonEmitter) laneBytes() int { return max(g.layout.floatBytes, g.layout.elementBytes) }

func (g *neonEmitter) label(name string) { fmt.Fprintf(g.out, "\n%s:\n", name) }

func (g *neonEmitter) reduction() {
	fmt.Fprintf(g.out, "\nTEXT ·%sNEON(SB), NOSPLIT, $0-72\n", g.name())
	for register, argument := range []string{"dsts_base+0", "dsts_len+8", "srcs_base+24", "srcs_len+32", "start+48", "end+56", "divisor+64"} {
		g.line("MOVD %s(FP), R%d", argument, register)
	}
	g.line("SUB R4, R5")
	if g.layout.wideNaN != 0 {
		g.splat(neonNaN, g.layout.wideNaN)
	}
	if g.subject == "BFloat16" {
		g.splat(neonBelowHalf, 0x00007fff_00007fff)
	}
	if g.divides() {
		convert, lane, lanes := "SCVTFS", "S", "S4"
		if g.laneBytes() == 8 {
			convert, lane, lanes = "SCVTFD", "D", "D2"
		}
		g.line("%s R6, F%d", convert, neonDivisor)
		g.line("VDUP V%d.%s[0], V%[1]d.%[3]s", neonDivisor, lane, lanes)
	}
	unit := 16 * g.layout.elementBytes / g.laneBytes()
	for _, s := range []stride{{neonAccumulators, unit}, {1, unit}, {1, g.layout.elementBytes}} {
		g.loop(s)
	}
	g.line("RET")
}

func (g *neonEmitter) splat(v int, lane uint64) {
	g.line("MOVD $0x%016x, R9", lane)
	g.line("VDUP R9, V%d.D2", v)
}

// loop reads all the sources before it writes any destination, so a destination may be a source.
func (g *neonEmitter) loop(s stride) {
	name := func(purpose string) string { return fmt.Sprint(purpose, s.bytes()) }
	eachUnit := func(emit func(acc int)) {
		for acc := range s.units {
			emit(acc)
		}
	}
	loadSource := func(first int) {
		g.nextBuffer("R2")
		eachUnit(func(acc int) { g.load(first+acc, acc*s.bytesPerUnit, s.bytesPerUnit) })
		eachUnit(func(acc int) { g.widen(first + acc) })
	}
	g.label(name("next"))
	g.line("CMP $%d, R5", s.bytes())
	g.line("BLT %s", name("tooShort"))
	g.line("MOVD ZR, R7")
	loadSource(0)

	g.label(name("combine"))
	g.line("CMP R3, R7")
	g.line("BGE %s", name("combined"))
	loadSource(neonAccumulators)
	eachUnit(func(acc int) { g.combine(acc, neonAccumulators+acc) })
	g.line("B %s", name("combine"))

	g.label(name("combined"))
	if g.divides() {
		g.line("CMP $1, R6")
		g.line("BLE %s", name("divided"))
		eachUnit(func(acc int) { g.emit(neonFDIV, acc, acc, neonDivisor) })
		g.label(name("divided"))
	}
	if g.layout.wideNaN != 0 {
		eachUnit(func(acc int) {
			g.emit(neonFCMEQ, neonScratch, acc, acc)
			g.emit(neonBIF, acc, neonNaN, neonScratch)
			g.narrow(acc)
		})
	}
	g.line("MOVD ZR, R7")

	g.label(name("store"))
	g.nextBuffer("R0")
	eachUnit(func(acc int) { g.store(acc, acc*s.bytesPerUnit, s.bytesPerUnit) })
	g.line("CMP R1, R7")
	g.line("BLT %s", name("store"))
	g.line("ADD $%d, R4", s.bytes())
	g.line("SUB $%d, R5", s.bytes())
	g.line("B %s", name("next"))
	g.label(name("tooShort"))
}

func (g *neonEmitter) nextBuffer(list string) {
	g.line("MOVD (%s)(R7<<3), R8", list)
	g.line("ADD R4, R8")
	g.line("ADD $1, R7")
}

// combine emits acc = acc op x, and may overwrite x.
func (g *neonEmitter) combine(acc, x int) {
	selects, unsigned := g.op == "Max" || g.op == "Min", strings.HasPrefix(g.subject, "Uint")
	switch {
	case g.layout.floatBytes > 0:
		op := map[string]neonOp{"Sum": neonFADD, "Prod": neonFMUL, "Max": neonFMAXNM, "Min": neonFMINNM}[g.op]
		if selects { // these ignore a NaN only if it is quiet, which it is after meeting itself
			g.emit(op, acc, acc, acc)
			g.emit(op, x, x, x)
		}
		g.emit(op, acc, acc, x)
	case selects && g.laneBytes() == 8:
		g.emit(map[bool]neonOp{false: neonCMGT, true: neonCMHI}[unsigned], neonScratch, x, acc)
		g.emit(map[string]neonOp{"Max": neonBIT, "Min": neonBIF}[g.op], acc, x, neonScratch)
	case selects && unsigned:
		g.emit(map[string]neonOp{"Max": neonUMAX, "Min": neonUMIN}[g.op], acc, acc, x)
	default:
		g.emit(map[string]neonOp{
			"Sum": neonADD, "Prod": neonMUL, "Max": neonSMAX, "Min": neonSMIN, "And": neonAND, "Or": neonORR, "Xor": neonEOR,
		}[g.op], acc, acc, x)
	}
}

package main

import "fmt"

// neonOp is an instruction on three whole vectors. Go's assembler knows few of them, so they are written as words.
type neonOp struct {
	name string
	code uint32
	// sizes is what each width of lane, in bytes, adds to the code. A bitwise instruction has none.
	sizes map[int]uint32
}

var (
	integerSizes = map[int]uint32{1: 0, 4: 2 << 22, 8: 3 << 22}
	floatSizes   = map[int]uint32{4: 0, 8: 1 << 22}

	neonADD  = neonOp{"add", 0x4e208400, integerSizes}
	neonMUL  = neonOp{"mul", 0x4e209c00, integerSizes}
	neonSMAX = neonOp{"smax", 0x4e206400, integerSizes}
	neonSMIN = neonOp{"smin", 0x4e206c00, integerSizes}
	neonUMAX = neonOp{"umax", 0x6e206400, integerSizes}
	neonUMIN = neonOp{"umin", 0x6e206c00, integerSizes}
	neonCMGT = neonOp{"cmgt", 0x4e203400, integerSizes}
	neonCMHI = neonOp{"cmhi", 0x6e203400, integerSizes}

	neonAND = neonOp{"and", 0x4e201c00, nil}
	neonORR = neonOp{"orr", 0x4ea01c00, nil}
	neonEOR = neonOp{"eor", 0x6e201c00, nil}
	neonBIT = neonOp{"bit", 0x6ea01c00, nil} // d = n where m is set
	neonBIF = neonOp{"bif", 0x6ee01c00, nil} // d = n where m is clear

	neonFADD   = neonOp{"fadd", 0x4e20d400, floatSizes}
	neonFMUL   = neonOp{"fmul", 0x6e20dc00, floatSizes}
	neonFDIV   = neonOp{"fdiv", 0x6e20fc00, floatSizes}
	neonFMAXNM = neonOp{"fmaxnm", 0x4e20c400, floatSizes}
	neonFMINNM = neonOp{"fminnm", 0x4ea0c400, floatSizes}
	neonFCMEQ  = neonOp{"fcmeq", 0x4e20e400, floatSizes}
)

func (g *neonEmitter) line(format string, args ...any) { fmt.Fprintf(g.out, "\t"+format+"\n", args...) }

func (g *neonEmitter) word(code uint32, d, n, m int, meaning string) {
	g.line("WORD $0x%08x // %s", code|uint32(m<<16|n<<5|d), meaning)
}

// emit writes d = n op m, on the routine's lanes.
func (g *neonEmitter) emit(op neonOp, d, n, m int) {
	lanes := map[int]string{1: "16b", 4: "4s", 8: "2d"}[g.laneBytes()]
	if op.sizes == nil {
		lanes = "16b"
	}
	g.word(op.code|op.sizes[g.laneBytes()], d, n, m, fmt.Sprintf("%s v%d.%s, v%d.%[3]s, v%[5]d.%[3]s", op.name, d, lanes, n, m))
}

// widen turns the four 16-bit floats in the low half of v into float32s.
func (g *neonEmitter) widen(v int) {
	switch g.subject {
	case "Float16":
		g.word(0x0e217800, v, v, 0, fmt.Sprintf("fcvtl v%d.4s, v%[1]d.4h", v))
	case "BFloat16":
		g.word(0x2e613800, v, v, 0, fmt.Sprintf("shll v%d.4s, v%[1]d.4h, #16", v))
	}
}

// narrow is the inverse of widen, rounding to nearest even.
func (g *neonEmitter) narrow(v int) {
	switch g.subject {
	case "Float16":
		g.word(0x0e216800, v, v, 0, fmt.Sprintf("fcvtn v%d.4h, v%[1]d.4s", v))
	case "BFloat16":
		g.line("VSHL $15, V%d.S4, V%d.S4", v, neonScratch)
		g.line("VUSRA $31, V%d.S4, V%d.S4", neonScratch, v) // adds the last place that is kept
		g.word(0x0e604000, v, v, neonBelowHalf, fmt.Sprintf("addhn v%d.4h, v%[1]d.4s, v%d.4s", v, neonBelowHalf))
	}
}

// load reads no more than the given bytes from R8, and pads them with zeros.
func (g *neonEmitter) load(v, offset, bytes int) {
	if move, narrow := map[int]string{1: "MOVBU", 2: "MOVHU"}[bytes]; narrow {
		g.line("%s %d(R8), R9", move, offset)
		g.line("FMOVD R9, F%d", v)
		return
	}
	g.line("%s %d(R8), F%d", neonMoves[bytes], offset, v)
}

func (g *neonEmitter) store(v, offset, bytes int) {
	if move, narrow := map[int]string{1: "MOVB", 2: "MOVH"}[bytes]; narrow {
		g.line("FMOVD F%d, R9", v)
		g.line("%s R9, %d(R8)", move, offset)
		return
	}
	g.line("%s F%d, %d(R8)", neonMoves[bytes], v, offset)
}

var neonMoves = map[int]string{4: "FMOVS", 8: "FMOVD", 16: "FMOVQ"}

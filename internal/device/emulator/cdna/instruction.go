package cdna

// The types here are twins of those in native/instruction.h, whose comments say what the fields mean.

type operandKind uint8

const (
	noOperand operandKind = iota
	vectorRegister
	scalarRegister
	integerConstant
	realConstant
	literalConstant
)

type operand struct {
	value                int64
	kind                 operandKind
	registers            uint8
	shift, bits          uint8
	signExtend, preserve bool
	negate, absolute     bool
	widen, clamp         bool
}

type scope uint8

const (
	blockScope scope = iota
	deviceScope
	systemScope
)

type opcode struct{ run, detail uintptr }

type instruction struct {
	opcode             opcode
	operands           [5]operand
	address            uint32
	offsets            [2]int32
	scope              scope
	scalar             bool
	takesHigh, negates [2]uint8
}

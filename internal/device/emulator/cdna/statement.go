package cdna

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
)

// statement is an instruction on its way from the listing's text to the interpreter's form.
type statement struct {
	instruction
	name   string
	listed []operand
	// Each step takes the modifiers that it understands, and any that are left are an error.
	modifiers map[string]string
	err       error
}

// parseInstruction leaves a branch's distance in words, and the opcode for the caller to find by its name.
func parseInstruction(text string, t target) (in instruction, name string, err error) {
	fields := strings.Fields(text)
	s := statement{name: fields[0], modifiers: map[string]string{}}
	for _, encoding := range []string{"_e32", "_e64", "_sdwa"} {
		s.name = strings.TrimSuffix(s.name, encoding)
	}
	for _, field := range fields[1:] {
		if o, err := parseOperand(strings.TrimSuffix(field, ",")); err == nil {
			s.listed = append(s.listed, o)
		} else if counter, count, found := strings.Cut(field, "cnt("); found {
			s.modifiers[counter+"cnt"] = strings.TrimSuffix(count, ")")
		} else {
			key, value, _ := strings.Cut(field, ":")
			s.modifiers[key] = value
		}
	}
	s.offsets = [2]int32{s.number("offset", s.number("offset0", 0)), s.number("offset1", 0)}
	s.addImplicitOperands()
	switch unit, _, _ := strings.Cut(s.name, "_"); unit {
	case "s":
		s.finishScalar()
	case "v":
		s.finishVector()
	default:
		s.finishMemory(unit, t)
	}
	if len(s.modifiers) > 0 {
		s.fail("unknown operand or modifier %s", strings.Join(slices.Sorted(maps.Keys(s.modifiers)), " "))
	}
	for i := range s.operands {
		s.operands[i] = s.operand(i)
	}
	return s.instruction, s.name, s.err
}

func (s *statement) fail(format string, arguments ...any) {
	s.err = errors.Join(s.err, fmt.Errorf(format, arguments...))
}

func (s *statement) operand(i int) operand {
	if i < 0 || i >= len(s.listed) {
		return absent
	}
	return s.listed[i]
}

func (s *statement) take(modifier string) (value string, found bool) {
	value, found = s.modifiers[modifier]
	delete(s.modifiers, modifier)
	return value, found
}

func (s *statement) has(modifier string) bool {
	_, found := s.take(modifier)
	return found
}

func (s *statement) number(modifier string, otherwise int32) int32 {
	text, found := s.take(modifier)
	if !found {
		return otherwise
	}
	value, err := strconv.ParseInt(text, 0, 32)
	if err != nil {
		s.fail("unknown %s:%s", modifier, text)
	}
	return int32(value)
}

// bits turns such a list as [1,0,1] into a mask.
func (s *statement) bits(modifier string, otherwise uint8) (mask uint8) {
	list, found := s.take(modifier)
	if !found {
		return otherwise
	}
	for i, bit := range strings.Split(strings.Trim(list, "[]"), ",") {
		if bit == "1" {
			mask |= 1 << i
		}
	}
	return mask
}

func (s *statement) startsWith(prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(s.name, prefix) })
}

func (s *statement) addImplicitOperands() {
	switch {
	case s.startsWith("v_fmac_", "v_mac_", "s_addk_", "s_mulk_", "s_bitset"): // the result is a source too
		s.listed = append(s.listed, s.operand(0))
	case s.startsWith("v_bitop3_"):
		s.listed = append(s.listed, operand{kind: literalConstant, value: int64(s.number("bitop3", 0)), bits: 32})
	}
}

func isBranch(name string) bool { return name == "s_branch" || strings.HasPrefix(name, "s_cbranch_") }

func (s *statement) finishScalar() {
	s.scalar = true
	if isBranch(s.name) { // printed without its sign
		s.offsets[0] = int32(int16(s.operand(0).value))
	}
	if s.name == "s_waitcnt" { // the other counters are of accesses that are never late here
		s.offsets[0] = s.number("vmcnt", math.MaxInt32)
		s.has("lgkmcnt")
		s.has("expcnt")
	}
}

// parts has the first bit and the width of each part of a register that an operand may be.
var parts = map[string][2]uint8{
	"DWORD": {0, 32}, "WORD_0": {0, 16}, "WORD_1": {16, 16}, "BYTE_0": {0, 8}, "BYTE_1": {8, 8}, "BYTE_2": {16, 8}, "BYTE_3": {24, 8},
}

func (s *statement) selectPart(i int, name string) {
	part, known := parts[name]
	if !known || i >= len(s.listed) {
		s.fail("unknown part %s of operand %d", name, i)
		return
	}
	s.listed[i].shift, s.listed[i].bits = part[0], part[1]
}

func (s *statement) finishVector() {
	if len(s.listed) == 0 {
		return
	}
	if s.has("clamp") {
		if s.listed[0].clamp = strings.Contains(s.name, "_f"); !s.listed[0].clamp {
			s.name += "_clamp"
		}
	}
	if s.startsWith("v_pk_") {
		s.takesHigh = [2]uint8{s.bits("op_sel", 0), s.bits("op_sel_hi", 0b111)}
		s.negates = [2]uint8{s.bits("neg_lo", 0), s.bits("neg_hi", 0)}
		return
	}
	s.selectHalves()
	firstSource := 1
	if strings.Contains(s.name, "_co_") {
		firstSource = 2
	}
	for modifier, i := range map[string]int{"dst_sel": 0, "src0_sel": firstSource, "src1_sel": firstSource + 1} {
		if part, found := s.take(modifier); found {
			s.selectPart(i, part)
		}
	}
	if rest, _ := s.take("dst_unused"); rest == "UNUSED_PRESERVE" {
		s.listed[0].preserve = true
	} else if cmp.Or(rest, "UNUSED_PAD") != "UNUSED_PAD" {
		s.fail("unknown dst_unused:%s", rest)
	}
}

// selectHalves applies op_sel, which has a bit for each source and then one for the result.
func (s *statement) selectHalves() {
	high, widened := s.bits("op_sel", 0), uint8(0)
	if s.startsWith("v_fma_mix_") {
		widened = s.bits("op_sel_hi", 0)
	}
	for bit := range s.listed {
		i := (bit + 1) % len(s.listed)
		s.listed[i].widen = widened>>bit&1 != 0
		if high>>bit&1 != 0 {
			s.selectPart(i, "WORD_1")
			s.listed[i].preserve = true
		}
	}
}

// finishMemory puts the operands in the order of native/memory.h.
func (s *statement) finishMemory(unit string, t target) {
	s.scope = t.scopeOf(s)
	s.has("offen")
	const none = -1
	loads := strings.Contains(s.name, "_load_") || strings.Contains(s.name, "_read")
	atomic := strings.Contains(s.name, "_atomic_")
	returns := strings.Contains(s.name, "_rtn_") || atomic && len(s.listed) == map[string]int{"flat": 3, "global": 4}[unit]
	var order []int
	switch {
	case s.name == "ds_bpermute_b32":
		return
	case unit == "buffer" && loads: // its third operand describes the stack, of which there is one
		order = []int{0, 1, none, 3}
	case unit == "buffer":
		order = []int{none, 1, 0, 3}
	case loads:
		order = []int{0, 1, none, 2}
	case returns:
		order = []int{0, 1, 2, 3}
	default:
		order = []int{none, 0, 1, 2}
	}
	ordered := make([]operand, len(order))
	for i, from := range order {
		ordered[i] = s.operand(from)
	}
	// The value to compare with is added last. It follows the data in its registers, but precedes it in shared memory's form.
	if data := ordered[2]; strings.Contains(s.name, "_cmpswap") {
		data.value += int64(data.registers / 2)
		ordered = append(ordered, data)
	} else if s.startsWith("ds_cmpst_") {
		ordered = append(ordered[:2], ordered[3], absent, data)
	}
	s.listed = ordered
}

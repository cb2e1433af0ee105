package cdna

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

var absent = operand{bits: 32}

// namedOperands has the special registers' numbers. The two of the stack's base are only ever written.
var namedOperands = map[string]operand{
	"off": absent, "vcc": scalars(106, 2), "vcc_lo": scalars(106, 1), "vcc_hi": scalars(107, 1), "m0": scalars(124, 1),
	"exec": scalars(126, 2), "exec_lo": scalars(126, 1), "exec_hi": scalars(127, 1),
	"flat_scratch_lo": scalars(102, 1), "flat_scratch_hi": scalars(103, 1),
	"src_shared_base": scalars(128, 2), "src_private_base": scalars(130, 2),
}

func scalars(first int64, count uint8) operand {
	return operand{kind: scalarRegister, value: first, registers: count, bits: 32}
}

func enclosed(text, opening, closing string) (inside string, ok bool) {
	inside, opened := strings.CutPrefix(text, opening)
	inside, closed := strings.CutSuffix(inside, closing)
	return inside, opened && closed
}

func parseOperand(text string) (o operand, err error) {
	if named, found := namedOperands[text]; found {
		return named, nil
	}
	if number, ok := parseNumber(text); ok {
		return number, nil
	}
	if registers, ok := parseRegisters(text); ok {
		return registers, nil
	}
	for _, form := range []struct {
		opening, closing string
		apply            func(*operand)
	}{
		{"-", "", func(o *operand) { o.negate = true }},
		{"neg(", ")", func(o *operand) { o.negate = true }},
		{"|", "|", func(o *operand) { o.absolute = true }},
		{"sext(", ")", func(o *operand) { o.signExtend = true }},
		{"lit(", ")", func(o *operand) { o.kind = literalConstant }},
	} {
		if inside, ok := enclosed(text, form.opening, form.closing); ok {
			o, err = parseOperand(inside)
			form.apply(&o)
			return o, err
		}
	}
	return o, fmt.Errorf("unknown operand %s", text)
}

// parseNumber relies on the listing's habits: only literals are hexadecimal, and only reals have a point.
func parseNumber(text string) (operand, bool) {
	if digits := strings.TrimPrefix(text, "-"); digits == "" || digits[0] < '0' || digits[0] > '9' {
		return absent, false
	}
	if strings.Contains(text, ".") {
		value, err := strconv.ParseFloat(text, 64)
		return operand{kind: realConstant, value: int64(math.Float64bits(value)), bits: 32}, err == nil
	}
	value, err := strconv.ParseInt(text, 0, 64)
	if strings.Contains(text, "x") {
		return operand{kind: literalConstant, value: value, bits: 32}, err == nil && value <= math.MaxUint32
	}
	return operand{kind: integerConstant, value: value, bits: 32}, err == nil
}

// parseRegisters takes such forms as v7, s[4:5] and a0.
func parseRegisters(text string) (operand, bool) {
	if strings.IndexAny(text, "sva") != 0 {
		return absent, false
	}
	from, to := text[1:], text[1:]
	if inside, ok := enclosed(from, "[", "]"); ok {
		from, to, _ = strings.Cut(inside, ":")
	}
	first, firstErr := strconv.ParseUint(from, 10, 8)
	last, lastErr := strconv.ParseUint(to, 10, 8)
	o := scalars(int64(first), uint8(last-first+1))
	if text[0] != 's' {
		o.kind = vectorRegister
	}
	if text[0] == 'a' {
		o.value += 256
	}
	return o, firstErr == nil && lastErr == nil
}

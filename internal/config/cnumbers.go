package config

import (
	"regexp"
	"strconv"
	"strings"
)

var (
	anyBasePrefix = regexp.MustCompile(`^[-+]?(0[xX][[:xdigit:]]+|0[0-7]*|[0-9]+)`)
	decimalPrefix = regexp.MustCompile(`^[-+]?[0-9]+`)
)

// cNumber is what C's strtoll makes of a text in base 0: the number at its start, or else 0.
type cNumber struct {
	value    int64
	overflow bool
	// plain means that a person would read the same number: nothing follows it, and it is not octal by accident.
	plain bool
}

func strtoll(text string) cNumber {
	digits := anyBasePrefix.FindString(text)
	if digits == "" {
		return cNumber{}
	}
	value, err := strconv.ParseInt(digits, 0, 64)
	decimal, notDecimal := strconv.ParseInt(digits, 10, 64)
	return cNumber{value, err != nil, err == nil && digits == text && (notDecimal != nil || decimal == value)}
}

// atoi is C's: the decimal number at the start of the text, or else 0.
func atoi(text string) int {
	value, _ := strconv.ParseInt(decimalPrefix.FindString(strings.TrimSpace(text)), 10, 64)
	return int(int32(value))
}

package textfile

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
)

const sizeUnits = "KMGT"

var sizePattern = regexp.MustCompile(`^(\d+)(\.\d+)?\s*(?:([KMGT])(?:I?B|I)?|B)?$`)

// ParseSize reads a number of bytes such as 8, 16K, 1.5M or 2 GiB. The units are powers of 1024.
// It refuses 1.024 and 1E+09, which are what a spreadsheet makes of other numbers.
func ParseSize(text string) (int, error) {
	if parts := sizePattern.FindStringSubmatch(strings.ToUpper(strings.TrimSpace(text))); parts != nil {
		whole, fraction, unit := parts[1], parts[2], parts[3]
		if unit == "" && (fraction == "" || fraction == ".0" || fraction == ".00") {
			if bytes, err := strconv.Atoi(whole); err == nil {
				return bytes, nil
			}
		} else if unit != "" {
			value, _ := strconv.ParseFloat(whole+fraction, 64) // too large reads as infinite
			if bytes := math.Ldexp(value, 10*(1+strings.Index(sizeUnits, unit))); bytes < 1<<62 {
				return int(bytes), nil
			}
		}
	}
	return 0, fmt.Errorf("%.40q is not a size: write bytes as 8, 16K, 4M or 1G", text)
}

// FormatSize writes bytes in the largest unit that divides them.
func FormatSize(bytes int) string {
	unit := "B"
	for _, letter := range sizeUnits {
		if bytes == 0 || bytes%1024 != 0 {
			break
		}
		bytes, unit = bytes/1024, string(letter)+"iB"
	}
	return fmt.Sprint(bytes, " ", unit)
}

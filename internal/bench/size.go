package bench

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

const sizeUnits = "KMGT"

// ParseSize reads a number of bytes such as 8, 16K, 1.5M or 2GiB. The units are powers of 1024.
func ParseSize(text string) (int, error) {
	number, unit := strings.TrimSuffix(strings.ToUpper(text), "B"), 1.0
	for i, letter := range sizeUnits {
		if digits, found := strings.CutSuffix(strings.TrimSuffix(number, "I"), string(letter)); found {
			number, unit = digits, math.Pow(1024, float64(i+1))
			break
		}
	}
	value, err := strconv.ParseFloat(number, 64)
	if bytes := value * unit; err == nil && bytes >= 0 && bytes <= 1<<50 {
		return int(bytes), nil
	}
	return 0, fmt.Errorf("%q is not a size: write bytes as 8, 16K, 4M or 1G", text)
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

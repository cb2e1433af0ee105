package bench

import (
	"fmt"

	"github.com/shoal/shoal/internal/config"
)

const sizeUnits = "KMGT"

// ParseSize reads a number of bytes such as 8, 16K, 1.5M or 2GiB. The units are powers of 1024.
func ParseSize(text string) (int, error) { return config.ParseSize(text) }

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

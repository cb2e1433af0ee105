//go:build !amd64 || purego

package reduce

import "unsafe"

func (level) weightedSum(Type, unsafe.Pointer, []unsafe.Pointer, unsafe.Pointer, int) bool {
	return false
}

// Core is libshoal-core.so: package comm behind the C interface of core.h.
package main

// extern char** environ;
import "C"

import (
	"unsafe"

	"github.com/shoal/shoal/internal/config"
)

func main() {}

func init() {
	// NCCL and MPI wait for a late rank for as long as it takes, and their programs have limits of their own.
	config.ProcessDefaults = map[string]string{"SHOAL_TIMEOUT": "0"}
	// Programs change their environment after they have loaded a library, and Go's copy would not follow.
	config.Environ = func() []string { return goStrings(C.environ) }
}

// goStrings copies an array that ends in a null, or is null itself.
func goStrings(array **C.char) (texts []string) {
	for ; array != nil && *array != nil; array = (**C.char)(unsafe.Add(unsafe.Pointer(array), unsafe.Sizeof(array))) {
		texts = append(texts, C.GoString(*array))
	}
	return texts
}

package main

// #include <stdlib.h>
// #include "core.h"
import "C"

import (
	"sync"
	"unsafe"

	"github.com/shoal/shoal/internal/config"
)

var variableNames = sync.OnceValue(func() []*C.char {
	names := config.NCCLVariables()
	list := unsafe.Slice((**C.char)(C.malloc(C.size_t(len(names))*C.sizeof_uintptr_t)), len(names))
	for i, name := range names {
		list[i] = C.CString(name)
	}
	return list
})

//export shoal_go_nccl_variables
func shoal_go_nccl_variables(names ***C.char, count *C.int, _ *C.shoal_error) C.int {
	*names, *count = &variableNames()[0], C.int(len(variableNames()))
	return C.SHOAL_OK
}

//export shoal_go_nccl_variable
func shoal_go_nccl_variable(name *C.char, value **C.char, _ *C.shoal_error) C.int {
	*value = C.CString(config.NCCLVariable(C.GoString(name)))
	return C.SHOAL_OK
}

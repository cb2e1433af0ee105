package main

// #include <stdint.h>
//
// typedef uintptr_t w;
//
// // On amd64 and arm64 a function ignores the arguments beyond its own.
// static w invoke(w function, w arguments) {
//   const w* a = (const w*)arguments;
//   return ((w (*)(w, w, w, w, w, w, w, w, w, w, w, w, w, w, w, w))function)(
//       a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12], a[13], a[14], a[15]);
// }
import "C"

import (
	"runtime"
	"unsafe"

	"github.com/shoal/shoal/internal/dl"
)

// A call on a GPU makes up to eight calls of its driver.
func init() {
	dl.Invoke = func(function uintptr, arguments *[16]uintptr) uintptr {
		defer runtime.KeepAlive(arguments)
		return uintptr(C.invoke(C.w(function), C.w(uintptr(unsafe.Pointer(arguments)))))
	}
}

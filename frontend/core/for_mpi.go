package main

// #include "for_mpi.h"
import "C"

import (
	"sync/atomic"
	"unsafe"

	"github.com/shoal/shoal/frontend/internal/selection"
)

var selected atomic.Pointer[selection.File]

//export shoal_go_read_selection
func shoal_go_read_selection(path *C.char, out *C.shoal_mpi_selection, e *C.shoal_error) C.int {
	file, err := selection.Read(C.GoString(path))
	if err != nil {
		return report(err, e)
	}
	selected.Store(file)
	*out = C.shoal_mpi_selection{digest: C.uint64_t(file.Digest)}
	if file.ForMPICH != nil {
		out.for_mpich = C.CString(string(file.ForMPICH))
	}
	return C.SHOAL_OK
}

//export shoal_go_selects
func shoal_go_selects(c *C.shoal_mpi_call, out *C.int, _ *C.shoal_error) C.int {
	*out = 0
	if selected.Load().Selects(selection.Call{
		Count: int64(c.count), Bytes: int64(c.bytes), Ranks: int64(c.ranks), Hosts: int64(c.hosts),
		InPlace: c.in_place != 0, Threaded: c.threaded != 0, Consecutive: c.consecutive != 0,
	}) {
		*out = 1
	}
	return C.SHOAL_OK
}

//export shoal_go_copy
func shoal_go_copy(ordinal, toDevice C.int, to, from unsafe.Pointer, bytes C.size_t, e *C.shoal_error) C.int {
	device, err := openDevice(ordinal)
	switch {
	case err != nil:
	case toDevice != 0:
		err = device.Upload(uintptr(to), unsafe.Slice((*byte)(from), bytes), 0)
	default:
		err = device.Download(unsafe.Slice((*byte)(to), bytes), uintptr(from), 0)
	}
	return reportDevice(err, e)
}

package main

// #include "core.h"
import "C"

import (
	"context"
	"errors"
	"strings"
	"unsafe"

	"github.com/shoal/shoal"
)

var statuses = []struct {
	kind   error
	status C.int
}{
	{shoal.ErrInvalid, C.SHOAL_INVALID},
	{shoal.ErrClosed, C.SHOAL_CLOSED},
	{shoal.ErrMismatch, C.SHOAL_MISMATCH},
	{shoal.ErrRankLost, C.SHOAL_RANK_LOST},
	{shoal.ErrTimeout, C.SHOAL_TIMEOUT},
	{shoal.ErrAborted, C.SHOAL_ABORTED},
	{shoal.ErrDevice, C.SHOAL_DEVICE},
	{context.DeadlineExceeded, C.SHOAL_TIMEOUT},
	{context.Canceled, C.SHOAL_ABORTED},
}

// report gives an outcome its C form.
func report(err error, e *C.shoal_error) C.int {
	if err == nil {
		return C.SHOAL_OK
	}
	message := unsafe.Slice((*byte)(unsafe.Pointer(&e.message)), len(e.message))
	text := strings.TrimPrefix(err.Error(), "shoal: ")
	if len(text) >= len(message) {
		text = strings.ToValidUTF8(text[:len(message)-1], "")
	}
	message[copy(message, text)] = 0
	for _, known := range statuses {
		if errors.Is(err, known.kind) {
			return known.status
		}
	}
	return C.SHOAL_SYSTEM
}

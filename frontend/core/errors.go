package main

// #include "core.h"
import "C"

import (
	"context"
	"errors"
	"strings"
	"unsafe"

	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/health"
)

var statuses = []struct {
	kind   error
	status C.int
}{
	{fault.Sentinels[fault.Invalid], C.SHOAL_INVALID},
	{fault.Sentinels[fault.Closed], C.SHOAL_CLOSED},
	{fault.Sentinels[fault.Mismatch], C.SHOAL_MISMATCH},
	{fault.Sentinels[fault.RankLost], C.SHOAL_RANK_LOST},
	{fault.Sentinels[fault.Timeout], C.SHOAL_TIMEOUT},
	{fault.Sentinels[fault.Aborted], C.SHOAL_ABORTED},
	{fault.Sentinels[fault.Device], C.SHOAL_DEVICE},
	{context.DeadlineExceeded, C.SHOAL_TIMEOUT},
	{context.Canceled, C.SHOAL_ABORTED},
}

// report gives an outcome its C form.
func report(err error, e *C.shoal_error) C.int {
	if err == nil {
		return C.SHOAL_OK
	}
	if explained := health.Explain(err, nil); explained != nil {
		err = explained
	}
	message := unsafe.Slice((*byte)(unsafe.Pointer(&e.message)), len(e.message))
	text := err.Error()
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

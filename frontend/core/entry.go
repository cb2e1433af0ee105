package main

// #cgo LDFLAGS: -Wl,--wrap=pthread_create
// #cgo arm64 shoal_mask_signals CFLAGS: -DSHOAL_MASK_SIGNALS
// #include "entry.h"
// #ifdef SHOAL_MASK_SIGNALS
// enum { MASKS_SIGNALS = 1 };
// #else
// enum { MASKS_SIGNALS = 0 };
// #endif
import "C"

import "github.com/shoal/shoal/frontend/internal/stack"

// masksSignals says that waits must deliver the program's signals. See entry.c.
const masksSignals = C.MASKS_SIGNALS != 0

//export shoal_go_grow_stack
func shoal_go_grow_stack() {
	if !masksSignals {
		stack.Grow()
	}
}

// An entry point fails before it gets here if the thread cannot run Go.
//
//export shoal_go_check_thread
func shoal_go_check_thread(_ *C.shoal_error) C.int { return C.SHOAL_OK }

package main

// #include "core.h"
import "C"

import "errors"

var errPending = errors.ErrUnsupported

//export shoal_go_culprits
func shoal_go_culprits(a0 C.shoal_comm, a1, a2 *C.int, e *C.shoal_error) C.int {
	return report(errPending, e)
}

//export shoal_go_set_timeout
func shoal_go_set_timeout(a3 C.shoal_comm, a4 C.int64_t, e *C.shoal_error) C.int {
	return report(errPending, e)
}

//export shoal_go_mark_stream
func shoal_go_mark_stream(a5 C.shoal_comm, a6 uintptr, a7 *C.shoal_work, e *C.shoal_error) C.int {
	return report(errPending, e)
}

//export shoal_go_wait_for
func shoal_go_wait_for(a8 C.shoal_work, a9 *C.shoal_wait, a10 C.int64_t, a11 *C.int, e *C.shoal_error) C.int {
	return report(errPending, e)
}

//export shoal_go_queue_new
func shoal_go_queue_new(a12 *C.shoal_queue, e *C.shoal_error) C.int { return report(errPending, e) }

//export shoal_go_watch
func shoal_go_watch(a13 C.shoal_work, a14 C.shoal_queue, a15 C.uint64_t, e *C.shoal_error) C.int {
	return report(errPending, e)
}

//export shoal_go_queue_next
func shoal_go_queue_next(a16 C.shoal_queue, a17 *C.uint64_t, e *C.shoal_error) C.int {
	return report(errPending, e)
}

//export shoal_go_queue_end
func shoal_go_queue_end(a18 C.shoal_queue, e *C.shoal_error) C.int { return report(errPending, e) }

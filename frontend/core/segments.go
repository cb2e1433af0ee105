package main

// #include "core.h"
import "C"

import (
	"sync/atomic"

	"github.com/shoal/shoal/internal/comm"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/mem"
)

// wantedSegments is the setting as wants_segments last read it.
var wantedSegments atomic.Value

//export shoal_go_wants_segments
func shoal_go_wants_segments(wanted *C.int, e *C.shoal_error) C.int {
	cfg, err := config.Load()
	if *wanted = cBool(err == nil && cfg.RegisterTensors != "0"); err == nil {
		wantedSegments.Store(cfg.RegisterTensors)
	}
	return report(err, e)
}

// The memory of a private pool may change under its addresses unannounced, as when an inference server sleeps.
//
//export shoal_go_add_segment
func shoal_go_add_segment(address uintptr, bytes C.size_t, kind C.int, _ *C.shoal_error) C.int {
	wanted := wantedSegments.Load()
	if wanted == "1" && kind != C.SHOAL_SEGMENT_PRIVATE || wanted == "expandable" && kind == C.SHOAL_SEGMENT_EXPANDABLE {
		mem.AddSegment(address, int(min(bytes, comm.MaxBytes)))
	}
	return C.SHOAL_OK
}

//export shoal_go_remove_segment
func shoal_go_remove_segment(address uintptr, bytes C.size_t, _ *C.shoal_error) C.int {
	mem.RemoveSegment(address, int(min(bytes, comm.MaxBytes)))
	return C.SHOAL_OK
}

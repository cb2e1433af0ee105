package main

// #include "core.h"
import "C"

import (
	"unsafe"

	"github.com/shoal/shoal/internal/comm"
	"github.com/shoal/shoal/internal/device/driver"
)

// epilogue translates what follows an all-reduce's sums.
func (t *translation) epilogue(e *comm.Epilogue) {
	call, norm, count := t.call, t.call.norm, int(t.call.count)
	switch {
	case norm == nil && t.call.place == C.SHOAL_ANYWHERE && t.gpus != nil && !t.reaches(call.bias):
		t.refuse("the bias is not in the same kind of memory as the buffers; put all on the GPU, or all in host memory")
		return
	case norm == nil:
		e.Kind, e.Addend = comm.WithBias, t.buffer("bias", call.bias, count)
		return
	case norm.hidden > maxCount || norm.scale_count > maxCount || norm.group > maxCount:
		t.refuse("a length of RMSNorm is more than any memory holds; pass numbers of elements")
		return
	}
	e.Kind, e.Epsilon, e.OffsetWeight, e.Group = comm.WithRMSNorm, float32(norm.epsilon), norm.offset_weight != 0, int(norm.group)
	e.Weight, e.Out = t.buffer("weight", norm.weight, int(norm.hidden)), t.bufferOf(norm.out_type, "normalised result", norm.out, count)
	if norm.has_residual != 0 {
		e.Addend = t.buffer("residual", norm.residual, count)
	}
	scales := t.bufferOf(C.SHOAL_FLOAT32, "room for the scales", norm.scales, int(norm.scale_count))
	switch norm.scaling {
	case C.SHOAL_SCALE_GIVEN:
		e.Scale = scales
	case C.SHOAL_SCALES_WRITTEN:
		e.Scales = scales
	}
}

// reaches reports whether the engine that has the call can read an address.
func (t *translation) reaches(address unsafe.Pointer) bool {
	where := t.memories.memoryAt(t.gpus, address)
	return where == driver.Pinned || (where == driver.OnDevice) == t.onDevice
}

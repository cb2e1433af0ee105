package cuda

import (
	"unsafe"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/memory"
)

// Hopper can start a kernel while the one before it ends, and from CUDA 12.3 graphs can hold that. It saves a small
// call a third of its time or more.
const (
	overlappingCapability = 9
	overlappingDriver     = 12030
)

// launchAttribute is CUlaunchAttribute.
type launchAttribute struct {
	id    uint64
	value [8]uint64
}

// overlapping is CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION. KERNEL in platform.cuh does the waiting.
var overlapping = launchAttribute{id: 6, value: [8]uint64{1}}

// launchConfig is CUlaunchConfig.
type launchConfig struct {
	grid, block        [3]uint32
	_                  uint32 // bytes of shared memory
	stream, attributes uintptr
	attributeCount     uint32
}

func (d *device) Launch(kernel driver.Kernel, blocks, threads int, argument []byte, stream driver.Stream) error {
	if !d.overlaps || len(argument) > dl.StageBytes {
		return d.Device.Launch(kernel, blocks, threads, argument, stream)
	}
	config := [...]launchConfig{{
		grid: [3]uint32{uint32(blocks), 1, 1}, block: [3]uint32{uint32(threads), 1, 1}, stream: stream,
		attributes: uintptr(unsafe.Pointer(&overlapping)), attributeCount: 1,
	}}
	const extra = 0
	c := d.Bind()
	c.Do(d.api.launchKernelEx, c.StageAside(memory.Bytes(config[:])), uintptr(kernel), c.In(0, c.Stage(argument)), extra)
	return c.Finish()
}

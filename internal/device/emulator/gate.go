package emulator

import (
	"io/fs"
	"sync"
	"testing/fstest"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/memory"
)

const gateSource = `#include "platform.cuh"
struct Gate { u64* word; };
KERNEL(gate, Gate, gate) {
  while (load_acquire(gate.word) == 0) spin_sleep();
  store_relaxed(gate.word, 0);
}
`

// gateKernels holds a driver.Kernel for each *device that has used a gate.
var gateKernels sync.Map

// Gate implements driver.Gates with a kernel of one thread.
func (d *device) Gate(word driver.Ptr, stream driver.Stream) error {
	kernel, loaded := gateKernels.Load(d)
	if !loaded {
		platform, err := fs.ReadFile(kernels.TurnsModule().Files, "platform.cuh")
		if err != nil {
			return err
		}
		files := fstest.MapFS{"platform.cuh": {Data: platform}, "gate.cu": {Data: []byte(gateSource)}}
		modules, err := d.Load([]driver.Module{{Files: files, Main: "gate.cu", Kernels: []string{"gate"}}}, driver.Options{})
		if err != nil {
			return err
		}
		kernel, _ = gateKernels.LoadOrStore(d, modules[0][0])
	}
	return d.Launch(kernel.(driver.Kernel), 1, 1, memory.Bytes([]driver.Ptr{word}), stream)
}

package emulator

import (
	"io/fs"
	"sync"
	"testing/fstest"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/memory"
)

const doorbellSource = `#include "platform.cuh"
struct Doorbell { u64* word; };
KERNEL(doorbell, Doorbell, doorbell) {
  while (load_acquire(doorbell.word) == 0) spin_sleep();
  store_relaxed(doorbell.word, 0);
}
`

// doorbellKernels holds a driver.Kernel for each *device that has waited for a doorbell.
var doorbellKernels sync.Map

// WaitForDoorbell implements driver.StreamWaiter with a kernel of one thread.
func (d *device) WaitForDoorbell(word driver.Ptr, stream driver.Stream) error {
	kernel, loaded := doorbellKernels.Load(d)
	if !loaded {
		platform, err := fs.ReadFile(kernels.StreamWaitsModule().Files, "platform.cuh")
		if err != nil {
			return err
		}
		files := fstest.MapFS{"platform.cuh": {Data: platform}, "doorbell.cu": {Data: []byte(doorbellSource)}}
		modules, err := d.Load([]driver.Module{{Files: files, Main: "doorbell.cu", Kernels: []string{"doorbell"}}}, driver.Options{})
		if err != nil {
			return err
		}
		kernel, _ = doorbellKernels.LoadOrStore(d, modules[0][0])
	}
	return d.Launch(kernel.(driver.Kernel), 1, 1, memory.Bytes([]driver.Ptr{word}), stream)
}

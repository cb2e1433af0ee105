// This file is laid over frontend/core. It puts the core on the emulator, and makes the library stand in for
// CUDA's driver and runtime, as far as the MPI tests use them.
package main

// #include <stddef.h>
import "C"

import (
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/shoal/shoal/internal/device/devicetest"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/emulator"
)

const notInitialized = 3

var (
	driverStarted atomic.Bool
	emulated      = sync.OnceValue(func() *emulator.Emulator {
		e, err := emulator.New(emulator.Options{Defines: []string{"SHOAL_EAGER_SPINS=64"}})
		if err != nil {
			panic(err)
		}
		devicetest.UseDriver(e)
		driverStarted.Store(true)
		return e
	})
)

func emulatedGPU() driver.Device {
	device, _ := emulated().Open(0)
	return device
}

func cudaResult(err error) C.int {
	if err != nil {
		panic(err)
	}
	return 0
}

// The core's own CUDA driver calls this first.
//
//export cuInit
func cuInit(C.uint) C.int { panic("cuInit has been called") }

//export cuDeviceGetCount
func cuDeviceGetCount(count *C.int) C.int {
	if *count = 1; !driverStarted.Load() {
		return notInitialized
	}
	return 0
}

// It is asked for the memory's type and its device.
//
//export cuPointerGetAttributes
func cuPointerGetAttributes(count C.uint, _ *C.int, values **C.int, address uintptr) C.int {
	answers := unsafe.Slice(values, count)
	kind, _ := emulated().MemoryAt(address)
	*answers[0], *answers[1] = C.int(kind), 0
	return 0
}

//export cudaSetDevice
func cudaSetDevice(ordinal C.int) C.int { return ordinal }

//export cudaMalloc
func cudaMalloc(address *uintptr, bytes C.size_t) C.int {
	var err error
	*address, err = emulatedGPU().Alloc(int(bytes))
	return cudaResult(err)
}

//export cudaMemcpy
func cudaMemcpy(to, from *byte, bytes C.size_t, _ C.int) C.int {
	copy(unsafe.Slice(to, bytes), unsafe.Slice(from, bytes))
	return 0
}

//export cudaStreamCreate
func cudaStreamCreate(stream *uintptr) C.int {
	var err error
	*stream, err = emulatedGPU().NewStream(false)
	return cudaResult(err)
}

//export cudaStreamSynchronize
func cudaStreamSynchronize(stream uintptr) C.int {
	return cudaResult(emulatedGPU().Synchronize(stream))
}

//export cudaStreamDestroy
func cudaStreamDestroy(stream uintptr) C.int { return cudaResult(emulatedGPU().DestroyStream(stream)) }

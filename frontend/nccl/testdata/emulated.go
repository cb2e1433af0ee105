// This file is laid over frontend/core, to give the core an emulated GPU and the conformance program its streams.
package main

import "C"

import (
	"os"
	"sync"

	"github.com/shoal/shoal/internal/device/devicetest"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/emulator"
)

var emulated = func() driver.Driver {
	gpus := must(emulator.New(emulator.Options{Devices: 2, Defines: []string{"SHOAL_EAGER_SPINS=64"}}))
	if os.Getenv("WITHOUT_EMULATOR") == "" {
		devicetest.UseDriver(gpus)
	}
	return gpus
}()

var streamDevices sync.Map

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

//export emulator_new_stream
func emulator_new_stream(ordinal C.int) uintptr {
	device := must(emulated.Open(int(ordinal)))
	stream := must(device.NewStream(true))
	streamDevices.Store(stream, device)
	return stream
}

//export emulator_synchronize
func emulator_synchronize(stream uintptr) {
	device, _ := streamDevices.LoadOrStore(stream, must(emulated.Open(0)))
	must(0, device.(driver.Device).Synchronize(stream))
}

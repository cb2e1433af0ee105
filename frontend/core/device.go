package main

// #include "core.h"
import "C"

import (
	"errors"
	"sync"
	"unsafe"

	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/device"
	"github.com/shoal/shoal/internal/device/driver"
)

func openDevice(ordinal C.int) (driver.Device, error) {
	gpus, err := device.OpenDriver()
	if err != nil {
		return nil, err
	}
	return gpus.Open(int(ordinal))
}

func reportDevice(err error, e *C.shoal_error) C.int {
	if report(err, e) == C.SHOAL_OK {
		return C.SHOAL_OK
	}
	return C.SHOAL_DEVICE
}

var brokenDriver sync.Once

func warnOfBrokenDriver(err error) {
	if cfg, bad := config.Load(); bad == nil {
		brokenDriver.Do(func() { cfg.Logger().Warn("the GPU cannot be used, so only host memory will work: " + err.Error()) })
	}
}

// askDriver stores the answer, or the fallback on a machine without a usable GPU.
func askDriver(ask func(driver.Driver) (int, error), out *C.int, fallback C.int, e *C.shoal_error) C.int {
	gpus, err := device.OpenDriver()
	if err != nil {
		*out = fallback
		if !errors.Is(err, driver.ErrNoGPU) {
			warnOfBrokenDriver(err)
		}
		report(err, e)
		return C.SHOAL_OK
	}
	answer, err := ask(gpus)
	*out = C.int(answer)
	return reportDevice(err, e)
}

//export shoal_go_current_device
func shoal_go_current_device(ordinal *C.int, e *C.shoal_error) C.int {
	return askDriver(driver.Driver.Current, ordinal, -1, e)
}

//export shoal_go_device_count
func shoal_go_device_count(count *C.int, e *C.shoal_error) C.int {
	return askDriver(driver.Driver.Count, count, 0, e)
}

//export shoal_go_memory_kind
func shoal_go_memory_kind(address unsafe.Pointer, kind *C.int, e *C.shoal_error) C.int {
	ask := func(gpus driver.Driver) (int, error) {
		found, _ := gpus.MemoryAt(uintptr(address))
		return int(found), nil
	}
	return askDriver(ask, kind, C.SHOAL_MEMORY_ORDINARY, e)
}

//export shoal_go_record_event
func shoal_go_record_event(ordinal C.int, event, stream uintptr, e *C.shoal_error) C.int {
	device, err := openDevice(ordinal)
	if err == nil {
		err = device.Record(driver.Event(event), stream)
	}
	return reportDevice(err, e)
}

//export shoal_go_event_done
func shoal_go_event_done(ordinal C.int, event uintptr, done *C.int, e *C.shoal_error) C.int {
	device, err := openDevice(ordinal)
	if *done = 0; err != nil {
		return reportDevice(err, e)
	}
	reached, err := device.Done(driver.Event(event))
	if reached {
		*done = 1
	}
	return reportDevice(err, e)
}

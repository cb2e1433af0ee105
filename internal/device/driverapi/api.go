// Package driverapi drives the part of CUDA's driver interface that HIP mirrors, function for function.
// Packages cuda and hip name the functions, and add what differs. Device's methods follow the contract
// of package driver.
package driverapi

import (
	"fmt"

	"github.com/ebitengine/purego"

	"github.com/shoal/shoal/internal/dl"
)

// Constants that have the same values for both vendors.
const (
	Success                  = 0
	ErrorNotReady            = 600
	ErrorCaptureUnsupported  = 900
	HostRegisterPortable     = 1
	HostRegisterDeviceMap    = 2
	IPCLazyEnablePeerAccess  = 1
	StreamNonBlocking        = 1
	EventDisableTiming       = 2
	CaptureModeRelaxed       = 2
	CaptureStatusActive      = 1
	CaptureStatusInvalidated = 2
)

// IPCHandle is CUipcMemHandle and hipIpcMemHandle_t.
type IPCHandle struct{ Reserved [64]byte }

// API holds the functions that have the same parameters for both vendors.
type API struct {
	// GetCurrent and SetCurrent bind a thread to a device: by its context in CUDA, by its ordinal in HIP.
	GetCurrent, SetCurrent                                               dl.Func
	MemAlloc, MemFree, MemGetAddressRange                                dl.Func
	MemHostRegister, MemHostUnregister, MemHostGetDevicePointer          dl.Func
	IPCGetMemHandle, IPCOpenMemHandle, IPCCloseMemHandle                 dl.Func
	MemcpyHtoDAsync, MemcpyDtoHAsync, MemsetD8Async                      dl.Func
	ModuleLoadData, ModuleGetFunction, LaunchKernel                      dl.Func
	StreamCreate, StreamDestroy, StreamSynchronize, StreamWaitEvent      dl.Func
	EventCreate, EventDestroy, EventRecord, EventQuery, EventElapsedTime dl.Func
	ExchangeCaptureMode, GetCaptureInfo, BeginCapture, EndCapture        dl.Func
	GraphInstantiate, GraphDestroy, GraphLaunch, GraphExecDestroy        dl.Func

	// These two are optional. ClearError resets a runtime's record of the thread's last error, in which
	// the application would find Shoal's and take it for its own.
	FuncLoad, ClearError dl.Func

	explain func(code int32) Explanation
	// openIPC calls IPCOpenMemHandle, which takes a struct by value.
	openIPC func(result uintptr, handle IPCHandle, flags uint32) int32
}

// Bind looks up a vendor's symbols, which include the functions above.
func (a *API) Bind(library *dl.Library, symbols map[string]*dl.Func, explain func(code int32) Explanation) error {
	if err := library.Bind(symbols); err != nil {
		return err
	}
	a.explain = explain
	purego.RegisterFunc(&a.openIPC, a.IPCOpenMemHandle.Address)
	return nil
}

// Explanation describes an error code. Remedy and Kind may be missing.
type Explanation struct {
	Name, Meaning, Remedy string
	Kind                  error
}

type callError struct {
	call string
	Explanation
}

func (e *callError) Error() string {
	text := fmt.Sprintf("%s: %s (%s)", e.call, e.Name, e.Meaning)
	if e.Remedy != "" {
		text += ": " + e.Remedy
	}
	return text
}

func (e *callError) Unwrap() error { return e.Kind }

// Check turns what a function returned into an error. It belongs on the thread that made the call.
func (a *API) Check(fn dl.Func, code int32) error {
	if code == Success {
		return nil
	}
	a.forgetError()
	return &callError{fn.Name, a.explain(code)}
}

func (a *API) forgetError() {
	if a.ClearError.Address != 0 {
		frame := dl.NewFrame()
		frame.Call(a.ClearError)
		frame.Release()
	}
}

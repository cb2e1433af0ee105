// Package drivertest checks that a driver keeps the contract of package driver, and that its
// compiler gives the names of platform.cuh their meaning.
package drivertest

import (
	_ "embed"
	"os"
	"path/filepath"
	"testing"
	"testing/fstest"

	"github.com/shoal/shoal/internal/device/driver"
)

//go:embed conformance.cu
var conformance []byte

// Subject is a driver under test.
type Subject struct {
	Driver  driver.Driver
	Options driver.Options
	// OneProcess says that the driver's handles mean nothing to another process. Otherwise the test binary is run
	// again as the peer.
	OneProcess  bool
	Application Application
}

// Run tests the subject's first device, and its path to a second if there is one.
func Run(t *testing.T, subject Subject) {
	for _, test := range []struct {
		name string
		run  func(*Rig)
	}{
		{"Devices", testDevices},
		{"Peers", testPeers},
		{"Allocation", testAllocation},
		{"Transfers", testTransfers},
		{"Share", testShare},
		{"ShareInOneProcess", testShareInOneProcess},
		{"Unshareable", testUnshareable},
		{"DamagedHandles", testDamagedHandles},
		{"GPUDirect", testGPUDirect},
		{"ReachOfPeer", testReachOfPeer},
		{"MapBesideSpinningKernel", testMapBesideSpinningKernel},
		{"FreeWaits", testFreeWaits},
		{"BindThread", testBindThread},
		{"ThreadKeepsNoContext", testThreadKeepsNoContext},
		{"Load", testLoad},
		{"Cooperation", testCooperation},
		{"Arithmetic", testArithmetic},
		{"HostHandshake", testHostHandshake},
		{"ConcurrentKernels", testConcurrentKernels},
		{"Events", testEvents},
		{"DefaultStream", testDefaultStream},
		{"WorkBesideSpinningKernel", testWorkBesideSpinningKernel},
		{"Replay", testReplay},
		{"WorkBesideCapture", testWorkBesideCapture},
		{"WorkBesideGlobalCapture", testWorkBesideGlobalCapture},
		{"FailedCapture", testFailedCapture},
		{"HotCallsAllocateNothing", testHotCallsAllocateNothing},
	} {
		t.Run(test.name, func(t *testing.T) { test.run(NewRig(t, subject)) })
	}
}

// Module returns the suite's kernels.
func Module(t testing.TB) driver.Module {
	module := SourceModule(t, string(conformance), "add", "handshake", "cooperate", "exchange", "convert")
	module.Defines = []string{"SCALE=1"}
	return module
}

// SourceModule makes a module of source text, which may include platform.cuh. The test must run
// inside the repository.
func SourceModule(t testing.TB, source string, kernels ...string) driver.Module {
	t.Helper()
	folder, err := os.Getwd()
	for ; err == nil && folder != "/"; folder = filepath.Dir(folder) {
		if platform, err := os.ReadFile(filepath.Join(folder, "internal/engine/gpu/kernels/platform.cuh")); err == nil {
			files := fstest.MapFS{"platform.cuh": {Data: platform}, "test.cu": {Data: []byte(source)}}
			return driver.Module{Files: files, Main: "test.cu", Kernels: kernels}
		}
	}
	t.Fatal("platform.cuh not found: run the test inside the repository")
	return driver.Module{}
}

// Package kernels holds the GPU kernels' source, and the Go view of their arguments.
//
// All kernels are loaded when a communicator is made. Loading later could wait for a peer's spinning
// kernel, or break a capture. So only the commonest sums have code of their own, and one more module
// serves every other type and operation.
package kernels

import (
	"embed"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

//go:embed *.cu *.cuh
var source embed.FS

const (
	float32Sum = iota
	float16Sum
	bfloat16Sum
	anyMath
	numMaths
)

var mathNames = [numMaths]string{"Float32Sum", "Float16Sum", "BFloat16Sum", "AnyMath"}

// Collectives is the kernels for one arithmetic.
type Collectives struct {
	Plan [plan.NumProtocols]driver.Kernel
	// Fused is indexed by call.Kernel, for the exchange kernel and the inline ones.
	Fused [call.InlineExchange + 1]driver.Kernel
	// ShiftedExchange is the exchange kernel for buffers or parts that are not aligned to 16 bytes.
	ShiftedExchange driver.Kernel
}

// Set is every kernel, loaded on one device.
type Set struct {
	collectives                   [numMaths]Collectives
	FewTransfers, ManyTransfers   driver.Kernel
	ShortTransfers                driver.Kernel
	AwaitPeers, Probe, StoreWords driver.Kernel
	Compress, Group, FlaggedGroup driver.Kernel
	Epilogues                     Epilogues
}

// StreamWaits is the kernels of processes that share a GPU without MPS.
type StreamWaits struct{ Plan, End, RingPeers driver.Kernel }

// AcrossHosts is the kernels that only a communicator of several hosts runs.
type AcrossHosts struct {
	twoShot [numMaths]driver.Kernel
	// CodedPlan interprets a plan whose wires between hosts are compressed.
	CodedPlan driver.Kernel
}

// Modules returns what there is to compile.
func Modules() []driver.Module {
	var modules []driver.Module
	for _, math := range mathNames {
		modules = append(modules, driver.Module{
			Files: source, Main: "collectives.cu", Defines: []string{"SHOAL_MATH=" + math},
			Kernels: []string{"plan_ll", "plan_ll128", "plan_simple", "exchange", "inline_one_shot", "inline_two_shot", "inline_exchange", "exchange_shifted"},
		})
	}
	modules = append(modules,
		driver.Module{Files: source, Main: "copies.cu", Kernels: []string{"few_transfers", "many_transfers", "await_peers", "probe", "store_words", "short_transfers"}},
		driver.Module{Files: source, Main: "compress.cu", Kernels: []string{"compress"}}, groupModule())
	return append(modules, epilogueModules()...)
}

// StreamWaitsModule is not among Modules, because few communicators need it.
func StreamWaitsModule() driver.Module {
	return driver.Module{
		Files: source, Main: "stream_waits.cu", Defines: []string{"SHOAL_MATH=AnyMath"},
		Kernels: []string{"pausing_plan", "end_launch", "ring_peers"},
	}
}

// HostsModules are not among Modules, so that a job on one host need not compile them.
func HostsModules() []driver.Module {
	var modules []driver.Module
	for _, math := range mathNames {
		modules = append(modules, driver.Module{
			Files: source, Main: "hosts.cu", Defines: []string{"SHOAL_MATH=" + math}, Kernels: []string{"two_shot_hosts"},
		})
	}
	return append(modules, driver.Module{Files: source, Main: "coded_plan.cu", Kernels: []string{"coded_plan"}})
}

// EveryModule returns all that some communicator may compile.
func EveryModule() []driver.Module {
	return append(append(Modules(), HostsModules()...), ExpertsModule(), StreamWaitsModule(), OneSidedModule(), RemoteModule())
}

// Load makes every kernel of Modules resident on the device.
func Load(device driver.Device, options driver.Options) (*Set, error) {
	loaded, err := device.Load(Modules(), options)
	if err != nil {
		return nil, err
	}
	k := loaded[numMaths]
	set := &Set{FewTransfers: k[0], ManyTransfers: k[1], AwaitPeers: k[2], Probe: k[3], StoreWords: k[4], ShortTransfers: k[5], Compress: loaded[numMaths+1][0]}
	set.Group, set.FlaggedGroup = loaded[numMaths+2][0], loaded[numMaths+2][1]
	set.Epilogues = newEpilogues(loaded[len(loaded)-epilogueModuleCount:])
	for math, k := range loaded[:numMaths] {
		set.collectives[math] = Collectives{
			Plan:            [...]driver.Kernel{plan.LL: k[0], plan.LL128: k[1], plan.Simple: k[2]},
			Fused:           [...]driver.Kernel{call.Exchange: k[3], call.InlineOneShot: k[4], call.InlineTwoShot: k[5], call.InlineExchange: k[6]},
			ShiftedExchange: k[7],
		}
	}
	return set, nil
}

// LoadStreamWaits is Load for StreamWaitsModule.
func LoadStreamWaits(device driver.Device, options driver.Options) (StreamWaits, error) {
	loaded, err := device.Load([]driver.Module{StreamWaitsModule()}, options)
	if err != nil {
		return StreamWaits{}, err
	}
	k := loaded[0]
	return StreamWaits{Plan: k[0], End: k[1], RingPeers: k[2]}, nil
}

// LoadAcrossHosts is Load for HostsModules.
func LoadAcrossHosts(device driver.Device, options driver.Options) (set AcrossHosts, err error) {
	loaded, err := device.Load(HostsModules(), options)
	if err != nil {
		return set, err
	}
	for math := range set.twoShot {
		set.twoShot[math] = loaded[math][0]
	}
	set.CodedPlan = loaded[numMaths][0]
	return set, nil
}

// Argument returns a kernel's argument as the driver takes it.
func Argument[T any](value *T) []byte { return memory.Bytes(unsafe.Slice(value, 1)) }

// For returns the kernels that do a call's arithmetic.
func (s *Set) For(shape *call.Shape) *Collectives { return &s.collectives[mathOf(shape)] }

// Flagged returns kernels whose inline all-reduce has flags, whatever the arithmetic.
func (s *Set) Flagged() *Collectives { return &s.collectives[anyMath] }

// TwoShot returns the one that does a call's arithmetic.
func (a *AcrossHosts) TwoShot(shape *call.Shape) driver.Kernel { return a.twoShot[mathOf(shape)] }

func mathOf(shape *call.Shape) int {
	switch {
	case !shape.Collective.Reduces():
		return float32Sum
	case !shape.IsFloatSum():
		return anyMath
	case shape.Type == reduce.Float16:
		return float16Sum
	case shape.Type == reduce.BFloat16:
		return bfloat16Sum
	}
	return float32Sum
}

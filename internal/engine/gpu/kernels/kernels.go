// Package kernels holds the GPU kernels' source, and the Go view of their arguments.
//
// All kernels are loaded when a communicator is made. Loading later could wait for a peer's spinning
// kernel, or break a capture. So only the commonest sums have code of their own, and one more module
// serves every other type and operation.
package kernels

import (
	"embed"
	"fmt"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

//go:embed *.cu *.cuh
var source embed.FS

// FewTransfersBytes is the size of the argument of Set.FewTransfers.
const FewTransfersBytes = unsafe.Offsetof(TransferArgs{}.Transfers) + FewCapacity*unsafe.Sizeof(Transfer{})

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
	Plan                                              [plan.NumProtocols]driver.Kernel
	AllReduce, InlineFlat, InlineTree, InlineExchange driver.Kernel
}

// Set is every kernel, loaded on one device.
type Set struct {
	collectives                              [numMaths]Collectives
	FewTransfers, ManyTransfers, StoreLayout driver.Kernel
	Compress                                 driver.Kernel
}

// Modules returns what there is to compile.
func Modules() []driver.Module {
	size := func(name string, bytes uintptr) string { return fmt.Sprintf("SHOAL_%s=%d", name, bytes) }
	var modules []driver.Module
	for _, math := range mathNames {
		modules = append(modules, driver.Module{
			Files: source, Main: "collectives.cu",
			Kernels: []string{"plan_ll", "plan_ll128", "plan_simple", "allreduce", "inline_flat", "inline_tree", "inline_exchange"},
			Defines: []string{
				"SHOAL_MATH=" + math,
				size("PLAN_ARGS", unsafe.Sizeof(PlanArgs{})), size("ALLREDUCE_ARGS", unsafe.Sizeof(AllReduceArgs{})),
				size("LINK", unsafe.Sizeof(Link{})), size("STATUS", unsafe.Sizeof(Status{})),
				size("MAILBOX", unsafe.Sizeof(Mailbox{})), size("INLINE_ARGS", unsafe.Sizeof(InlineArgs{})),
			},
		})
	}
	return append(modules, driver.Module{
		Files: source, Main: "copies.cu",
		Kernels: []string{"few_transfers", "many_transfers", "store_layout"},
		Defines: []string{
			size("FEW_TRANSFERS", FewTransfersBytes), size("MANY_TRANSFERS", unsafe.Sizeof(TransferArgs{})),
			size("LAYOUT_ARGS", unsafe.Sizeof(LayoutArgs{})),
		},
	}, compressModule())
}

// Load makes every kernel resident on the device.
func Load(device driver.Device, options driver.Options) (*Set, error) {
	loaded, err := device.Load(Modules(), options)
	if err != nil {
		return nil, err
	}
	copies := loaded[numMaths]
	set := &Set{FewTransfers: copies[0], ManyTransfers: copies[1], StoreLayout: copies[2], Compress: loaded[numMaths+1][0]}
	for math, k := range loaded[:numMaths] {
		set.collectives[math] = Collectives{
			Plan:      [plan.NumProtocols]driver.Kernel{plan.LL: k[0], plan.LL128: k[1], plan.Simple: k[2]},
			AllReduce: k[3], InlineFlat: k[4], InlineTree: k[5], InlineExchange: k[6],
		}
	}
	return set, nil
}

// For returns the kernels that do a call's arithmetic.
func (s *Set) For(shape *call.Shape) *Collectives {
	if !shape.Collective.Reduces() {
		return &s.collectives[float32Sum]
	}
	if (shape.Op == reduce.Sum || shape.Op == reduce.Avg) && shape.Form&call.PreMultiplied == 0 {
		switch shape.Type {
		case reduce.Float32:
			return &s.collectives[float32Sum]
		case reduce.Float16:
			return &s.collectives[float16Sum]
		case reduce.BFloat16:
			return &s.collectives[bfloat16Sum]
		}
	}
	return &s.collectives[anyMath]
}

package kernels

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
)

// ExpertSlots is how many rounds of a block's tokens or rows can be under way.
const ExpertSlots = 3

// Up to FewTokens of each rank travel with flags, which doubles their length but spares a fence. All ranks together may then
// have MaxFewEntries.
const (
	FewTokens     = 16
	MaxFewEntries = 1024
)

// ExpertArgs is the argument of the kernels of dispatch and combine. Its fields are those of call.ExpertSet and
// call.ExpertCall, apart from the last few.
type ExpertArgs struct {
	Collective `c:"call"`

	Experts, Local, TopK, Hidden, MaxTokens, MaxRows, Ranks, Rank, Seal uint32
	EntriesBytes, RowBytes, WireBytes                                   uint32
	RowType, TokenCount, RowLimit, IndexBytes                           uint32

	Tokens, IDs, Rows, Outputs       driver.Ptr                 `c:"char*"`
	Weights, Scales, WeightGradients driver.Ptr                 `c:"float*"`
	Counts, Routing, Own             driver.Ptr                 `c:"u32*"`
	Places, Starts                   [call.NumOrders]driver.Ptr `c:"u32*"`
	Entries, TokenSide, ExpertSide   driver.Ptr                 `c:"char*"`
	Layouts                          driver.Ptr                 `c:"i64*"`
	AllWeights, Dots, OwnDots        driver.Ptr                 `c:"float*"`

	// Buffers says where peers find the rows of a combine, as its input.
	Buffers BufferDescriptor
	// Step is a call.ExpertStep. RoundTokens is how many of a rank's tokens a block of a fused kernel takes in one round.
	Step, RoundTokens uint32
	// FewTokens is the set's own limit. A token has Columns of a pack for each lane, and each has room for UnitParts with flags.
	FewTokens, Columns, UnitParts uint32
	// Regions lists each rank's memory for a fused kernel, on the device so that it can move under a graph. A block's share
	// has BlockBytes: FlaggedBytes for a few tokens, ExpertSlots slots of RoundBytes, and every rank's entries.
	FlaggedBytes, RoundBytes, BlockBytes uint64
	Regions                              driver.Ptr `c:"char**"`
}

// Experts is the kernels of dispatch and combine. The first two are fused.
type Experts struct{ Dispatch, Combine, Step driver.Kernel }

// ExpertsModule is not among Modules, because only programs with experts need it.
func ExpertsModule() driver.Module {
	return driver.Module{Files: source, Main: "experts.cu", Kernels: []string{"dispatch", "combine", "expert_step"}}
}

// LoadExperts is Load for ExpertsModule.
func LoadExperts(device driver.Device, options driver.Options) (Experts, error) {
	loaded, err := device.Load([]driver.Module{ExpertsModule()}, options)
	if err != nil {
		return Experts{}, err
	}
	k := loaded[0]
	return Experts{Dispatch: k[0], Combine: k[1], Step: k[2]}, nil
}

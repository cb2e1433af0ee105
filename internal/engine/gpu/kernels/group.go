package kernels

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/health"
)

// GroupCapacity is the most calls in one launch. The flight recorders of ranks that are a launch apart still overlap.
const GroupCapacity = health.FlightRecorderLength / 2

// Roles says what a rank does in one call of a group. Each field has a bit for each rank, this one included.
type Roles struct {
	// It sends terms to the Targets, and gets them from the Sources.
	Targets, Sources uint8
	// In a call of two shots, it sends the result for its chunk to the Readers, and gets those of the Owners.
	Readers, Owners uint8
}

// GroupedCall is one collective of a group.
type GroupedCall struct {
	Shape  call.Packed
	Hash   uint64
	Buffer [2]driver.Ptr `c:"char*"` // by place
	// Start is where its chunks lie in the stream that each pair of ranks exchanges. Bytes is the longer buffer's length.
	Start, ChunkBytes, Bytes uint32
	Roles                    `c:"roles"`
	Pattern, Type, Op        uint8
	Divisor                  uint8
	Root                     uint32
}

// BytesSent returns how much of the call's data a rank sends to a peer.
func (g *GroupedCall) BytesSent(rank, peer int) uint32 {
	chunk := func(index int) uint32 { return min(g.ChunkBytes, g.Bytes-min(g.Bytes, uint32(index)*g.ChunkBytes)) }
	term := chunk(peer * int(g.Pattern&SendsEach))
	return uint32(g.Targets>>peer&1)*term + uint32(g.Readers>>peer&1)*chunk(rank)
}

// GroupArgs is the argument of Set.Group. Collective describes the first call, but its slices are those of the stream.
type GroupArgs struct {
	Collective `c:"call"`
	// GroupHash covers all the calls.
	GroupHash          uint64
	Count, StreamBytes uint32
	// Shots is 2 if any call has two, and otherwise 1.
	Shots, _  uint32
	BytesSent [MaxInlineRanks]uint32
	Calls     [GroupCapacity]GroupedCall
}

func groupModule() driver.Module {
	return driver.Module{Files: source, Main: "group.cu", Kernels: []string{"group", "flagged_group"}}
}

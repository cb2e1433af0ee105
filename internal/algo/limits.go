package algo

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
)

// Slots is the room that an engine has for one slice of a plan.
type Slots struct {
	// Bytes is the longest message that every link takes.
	Bytes int
	// LeastBytes is the shortest slice that gets a block of its own across the network.
	LeastBytes int
	// ScratchBytes is a channel's scratch, and ScratchSliceBytes the length of each chunk of it. Zero is no limit.
	ScratchBytes, ScratchSliceBytes int
}

// These stand in until a communicator has given its own.
var (
	typicalHostSlots = Slots{Bytes: 64 << 10, ScratchSliceBytes: 2 << 10}
	typicalGPUSlots  = Slots{Bytes: 64 << 10, LeastBytes: 32 << 10, ScratchBytes: 128 << 10}
)

// sliceBytes returns the longest slice of a program, or zero if it does not fit.
func (s Slots) sliceBytes(p *plan.Program) int {
	bytes := p.SliceBytes(s.Bytes)
	switch {
	case p.Scratch == 0:
		return bytes
	case s.ScratchSliceBytes == 0:
		return min(bytes, s.ScratchBytes/p.Scratch&^(call.ChunkAlignment-1))
	}
	if bytes = min(bytes, s.ScratchSliceBytes); s.ScratchBytes > 0 && bytes*p.Scratch > s.ScratchBytes {
		return 0
	}
	return bytes
}

// stripes returns how many slices of a plan with one channel are under way together.
func (m *Machine) stripes() int {
	if m.GPUs == nil || m.GPUs.HostPeers {
		return 1
	}
	return max(1, m.GPUs.Blocks)
}

// reaches reports whether a channel may talk to so many ranks.
func (m *Machine) reaches(peers int) bool {
	return m.GPUs == nil || min(peers, m.Ranks-1) <= plan.MaxPeers
}

// treePeers is a parent and two children.
const treePeers = 3

// narrowed divides hosts that are too large for a ring or a tree on GPUs, since an owner talks to its whole host.
func narrowed(hostOf []int) []int {
	hosts := SpreadOf(hostOf)
	if !hosts.Several() || min(hosts.Most-1+treePeers, hosts.Ranks-1) <= plan.MaxPeers {
		return hostOf
	}
	shares, seen, divided := call.CeilDiv(hosts.Most, plan.MaxPeers/2), map[int]int{}, make([]int, len(hostOf))
	for rank, host := range hostOf {
		divided[rank] = host*shares + seen[host]/call.CeilDiv(hosts.Most, shares)
		seen[host]++
	}
	return divided
}

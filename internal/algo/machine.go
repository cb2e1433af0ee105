// Package algo is the registry of algorithms, and the cost model that selection and the simulator share.
// An entry says what its algorithm promises, what work it asks of the links, and which kernel runs it.
package algo

// Transport is what joins two ranks.
type Transport uint8

// The transports, in order of preference.
const (
	// Fabric is peer memory on the same GPU, or over NVLink or xGMI. Kernels may read it, and lines arrive whole.
	Fabric Transport = iota
	// PCIe is peer memory that kernels only write.
	PCIe
	// SharedHost is host memory that both ranks map.
	SharedHost
	Network
	NumTransports
)

// GPUs is what selection knows of a communicator's GPU engines. It is the same on every rank.
type GPUs struct {
	// Uses says which transports join some pair of ranks.
	Uses [NumTransports]bool
	// Domains numbers each rank's P2P domain: the ranks that its kernels reach without the network. It is nil if
	// there is one.
	Domains []int
	// HostRanks is the size of each domain where the two-shot kernel can run across them, and otherwise zero.
	HostRanks int
	// Blocks is the most that one kernel has.
	Blocks int
	// InlineBytes is the longest chunk that the inline kernels take, or -1 if they cannot run. A float all-reduce's may be
	// twice as long, or FlaglessBytes if that is more.
	InlineBytes, FlaglessBytes int
	// SegmentBytes is what a warp moves at once, and BlockWarps the most warps that a block has.
	SegmentBytes, BlockWarps int
	// PairGBps is the rate of the slowest link in a P2P domain, and EgressGBps what a GPU's links carry together.
	PairGBps, EgressGBps float64
	// RoundTrip is that of a flag on the slowest link in a P2P domain, in microseconds.
	RoundTrip float64
	// CDNA says that some of the GPUs are AMD's.
	CDNA bool
	// StreamWaits says that processes take turns on a GPU, so that only the interpreter and the simple protocol run.
	StreamWaits bool
	// HostPeers says that some ranks have no GPU, so that messages are cut as the host engine cuts them.
	HostPeers bool
}

// Only reports whether every pair of ranks is joined by the transport.
func (g *GPUs) Only(t Transport) bool {
	for other, used := range g.Uses {
		if used && Transport(other) != t {
			return false
		}
	}
	return true
}

package call

import (
	"unsafe"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// Call is one rank's arguments, checked, with the route that selection chose.
type Call struct {
	Shape
	Src, Dst Region
	Operands
	// Scalar is the factor of a pre-multiplied sum, unless DeviceScalar points to it.
	Scalar       uint64
	DeviceScalar uintptr
	// Layout is set when the form is PerRankCounts.
	Layout *Layout
	// Route is nil for a send, a receive, or a call that is compressed between all ranks.
	Route *Route
	// Kernel is selection's choice for a call on a GPU.
	Kernel Kernel
	// These are for the form Tagged. A receive stores the sender's rank in Source, unless that is nil.
	Tag    int32
	Source *int32
}

// Region is a caller's buffer. The engine that gets the call knows which address to use.
type Region struct {
	Host   unsafe.Pointer
	Device uintptr
	Bytes  int
}

// Address returns where the region starts, in whichever memory it is.
func (r *Region) Address() uintptr { return uintptr(r.Host) | r.Device }

// Layout places the parts of both buffers, indexed by plan.Input and plan.Output.
type Layout struct {
	Parts [2][]Part
	// Counts and Offsets replace Parts when they are in device memory: int64 elements, one per rank.
	Counts, Offsets [2]uintptr
}

// Longest returns the largest count among Parts.
func (l *Layout) Longest() int {
	longest := 0
	for _, parts := range l.Parts {
		for _, part := range parts {
			longest = max(longest, part.Count)
		}
	}
	return longest
}

// Part is a range of a buffer, in elements.
type Part struct{ Offset, Count int }

// Route is a rank's program for some calls. It belongs to one engine of one communicator.
type Route struct {
	Program *plan.Program
	// ExactChunks keeps the chunks of a part equal, as plans from files need, instead of aligned.
	ExactChunks bool
	// Compressed says that the wires that leave Program.Host are compressed. Chunks and slices are then whole blocks.
	Compressed bool
	// Compiled is the engine's own form of the program, made on first use.
	Compiled any
}

// ChunkAlignment lets every chunk of an aligned buffer use the widest accesses.
const ChunkAlignment = 16

// ChunkBytes returns the distance between the chunks of a part. The last ones may be short or empty.
func (r *Route) ChunkBytes(partBytes int) int {
	slices := r.Program.ChunksPerPart
	switch {
	case slices == 1:
		return partBytes
	case r.ExactChunks:
		return partBytes / slices
	case r.Compressed:
		return RoundUp(CeilDiv(partBytes, slices), CompressedAlignment)
	}
	return AlignedChunkBytes(partBytes, slices)
}

// AlignedChunkBytes returns the distance between the chunks into which a built-in plan cuts a part, if it cuts it.
func AlignedChunkBytes(partBytes, chunks int) int {
	return RoundUp(CeilDiv(partBytes, chunks), ChunkAlignment)
}

// PartBytes returns the length of each part, or of the longest.
func (s *Shape) PartBytes() int { return s.Count * s.Type.Size() }

// Divisor returns what the move that completes a reduction divides by, or zero.
func (s *Shape) Divisor(ranks int) int {
	if s.Op == reduce.Avg {
		return ranks
	}
	return 0
}

// CeilDiv returns a/b, rounded up.
func CeilDiv(a, b int) int { return (a + b - 1) / b }

// RoundUp returns the first multiple of unit that is at least n.
func RoundUp(n, unit int) int { return CeilDiv(n, unit) * unit }

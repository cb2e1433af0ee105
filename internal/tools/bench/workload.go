// Package bench times collectives and checks every element of their results. It serves `shoal bench`
// and the comparisons with other libraries.
package bench

import (
	"fmt"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// SendRecv stands for a group in which each rank sends to the next and receives from the one before.
const SendRecv = plan.Send

// ParseCollective reads the name of a collective that can be measured.
func ParseCollective(name string) (plan.Collective, error) {
	if name == CollectiveName(SendRecv) {
		return SendRecv, nil
	}
	c, err := plan.ParseCollective(name)
	if err != nil || c > plan.Scatter {
		return 0, fmt.Errorf("unknown collective %q: use allreduce, allgather, reducescatter, broadcast, "+
			"reduce, alltoall, gather, scatter or sendrecv", name)
	}
	return c, nil
}

// CollectiveName is the inverse of ParseCollective.
func CollectiveName(c plan.Collective) string {
	if c == SendRecv {
		return "sendrecv"
	}
	return c.String()
}

// Workload is one call, as all ranks see it.
type Workload struct {
	Collective plan.Collective
	Type       reduce.Type
	Op         reduce.Op
	Root       int
	Ranks      int
	Count      int // elements in one part
}

// Sized returns the workload with the most elements for which neither buffer exceeds bytes.
func (w Workload) Sized(bytes int) Workload {
	w.Count = bytes / w.Type.Size() / max(w.Collective.Parts(w.Ranks))
	return w
}

// Bytes returns the length of the longer buffer, which is what nccl-tests calls the size.
func (w Workload) Bytes() int { return w.partBytes() * max(w.Collective.Parts(w.Ranks)) }

// BufferBytes returns the lengths of the input and the output.
func (w Workload) BufferBytes() (input, output int) {
	input, output = w.Collective.Parts(w.Ranks)
	return input * w.partBytes(), output * w.partBytes()
}

func (w Workload) partBytes() int { return w.Count * w.Type.Size() }

// BusFactor converts size over time into what each link must carry, as nccl-tests does.
func (w Workload) BusFactor() float64 { return w.Collective.BusFactor(w.Ranks) }

// WorksInPlace reports whether one buffer can be both input and output.
func (w Workload) WorksInPlace() bool { return w.Collective != SendRecv }

// Neighbours returns a rank's peers in SendRecv.
func (w Workload) Neighbours(rank int) (to, from int) {
	return (rank + 1) % w.Ranks, (rank + w.Ranks - 1) % w.Ranks
}

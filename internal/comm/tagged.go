package comm

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// fromAnyRank reports whether the request is a receive that names no peer.
func (r *Request) fromAnyRank() bool {
	return r.Tagged && r.Collective == plan.Recv && r.Root == call.AnyRank
}

// checkHostOnly admits what only the host engine offers: tags, and the types that kernels lack.
func (c *Comm) checkHostOnly(r *Request, out *call.Call, onDevice bool) error {
	withKernels := onDevice || c.parts.Mixed()
	switch {
	case out.Type >= reduce.NumTypes && withKernels:
		return fault.Invalidf("GPUs have no arithmetic on %v; convert the elements to 32 bits, or move them as bytes", out.Type)
	case !r.Tagged:
		return nil
	case withKernels || !out.IsTransfer():
		return fault.Invalidf("tags are for sends and receives on host memory; leave the tag out")
	}
	out.Form, out.Tag = out.Form|call.Tagged, r.Tag
	if r.Collective == plan.Recv {
		out.Source = r.Source
	}
	return nil
}

package comm

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/quant"
	"github.com/shoal/shoal/internal/reduce"
)

// These keep indexes within 32 bits on a GPU.
const (
	maxHidden     = 1 << 20
	maxAllEntries = 1 << 28
)

// ExpertRequest is a call for experts as the user made it. A buffer that the call does not use is the zero Buffer.
type ExpertRequest struct {
	// Collective is plan.Dispatch, plan.Combine or plan.CombineGradient.
	Collective plan.Collective
	// In a gradient, Tokens and Rows hold gradients, and Outputs the rows that were combined.
	Tokens, IDs, Weights, Rows, Scales, Counts, Routing, Outputs, WeightGradients Buffer
}

// checkExpertConfig also gives MaxRows its default.
func checkExpertConfig(s *call.ExpertSet) error {
	switch {
	case s.Experts < 1 || s.Experts > call.MaxExperts || s.Experts%s.Ranks != 0:
		return fault.Invalidf("there are %d experts; state a multiple of the %d ranks, up to %d", s.Experts, s.Ranks, call.MaxExperts)
	case s.TopK < 1 || s.TopK > call.MaxTopK:
		return fault.Invalidf("a token has %d experts; state from 1 to %d", s.TopK, call.MaxTopK)
	case !quant.AppliesTo(s.Type):
		return fault.Invalidf("the tokens hold %v; use bfloat16, float16 or float32", s.Type)
	case s.Hidden < 1 || s.Hidden > maxHidden || s.RowBytes()%call.ChunkAlignment != 0:
		return fault.Invalidf("a token has %d elements; state a multiple of %d, up to %d", s.Hidden, call.ChunkAlignment/s.Type.Size(), maxHidden)
	case s.MaxTokens < 1 || s.MaxTokens > maxAllEntries/s.Ranks/s.TopK:
		return fault.Invalidf("a rank has at most %d tokens; state from 1 to %d", s.MaxTokens, maxAllEntries/s.Ranks/s.TopK)
	case s.MaxRows < 0 || s.MaxRows > maxAllEntries:
		return fault.Invalidf("a rank has at most %d rows; state from 1 to %d, or 0 for the worst case", s.MaxRows, maxAllEntries)
	case s.MaxRows == 0:
		s.MaxRows = s.Ranks * s.MaxTokens * min(s.TopK, s.Local())
	}
	return nil
}

func (x *Experts) checkOptions(o *Options) error {
	switch {
	case x.closed:
		return fault.Invalidf("the experts are closed; make new ones, or close them after their last call")
	case o.Group != nil || o.HasFactor || o.Algorithm != 0 || o.Protocol != 0 || o.Compression != 0:
		return fault.Invalidf("dispatch and combine take only the options OnStream, Async and Explain; for 8-bit floats, give the rows that type")
	case x.gpu == nil && (o.HasStream || o.Handle != nil):
		return fault.Invalidf("for experts, OnStream and Async need a GPU; on the host, make the call in a goroutine")
	}
	return nil
}

// expertBuffers checks a call's buffers one by one, and keeps the first error.
type expertBuffers struct {
	onDevice bool
	err      error
	count    int
	taken    [8]struct {
		name    string
		region  call.Region
		written bool
	}
}

// take checks a buffer of count elements. Those of rows and tokens must be aligned for a GPU's widest accesses.
func (e *expertBuffers) take(name string, b *Buffer, t reduce.Type, count int, written, wide bool) call.Region {
	region, alignment := b.region(), t.Size()
	if wide && e.onDevice {
		alignment = call.ChunkAlignment
	}
	switch {
	case e.err != nil || !b.Made && count == 0:
	case b.check(name) != nil:
		e.err = b.check(name)
	case b.Type != t || b.Count != count:
		e.err = fault.Invalidf("the buffer of %s has %d x %v; pass %d x %v", name, b.Count, b.Type, count, t)
	case b.OnDevice != e.onDevice:
		e.err = fault.Invalidf("the buffer of %s is not in the experts' kind of memory; put all on the GPU, or all on the host", name)
	case count > 0 && b.Pointer()%uintptr(alignment) != 0:
		e.err = fault.Invalidf("the buffer of %s is not aligned; start it at a multiple of %d bytes", name, alignment)
	}
	for _, other := range e.taken[:e.count] {
		if e.err == nil && (written || other.written) && overlap(&region, &other.region) {
			e.err = fault.Invalidf("the buffers of %s and %s overlap; keep them apart", other.name, name)
		}
	}
	taken := &e.taken[e.count]
	taken.name, taken.region, taken.written = name, region, written
	e.count++
	return region
}

// check turns a request into x.call. A batch that is too large fails the communicator, because only this rank sees the
// mistake and the others would wait for it.
func (x *Experts) check(r *ExpertRequest) error {
	set, c, buffers := &x.set, &x.call, expertBuffers{onDevice: x.gpu != nil}
	dispatches, combines := r.Collective == plan.Dispatch, r.Collective == plan.Combine
	if r.Tokens.Count%set.Hidden != 0 || r.Rows.Count%set.Hidden != 0 {
		return fault.Invalidf("the tokens have %d elements and the rows %d; make both multiples of the stated %d",
			r.Tokens.Count, r.Rows.Count, set.Hidden)
	}
	rows := r.Rows.Count / set.Hidden
	c.Collective, c.RowType, c.TokenCount, c.RowLimit = r.Collective, set.Type, r.Tokens.Count/set.Hidden, min(rows, set.MaxRows)
	entries, scales := c.TokenCount*set.TopK, 0
	if dispatches && (r.Rows.Type == reduce.Float8E4M3 || r.Rows.Type == reduce.Float8E4M3FNUZ) {
		if set.Hidden%call.ScaledLength != 0 {
			return fault.Invalidf("a token has %d elements; for rows of 8-bit floats, state a multiple of %d", set.Hidden, call.ScaledLength)
		}
		c.RowType, scales = r.Rows.Type, r.Rows.Count/call.ScaledLength
	}
	c.Tokens = buffers.take("tokens", &r.Tokens, set.Type, r.Tokens.Count, combines, true)
	c.Rows = buffers.take("rows", &r.Rows, c.RowType, r.Rows.Count, !combines, true)
	c.Routing = buffers.take("routing", &r.Routing, reduce.Int32, set.RoutingLength, dispatches, false)
	switch {
	case dispatches:
		index := reduce.Int32
		if r.IDs.Type == reduce.Int64 {
			index = reduce.Int64
		}
		c.IDs, c.IndexBytes = buffers.take("expert IDs", &r.IDs, index, entries, false, false), index.Size()
		c.Scales = buffers.take("scales", &r.Scales, reduce.Float32, scales, true, false)
		c.Counts = buffers.take("counts", &r.Counts, reduce.Int32, set.Local(), true, false)
	case !combines:
		c.Outputs = buffers.take("outputs", &r.Outputs, set.Type, r.Rows.Count, false, true)
		c.WeightGradients = buffers.take("weights' gradients", &r.WeightGradients, reduce.Float32, entries, true, false)
		fallthrough
	case r.Weights.Made:
		c.Weights = buffers.take("weights", &r.Weights, reduce.Float32, entries, false, false)
	}
	if buffers.err == nil && c.TokenCount > set.MaxTokens {
		return x.comm.parts.Monitor.Fail(fault.Invalidf("it has %d tokens, but the stated capacity is %d; raise that, or split the batch",
			c.TokenCount, set.MaxTokens))
	}
	return buffers.err
}

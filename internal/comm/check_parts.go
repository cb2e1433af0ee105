package comm

import (
	"cmp"
	"slices"
	"sync"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// layoutPool spares calls with per-rank counts an allocation. The engines keep no reference to one.
var layoutPool = sync.Pool{New: func() any { return new(call.Layout) }}

func recycleLayout(c *call.Call) {
	if c.Layout != nil {
		layoutPool.Put(c.Layout)
	}
}

// checkParts gives a call with per-rank counts its layout.
func (c *Comm) checkParts(r *Request, out *call.Call, onDevice bool) error {
	layout := layoutPool.Get().(*call.Layout)
	*layout = call.Layout{Parts: [2][]call.Part{layout.Parts[0][:0], layout.Parts[1][:0]}}
	out.Layout, out.Form = layout, call.PerRankCounts
	if r.Layouts == nil {
		return c.checkCounts(r, out)
	}
	if overlap(&out.Src, &out.Dst) {
		return fault.Invalidf("the buffers of AllToAllV overlap; keep them apart")
	}
	layoutOnDevice := r.Layouts[0].Counts.OnDevice
	for place, given := range r.Layouts {
		for _, b := range [...]Buffer{given.Counts, given.Offsets} {
			if b.Type != reduce.Int64 || b.Count != c.size {
				return fault.Invalidf("a layout has %d x %v; give Counts and Offsets one int64 for each of the %d ranks", b.Count, b.Type, c.size)
			}
			if b.OnDevice != layoutOnDevice || b.OnDevice && !onDevice || b.Pointer()%8 != 0 {
				return fault.Invalidf("keep all counts and offsets in host memory, or all on the GPU with the buffers, 8-byte aligned")
			}
		}
		layout.Counts[place], layout.Offsets[place] = given.Counts.Device, given.Offsets.Device
	}
	if layoutOnDevice {
		return nil
	}
	return c.checkHostLayouts(r, layout)
}

// checkCounts lays the parts of an all-gather or a reduce-scatter end to end.
func (c *Comm) checkCounts(r *Request, out *call.Call) error {
	if len(r.Counts) != c.size {
		return fault.Invalidf("there are %d counts; pass one for each of the %d ranks", len(r.Counts), c.size)
	}
	one, all, oneBuffer, allBuffer := plan.Input, plan.Output, &r.Src, &r.Dst
	if r.Collective == plan.ReduceScatter {
		one, all, oneBuffer, allBuffer = all, one, allBuffer, oneBuffer
	}
	parts, total := &out.Layout.Parts, 0
	for rank, count := range r.Counts {
		if count < 0 || count > allBuffer.Count {
			return fault.Invalidf("the count for rank %d is %d; keep it from 0 to the buffer's %d elements", rank, count, allBuffer.Count)
		}
		parts[all] = append(parts[all], call.Part{Offset: total, Count: count})
		total, out.Count = total+count, max(out.Count, count)
	}
	own := parts[all][c.rank]
	if total != allBuffer.Count || own.Count != oneBuffer.Count {
		return fault.Invalidf("the counts add up to %d and this rank's is %d, but the buffers have %d and %d elements; make "+
			"them agree", total, own.Count, allBuffer.Count, oneBuffer.Count)
	}
	parts[one] = append(parts[one], call.Part{Count: own.Count})
	return checkOverlap(out, own.Offset*out.Type.Size())
}

func (c *Comm) checkHostLayouts(r *Request, layout *call.Layout) error {
	for place, limit := range [...]int{plan.Input: r.Src.Count, plan.Output: r.Dst.Count} {
		counts, _ := Elements[int](r.Layouts[place].Counts) // their type and alignment have been checked
		offsets, _ := Elements[int](r.Layouts[place].Offsets)
		for rank, count := range counts {
			if count != 0 && (count < 0 || offsets[rank] < 0 || count > limit || offsets[rank] > limit-count) {
				return fault.Invalidf("the %s part for rank %d, a count of %d at offset %d, does not fit a buffer of %d elements",
					[...]string{"source", "destination"}[place], rank, count, offsets[rank], limit)
			}
			layout.Parts[place] = append(layout.Parts[place], call.Part{Offset: offsets[rank], Count: count})
		}
	}
	if sent, received := layout.Parts[plan.Input][c.rank].Count, layout.Parts[plan.Output][c.rank].Count; sent != received {
		return fault.Invalidf("the rank sends itself %d elements but receives %d; make them equal", sent, received)
	}
	parts := layout.Parts[plan.Output]
	if !ascending(parts) && !ascending(slices.SortedFunc(slices.Values(parts), byOffset)) {
		return fault.Invalidf("parts of the destination overlap; give each rank its own range")
	}
	return nil
}

func byOffset(a, b call.Part) int { return cmp.Compare(a.Offset, b.Offset) }

// ascending reports whether each part that is not empty starts after the earlier ones end.
func ascending(parts []call.Part) bool {
	end := 0
	for _, part := range parts {
		if part.Count == 0 {
			continue
		}
		if part.Offset < end {
			return false
		}
		end = part.Offset + part.Count
	}
	return true
}

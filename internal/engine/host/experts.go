package host

import (
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/reduce"
)

// Experts takes the steps of dispatch and combine on host memory, with the messages and the bits of the GPU's kernels.
// It is for one goroutine at a time.
type Experts struct {
	set       *call.ExpertSet
	local     int
	workspace []byte
	sorting   []uint32
	// These are those of one token.
	terms   [call.MaxTopK]unsafe.Pointer
	weights [call.MaxTopK]float32
}

// NewExperts takes a set that is not fused.
func NewExperts(set *call.ExpertSet) (x *Experts, err error) {
	x = &Experts{set: set, local: set.Local(), sorting: make([]uint32, set.Experts+2)}
	x.workspace, err = memory.MapPrivate(set.WorkspaceBytes)
	return x, err
}

// Free gives the workspace back.
func (x *Experts) Free() error {
	workspace := x.workspace
	if x.workspace = nil; workspace == nil {
		return nil
	}
	return memory.Unmap(workspace)
}

// Workspace returns the start of the set's workspace.
func (x *Experts) Workspace() unsafe.Pointer { return unsafe.Pointer(&x.workspace[0]) }

func (x *Experts) at(part call.Part) unsafe.Pointer { return unsafe.Add(x.Workspace(), part.Offset) }

func (x *Experts) region(part call.Part) call.Region {
	return call.Region{Host: x.at(part), Bytes: part.Count}
}

func elementsOf[T any](r call.Region) []T {
	var zero T
	return unsafe.Slice((*T)(r.Host), r.Bytes/int(unsafe.Sizeof(zero)))
}

// rowIn returns one of a region's rows, or nil if it has none at that place.
func rowIn(r call.Region, place uint32, bytes int) unsafe.Pointer {
	if (int(place)+1)*bytes > r.Bytes {
		return nil
	}
	return unsafe.Add(r.Host, int(place)*bytes)
}

func copyRow(to, from unsafe.Pointer, bytes int) {
	if to != nil && from != nil {
		reduce.Copy(to, from, bytes)
	}
}

// Step takes one step of a call.
func (x *Experts) Step(c *call.ExpertCall, step call.ExpertStep) (err error) {
	r := routing{x.set, elementsOf[uint32](c.Routing)}
	switch {
	case step == call.ListEntries && c.IndexBytes == 8:
		return listEntries[int64](x, c)
	case step == call.ListEntries:
		return listEntries[int32](x, c)
	case step == call.PackTokens && c.IndexBytes != 0:
		err = x.route(r, c)
	default:
		err = r.check(c)
	}
	if err != nil {
		return err
	}
	switch step {
	case call.PackTokens:
		x.packTokens(r, c)
	case call.UnpackTokens:
		x.unpackTokens(r, c)
	case call.PackRows:
		x.packRows(r, c)
	case call.AddRows:
		x.addRows(r, c)
	case call.ListWeights:
		copy(elementsOf[float32](x.region(x.set.Weights))[x.set.Rank*x.set.MaxEntries():], elementsOf[float32](c.Weights))
	case call.WeighRows:
		x.weighRows(r, c)
	default:
		copy(elementsOf[float32](c.WeightGradients), elementsOf[float32](x.region(x.set.OwnDots)))
	}
	return nil
}

// packTokens leaves the rank's tokens for its own experts where they are, unless they are encoded.
func (x *Experts) packTokens(r routing, c *call.ExpertCall) {
	x.writeLayouts(r, c, call.TokensOut, call.TokensIn)
	set, bytes, encodes := x.set, x.set.WireBytes(c.RowType), c.RowType != x.set.Type
	own, out, in := r.own(), r.places(call.TokensOut, set.Rank), r.places(call.TokensIn, set.Rank)
	for token := range c.TokenCount {
		from, ready := rowIn(c.Tokens, uint32(token), set.RowBytes()), !encodes
		for entry := token * set.TopK; entry < (token+1)*set.TopK; entry++ {
			var to unsafe.Pointer
			if int(own[entry])/x.local != set.Rank {
				to = rowIn(x.region(set.TokenSide), out[entry], bytes)
			} else if encodes {
				to = rowIn(x.region(set.ExpertSide), in[entry], bytes)
			}
			if ready || to == nil {
				copyRow(to, from, bytes)
				continue
			}
			scales := unsafe.Slice((*float32)(unsafe.Add(to, set.Hidden)), set.Hidden/call.ScaledLength)
			reduce.BlockScale(set.Type, c.RowType, to, scales, from, call.ScaledLength)
			from, ready = to, true
		}
	}
}

func (x *Experts) unpackTokens(r routing, c *call.ExpertCall) {
	set, wireBytes, rowBytes := x.set, x.set.WireBytes(c.RowType), x.set.Hidden*c.RowType.Size()
	encodes, scaleBytes := c.RowType != set.Type, 4*set.Hidden/call.ScaledLength
	for peer := range set.Ranks {
		var token unsafe.Pointer
		in := r.places(call.TokensIn, peer)
		for entry, row := range r.places(call.ByExpert, peer) {
			switch {
			case row == call.Nowhere:
				continue
			case peer == set.Rank && !encodes:
				token = rowIn(c.Tokens, uint32(entry/set.TopK), rowBytes)
			case in[entry] != call.Nowhere:
				token = rowIn(x.region(set.ExpertSide), in[entry], wireBytes)
			}
			if copyRow(rowIn(c.Rows, row, rowBytes), token, rowBytes); encodes && token != nil {
				copyRow(rowIn(c.Scales, row, scaleBytes), unsafe.Add(token, rowBytes), scaleBytes)
			}
		}
	}
}

func (x *Experts) packRows(r routing, c *call.ExpertCall) {
	x.writeLayouts(r, c, call.RowsOut, call.RowsIn)
	bytes := x.set.RowBytes()
	for peer := range x.set.Ranks {
		if peer == x.set.Rank {
			continue
		}
		out := r.places(call.RowsOut, peer)
		for entry, row := range r.places(call.ByExpert, peer) {
			copyRow(rowIn(x.region(x.set.ExpertSide), out[entry], bytes), rowIn(c.Rows, row, bytes), bytes)
		}
	}
}

func (x *Experts) addRows(r routing, c *call.ExpertCall) {
	set, bytes, weights := x.set, x.set.RowBytes(), elementsOf[float32](c.Weights)
	own, kept, in := r.own(), r.places(call.ByExpert, set.Rank), r.places(call.RowsIn, set.Rank)
	for token := range c.TokenCount {
		count := 0
		for entry := token * set.TopK; entry < (token+1)*set.TopK; entry++ {
			x.terms[count], x.weights[count] = rowIn(x.region(set.TokenSide), in[entry], bytes), 1
			if int(own[entry])/x.local == set.Rank {
				x.terms[count] = rowIn(c.Rows, kept[entry], bytes)
			}
			if len(weights) > 0 {
				x.weights[count] = weights[entry]
			}
			if x.terms[count] != nil {
				count++
			}
		}
		reduce.WeightedSum(set.Type, rowIn(c.Tokens, uint32(token), bytes), x.terms[:count], x.weights[:], set.Hidden)
	}
	clear(x.terms[:])
}

// weighRows makes the rows, which hold their tokens' gradients, those of the experts' outputs.
func (x *Experts) weighRows(r routing, c *call.ExpertCall) {
	set, bytes := x.set, x.set.RowBytes()
	weights, dots := elementsOf[float32](x.region(set.Weights)), elementsOf[float32](x.region(set.Dots))
	for peer := range set.Ranks {
		for entry, row := range r.places(call.ByExpert, peer) {
			index, gradient := peer*set.MaxEntries()+entry, rowIn(c.Rows, row, bytes)
			if dots[index] = 0; gradient == nil {
				continue
			}
			dots[index] = reduce.DotAndScale(set.Type, gradient, rowIn(c.Outputs, row, bytes), weights[index], set.Hidden)
		}
	}
}

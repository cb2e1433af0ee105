package host

import (
	"math"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/fpenv"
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
	// These hold a row in float32.
	first, second []float32
	terms         [call.MaxTopK]unsafe.Pointer
	weights       [call.MaxTopK]float32
}

// NewExperts takes a set that is not fused.
func NewExperts(set *call.ExpertSet) (x *Experts, err error) {
	x = &Experts{
		set: set, local: set.Local(), sorting: make([]uint32, set.Experts+2),
		first: make([]float32, set.Hidden), second: make([]float32, set.Hidden),
	}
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
	defer fpenv.Default().Restore()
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
			x.encode(to, from, c.RowType)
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
		x.addTerms(rowIn(c.Tokens, uint32(token), bytes), count)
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
			x.widen(x.first, gradient)
			x.widen(x.second, rowIn(c.Outputs, row, bytes))
			dots[index] = dot(x.first, x.second, call.ChunkAlignment/set.Type.Size())
			scale(x.first, &weights[index])
			x.narrow(gradient, x.first)
		}
	}
}

// The arithmetic. A conversion to float32 around a product keeps the compiler from fusing it.

func (x *Experts) widen(to []float32, from unsafe.Pointer) {
	if x.set.Type == reduce.Float32 {
		reduce.Copy(unsafe.Pointer(&to[0]), from, 4*len(to))
	} else {
		reduce.Widen(x.set.Type, to, from)
	}
}

// narrow takes the results of package reduce, whose NaNs are all alike.
func (x *Experts) narrow(to unsafe.Pointer, from []float32) {
	if x.set.Type == reduce.Float32 {
		reduce.Copy(to, unsafe.Pointer(&from[0]), 4*len(from))
	} else {
		reduce.Narrow(x.set.Type, to, from)
	}
}

func scale(values []float32, factor *float32) {
	reduce.Scale(reduce.Float32, unsafe.Pointer(&values[0]), unsafe.Pointer(&values[0]), unsafe.Pointer(factor), 4*len(values))
}

// addTerms adds the first few terms times their weights.
func (x *Experts) addTerms(to unsafe.Pointer, count int) {
	clear(x.first)
	pair := [...]unsafe.Pointer{unsafe.Pointer(&x.first[0]), unsafe.Pointer(&x.second[0])}
	for i, term := range x.terms[:count] {
		x.widen(x.second, term)
		scale(x.second, &x.weights[i])
		reduce.KernelFor(reduce.Float32, reduce.Sum).Run(pair[:1], pair[:], 4*len(x.first), 0)
	}
	x.narrow(to, x.first)
}

// dot adds as the lanes of a warp do, each of which takes one pack at a time.
func dot(a, b []float32, perPack int) float32 {
	var sums [call.DotSums]float32
	for pack := 0; len(a) > 0; pack, a, b = pack+1, a[perPack:], b[perPack:] {
		sum := sums[pack%call.DotSums]
		for i, value := range a[:perPack] {
			sum += float32(value * b[i])
		}
		sums[pack%call.DotSums] = sum
	}
	for half := call.DotSums / 2; half > 0; half /= 2 {
		for i := range half {
			sums[i] += sums[i+half]
		}
	}
	return canonical(sums[0])
}

func canonical(value float32) float32 {
	if math.IsNaN(float64(value)) {
		return math.Float32frombits(math.MaxInt32)
	}
	return value
}

// encode writes a token as 8-bit floats, and then their scales.
func (x *Experts) encode(to, from unsafe.Pointer, t reduce.Type) {
	limit := float32(448)
	if t.IsFNUZ() {
		limit = 240
	}
	x.widen(x.first, from)
	scales := unsafe.Slice((*float32)(unsafe.Add(to, len(x.first))), len(x.first)/call.ScaledLength)
	for i := range scales {
		values := x.first[i*call.ScaledLength:][:call.ScaledLength]
		largest := math.Float32bits(0x1p-100) // as bits, among which NaN is largest
		for _, value := range values {
			largest = max(largest, math.Float32bits(value)&math.MaxInt32)
		}
		scales[i] = canonical(math.Float32frombits(largest) / limit)
		reciprocal := 1 / scales[i]
		for j := range values {
			values[j] *= reciprocal
		}
	}
	reduce.Narrow(t, to, x.first)
}

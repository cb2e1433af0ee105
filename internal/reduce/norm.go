package reduce

import (
	"math"
	"unsafe"

	"github.com/shoal/shoal/internal/fpenv"
)

// Scaling says where the scale of a normalised row's 8-bit floats comes from.
type Scaling uint8

// The last two work out a scale from the largest magnitude: of each row, or of each group of a row's elements.
const (
	NoScale Scaling = iota
	GivenScale
	RowScale
	GroupScale
)

// RunBytes is the stretch of a row whose squares are added in pairs of neighbours, then pairs of those pairs, and so on.
// The sums of a row's runs are added in order.
const RunBytes = 32 << 10

// Norm is RMSNorm on rows of Float32, Float16 or BFloat16. Every step is rounded to float32, in this order:
//
//	factor = 1 / sqrt(squares/Hidden + Epsilon)
//	y      = (x * weight) * factor, rounded to Type
//	code   = y * (1 / scale), rounded to Out, unless Scaling is NoScale
type Norm struct {
	Type, Out Type
	// OffsetWeight adds 1 to each weight first.
	OffsetWeight bool
	Scaling      Scaling
	Epsilon      float32
	// Group is the elements that share a scale under GroupScale.
	Hidden, Group int
}

// Offset returns what is added to each weight. Unlike +0, −0 changes none.
func (n *Norm) Offset() float32 {
	if n.OffsetWeight {
		return 1
	}
	return math.Float32frombits(signBit32)
}

// RowScales returns how many scales a call works out for each row.
func (n *Norm) RowScales() int {
	switch n.Scaling {
	case RowScale:
		return 1
	case GroupScale:
		return n.Hidden / n.Group
	}
	return 0
}

// Normaliser is the working space of a Norm. The zero value is ready, and serves one goroutine at a time.
type Normaliser struct {
	partials [RunBytes / 2 / normBlock]float32
	peaks    [2]uint32
	// A row's last block is padded here.
	tail [3][normBlock]float32
	// normed holds a row on its way to 8-bit floats.
	normed []byte
}

// Row normalises row number `row` of sums into out. The scales are all rows', or the given one. No buffer need be aligned.
func (w *Normaliser) Row(n *Norm, out, scales, sums, weights unsafe.Pointer, row int) {
	defer fpenv.Default().Restore()
	w.row(activeLevel.rowRoutines(n.Type, n.Out), n, out, scales, sums, weights, row)
}

func (w *Normaliser) row(r rowRoutines, n *Norm, out, scales, sums, weights unsafe.Pointer, row int) {
	size := n.Type.Size()
	sums, out = unsafe.Add(sums, row*n.Hidden*size), unsafe.Add(out, row*n.Hidden*n.Out.Size())
	var squares float32
	for done := 0; done < n.Hidden; done += RunBytes / size {
		squares += w.addSquares(r, size, unsafe.Add(sums, done*size), min(n.Hidden-done, RunBytes/size))
	}
	factor := 1 / float32(math.Sqrt(float64(float32(squares/float32(n.Hidden))+n.Epsilon)))

	normed := out
	if n.Scaling != NoScale {
		if len(w.normed) < n.Hidden*size {
			w.normed = make([]byte, n.Hidden*size)
		}
		normed = unsafe.Pointer(&w.normed[0])
	}
	whole := n.Hidden &^ (normBlock - 1)
	if whole > 0 {
		r.normalise(normed, sums, weights, whole, n.Offset(), factor)
	}
	if at, rest := whole*size, (n.Hidden-whole)*size; rest > 0 {
		result := unsafe.Pointer(&w.tail[2])
		r.normalise(result, w.padded(0, unsafe.Add(sums, at), rest), w.padded(1, unsafe.Add(weights, at), rest), normBlock, n.Offset(), factor)
		copyPortable(unsafe.Add(normed, at), result, rest)
	}

	if n.Scaling == GivenScale {
		var scale float32
		copyPortable(unsafe.Pointer(&scale), scales, 4)
		w.quantise(r, size, out, normed, n.Hidden, 1/scale)
	}
	for i, count := 0, n.RowScales(); i < count; i++ {
		length := n.Hidden / count
		group := unsafe.Add(normed, i*length*size)
		scale := scaleFor(n.Out, w.peak(r, size, group, length))
		copyPortable(unsafe.Add(scales, 4*(row*count+i)), unsafe.Pointer(&scale), 4)
		w.quantise(r, size, unsafe.Add(out, i*length), group, length, 1/scale)
	}
}

// scaleFor returns the scale under which a magnitude becomes the largest of a type. Its reciprocal is finite.
func scaleFor(t Type, peak float32) float32 {
	largest := e4m3Format.ceiling
	if t.IsFNUZ() {
		largest = e4m3FNUZFormat.ceiling
	}
	if isNaN(peak) {
		return math.Float32frombits(math.MaxInt32)
	}
	return max(peak/math.Float32frombits(largest), 0x1p-126)
}

// padded returns a block that starts with some bytes and ends in zeros.
func (w *Normaliser) padded(which int, src unsafe.Pointer, bytes int) unsafe.Pointer {
	w.tail[which] = [normBlock]float32{}
	copyPortable(unsafe.Pointer(&w.tail[which]), src, bytes)
	return unsafe.Pointer(&w.tail[which])
}

func (w *Normaliser) addSquares(r rowRoutines, size int, src unsafe.Pointer, count int) float32 {
	blocks := count / normBlock
	if blocks > 0 {
		r.squares(unsafe.Pointer(&w.partials), src, blocks*normBlock)
	}
	if rest := count % normBlock; rest > 0 {
		r.squares(unsafe.Pointer(&w.partials[blocks]), w.padded(0, unsafe.Add(src, (count-rest)*size), rest*size), normBlock)
		blocks++
	}
	return addPairwise(w.partials[:blocks])
}

// addPairwise overwrites the terms. One that has no neighbour waits for the next level.
func addPairwise(terms []float32) float32 {
	for step := 1; step < len(terms); step *= 2 {
		for i := 0; i+step < len(terms); i += 2 * step {
			terms[i] += terms[i+step]
		}
	}
	return terms[0]
}

// peak returns the largest magnitude, or NaN if there is one.
func (w *Normaliser) peak(r rowRoutines, size int, src unsafe.Pointer, count int) float32 {
	w.peaks = [2]uint32{}
	whole := count &^ (normBlock - 1)
	if whole > 0 {
		r.peak(unsafe.Pointer(&w.peaks[0]), src, whole)
	}
	if whole < count {
		r.peak(unsafe.Pointer(&w.peaks[1]), w.padded(0, unsafe.Add(src, whole*size), (count-whole)*size), normBlock)
	}
	return math.Float32frombits(max(w.peaks[0], w.peaks[1]))
}

func (w *Normaliser) quantise(r rowRoutines, size int, dst, src unsafe.Pointer, count int, reciprocal float32) {
	whole := count &^ (normBlock - 1)
	if whole > 0 {
		r.quantise(dst, src, whole, reciprocal)
	}
	if rest := count - whole; rest > 0 {
		r.quantise(unsafe.Pointer(&w.tail[2]), w.padded(0, unsafe.Add(src, whole*size), rest*size), normBlock, reciprocal)
		copyPortable(unsafe.Add(dst, whole), unsafe.Pointer(&w.tail[2]), rest)
	}
}

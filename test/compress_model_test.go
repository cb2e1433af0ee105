package test

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"unsafe"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/quant"
	"github.com/shoal/shoal/internal/reduce"
)

var (
	compressibleCollectives = []plan.Collective{plan.AllReduce, plan.ReduceScatter, plan.AllGather, plan.AllToAll}
	compressibleTypes       = []shoal.Type{shoal.Float32, shoal.BFloat16, shoal.Float16}
	compressions            = []shoal.Compression{shoal.CompressFP8, shoal.CompressInt8, shoal.CompressInt6, shoal.CompressInt4}
)

// squeeze is a compressed call, with its data.
type squeeze struct {
	Collective  plan.Collective
	Compression shoal.Compression
	Type        shoal.Type
	Op          shoal.Op
	Count       int // in a part
	InPlace     bool
	Skew        int // bytes by which the buffers miss their alignment
	Seed        uint64
	// Sigma makes the data Gaussian. Without it there are outliers, zeros, and a few values that are not finite.
	Sigma float64
}

func drawSqueeze(rng *rand.Rand, collective plan.Collective, mostCount int) squeeze {
	s := squeeze{
		Collective: collective, Compression: compressions[rng.IntN(len(compressions))], Type: compressibleTypes[rng.IntN(3)],
		Count: rng.IntN(1 + mostCount>>(4*rng.IntN(3))), InPlace: rng.IntN(2) == 0, Skew: max(0, rng.IntN(10)-5), Seed: rng.Uint64(),
	}
	if collective.Reduces() && rng.IntN(3) == 0 {
		s.Op = shoal.Avg
	}
	return s
}

func (s squeeze) format() quant.Format {
	return quant.Format(slices.Index(compressions, s.Compression))
}

// largest returns the type's largest finite value, and the error of rounding x to the type.
func (s squeeze) largest(x float64) (largest, rounding float64) {
	switch s.Type {
	case shoal.Float16:
		return 65504, x*0x1p-11 + 0x1p-25
	case shoal.BFloat16:
		return 0x1.fep127, x*0x1p-8 + 0x1p-134
	}
	return math.MaxFloat32, 0
}

func (s squeeze) at(data []byte, i int) float64 {
	return reduce.Decode(reduce.Type(s.Type), unsafe.Pointer(&data[i*s.Type.Size()]))
}

// input returns a rank's source. All ranks have zeros in the same places, and blocks of about the same size.
func (s squeeze) input(rank, ranks int) []byte {
	parts, _ := s.Collective.Parts(ranks)
	data := make([]byte, parts*s.Count*s.Type.Size())
	own, common := rand.New(rand.NewPCG(s.Seed, uint64(rank)+1)), rand.New(rand.NewPCG(s.Seed, 0))
	largest, _ := s.largest(0)
	size := s.Sigma
	for i := range parts * s.Count {
		if s.Sigma == 0 && i%100 == 0 {
			size = math.Pow(largest, 2.2*common.Float64()-1.2)
		}
		x := size * own.NormFloat64()
		switch kind := own.IntN(4000); {
		case s.Sigma != 0:
		case common.IntN(10) == 0:
			x *= 0
		case kind == 0:
			x = []float64{math.NaN(), math.Inf(1), math.Inf(-1)}[own.IntN(3)]
		case kind < 50:
			x *= 1000
		}
		reduce.Encode(reduce.Type(s.Type), unsafe.Pointer(&data[i*s.Type.Size()]), x)
	}
	return data
}

// stage puts a rank's input in its memory, and returns the call and its destination.
func (s squeeze) stage(m *member) (call func(...shoal.Option) error, dst shoal.Buffer) {
	srcParts, dstParts := s.Collective.Parts(m.Size())
	take := func(parts int) shoal.Buffer {
		end := s.Skew + parts*s.Count*s.Type.Size()
		return m.take(end).Sub(s.Skew, end).As(s.Type)
	}
	src := take(srcParts)
	switch dst = take(dstParts); {
	case !s.InPlace:
	case srcParts > dstParts:
		dst = src.Sub(m.Rank()*s.Count, (m.Rank()+1)*s.Count)
	case srcParts < dstParts:
		src = dst.Sub(m.Rank()*s.Count, (m.Rank()+1)*s.Count)
	default:
		dst = src
	}
	m.write(src, s.input(m.Rank(), m.Size()))
	return func(options ...shoal.Option) error {
		switch s.Collective {
		case plan.AllReduce:
			return m.AllReduce(background, dst, src, s.Op, options...)
		case plan.ReduceScatter:
			return m.ReduceScatter(background, dst, src, s.Op, options...)
		case plan.AllGather:
			return m.AllGather(background, dst, src, options...)
		}
		return m.AllToAll(background, dst, src, options...)
	}, dst
}

// play makes the call on one rank, and checks its result. It returns the relative L2 error.
func (s squeeze) play(m *member) (float64, error) {
	m.used = 0
	call, dst := s.stage(m)
	after := m.memory.Sub(int(dst.Pointer()-m.memory.Pointer())+dst.Len()*s.Type.Size(), m.used+64)
	before := m.read(after)
	if err := call(shoal.WithCompression(s.Compression)); err != nil {
		return 0, err
	}
	if !bytes.Equal(before, m.read(after)) {
		return 0, fmt.Errorf("%+v wrote past its destination", s)
	}
	return s.check(m.read(dst), m.Rank(), m.Size())
}

func (s squeeze) check(result []byte, rank, ranks int) (float64, error) {
	inputs := make([][]byte, ranks)
	for r := range inputs {
		inputs[r] = s.input(r, ranks)
	}
	var squares [2]float64
	for part := range len(result) / max(1, s.Count*s.Type.Size()) {
		// The terms of a part of the result, and the one of them that does not travel.
		terms, own, length := slices.Clone(inputs), rank, s.Count*s.Type.Size()
		if s.Collective == plan.ReduceScatter || s.Collective == plan.AllToAll {
			for r := range terms {
				terms[r] = terms[r][rank*length:][:length]
			}
		}
		if !s.Collective.Reduces() {
			terms, own = terms[part:part+1], rank-part
		}
		got := result[part*length:][:length]
		if err := errors.Join(s.checkBound(got, terms, &squares), s.checkBits(got, terms, own)); err != nil {
			return 0, fmt.Errorf("%+v on %d ranks, part %d: %w", s, ranks, part, err)
		}
	}
	return math.Sqrt(squares[0] / squares[1]), nil
}

// checkBound holds a result to what docs/low-precision.md promises. It adds the squares of the errors and of the
// exact values.
func (s squeeze) checkBound(got []byte, terms [][]byte, squares *[2]float64) error {
	roundings, divisor, blockLargest, spoiled := 1.0, 1.0, 0.0, false
	if s.Collective == plan.AllReduce {
		roundings = 2
	}
	if s.Op == shoal.Avg {
		divisor = float64(len(terms))
	}
	for i := range s.Count {
		if i%quant.BlockLength == 0 {
			blockLargest, spoiled = 0, false
			for _, term := range terms {
				most := 0.0
				for j := i; j < min(s.Count, i+quant.BlockLength); j++ {
					if x := math.Abs(s.at(term, j)); x < math.Inf(1) {
						most = max(most, x)
					} else {
						spoiled = true
					}
				}
				blockLargest += most
			}
		}
		result, exact, magnitude := s.at(got, i), 0.0, 0.0
		for _, term := range terms {
			exact, magnitude = exact+s.at(term, i)/divisor, magnitude+math.Abs(s.at(term, i))
		}
		largest, rounding := s.largest(math.Abs(result))
		bound, finite := roundings*s.format().Bound(magnitude/divisor, blockLargest/divisor, len(terms))+rounding, math.Abs(result) <= largest
		var good bool
		switch {
		case !(magnitude < math.Inf(1)):
			good = !finite
		case !finite:
			good = spoiled || blockLargest >= largest/2
		default:
			good = math.Abs(result-exact) <= bound && (magnitude != 0 || result == 0)
		}
		if !good {
			return fmt.Errorf("element %d is %g, and not within %g of %g", i, result, bound, exact)
		}
		squares[0], squares[1] = squares[0]+(result-exact)*(result-exact), squares[1]+exact*exact
	}
	return nil
}

// checkBits compares with the host's codec, a block at a time. So ranks, engines and transports all agree.
func (s squeeze) checkBits(got []byte, terms [][]byte, own int) error {
	codec, size, divisor := new(quant.Codec), s.Type.Size(), 0
	codec.Reset(s.format(), reduce.Type(s.Type))
	if s.Op == shoal.Avg {
		divisor = len(terms)
	}
	want, operands := make([]byte, len(got)), make([]quant.Operand, len(terms))
	messages := make([][quant.MostBlockBytes]byte, len(terms)+1)
	for first := 0; first < s.Count; first += quant.BlockLength {
		count := min(quant.BlockLength, s.Count-first)
		if s.Collective == plan.AllReduce {
			own = first / quant.BlockLength / ((quant.Blocks(s.Count) + len(terms) - 1) / len(terms))
		}
		for r, term := range terms {
			elements := quant.Elements(unsafe.Pointer(&term[first*size]))
			if operands[r] = elements; r != own || s.Collective == plan.AllGather {
				operands[r] = quant.Message(unsafe.Pointer(&messages[r]))
				codec.Convert(operands[r], elements, count)
			}
		}
		result, message := quant.Elements(unsafe.Pointer(&want[first*size])), quant.Message(unsafe.Pointer(&messages[len(terms)]))
		if s.Collective == plan.AllReduce {
			codec.Sum(message, operands, count, divisor)
			codec.Convert(result, message, count)
		} else {
			codec.Sum(result, operands, count, divisor)
		}
	}
	for i := range got {
		if got[i] != want[i] {
			return fmt.Errorf("element %d is %x, but the codec gives %x", i/size, s.at(got, i/size), s.at(want, i/size))
		}
	}
	return nil
}

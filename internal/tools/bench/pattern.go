package bench

import (
	"bytes"
	"encoding/binary"
	"math/bits"
	"unsafe"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// period is the number of elements after which an input repeats, so that filling and checking run at
// the speed of memory. It is prime: data misplaced by whole chunks or slots still looks wrong.
const period = 16381

// Pattern is one rank's data for one check. Each tile repeats until its buffer or part is full.
type Pattern struct {
	Input  []byte
	Output [][]byte // a tile for each part; none where the rank gets no result
	// magnitudes is a tile of the sums of the inputs' magnitudes, in a compressed reduction.
	magnitudes []float64
}

// Pattern returns a rank's input and the output it must get. Different salts give different data.
func (w Workload) Pattern(rank int, salt uint64) Pattern {
	return generator{Workload: w, salt: salt}.pattern(rank)
}

func (g generator) pattern(rank int) Pattern {
	w := g.Workload
	inputParts, outputParts := w.Collective.Parts(w.Ranks)
	pattern := Pattern{Input: g.input(rank, 0, inputParts*w.Count)}
	if rank != w.Root && (w.Collective == plan.Reduce || w.Collective == plan.Gather) {
		return pattern
	}
	from := 0
	if inputParts > 1 {
		from = rank * w.Count
	}
	for part := range outputParts {
		var tile []byte
		switch {
		case w.Collective.Reduces() && g.lossy:
			tile = g.numbers(from, w.Count, func(position int) float64 {
				result, magnitude := g.gaussianSum(position)
				pattern.magnitudes = append(pattern.magnitudes, magnitude)
				return result
			})
		case w.Collective.Reduces():
			tile = g.numbers(from, w.Count, g.reduced)
		case w.Collective == plan.Broadcast, w.Collective == plan.Scatter:
			tile = g.input(w.Root, from, w.Count)
		case w.Collective == SendRecv:
			_, sender := w.Neighbours(rank)
			tile = g.input(sender, from, w.Count)
		default:
			tile = g.input(part, from, w.Count)
		}
		pattern.Output = append(pattern.Output, tile)
	}
	return pattern
}

type generator struct {
	Workload
	salt  uint64
	lossy bool
}

// input returns the tile of a rank's input that starts at an element. Data that is only moved may
// hold any bits.
func (g generator) input(rank, from, count int) []byte {
	if g.lossy {
		return g.numbers(from, count, func(position int) float64 { return g.gaussian(rank, position) })
	}
	if g.Collective.Reduces() {
		return g.numbers(from, count, func(position int) float64 { return float64(g.operand(rank, position)) })
	}
	size := g.Type.Size()
	tile := make([]byte, min(count, period)*size+8)
	for i := range min(count, period) {
		binary.LittleEndian.PutUint64(tile[i*size:], g.random(rank, (from+i)%period))
	}
	return tile[:len(tile)-8]
}

func (g generator) numbers(from, count int, at func(position int) float64) []byte {
	size := g.Type.Size()
	tile := make([]byte, min(count, period)*size)
	for i := range min(count, period) {
		reduce.Encode(g.Type, unsafe.Pointer(&tile[i*size]), at((from+i)%period))
	}
	return tile
}

// random is SplitMix64's output function.
func (g generator) random(rank, position int) uint64 {
	x := (g.salt<<32 + uint64(rank+2)<<16 + uint64(position)) * 0x9e3779b97f4a7c15
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// exactUpTo returns a bound up to which the type holds every integer.
func exactUpTo(t reduce.Type) int {
	switch t {
	case reduce.Float8E5M2, reduce.Float8E5M2FNUZ:
		return 8
	case reduce.Float8E4M3, reduce.Float8E4M3FNUZ:
		return 16
	case reduce.Int8, reduce.Uint8:
		return 127
	case reduce.BFloat16:
		return 256
	case reduce.Float16:
		return 2048
	default:
		return 1 << 24
	}
}

// operand returns a rank's input at a position: an integer so small that any subset of the ranks'
// operands reduces exactly, in any order.
func (g generator) operand(rank, position int) int {
	random := g.random(rank, position)
	upTo := func(top int) int { return 1 + int(random>>8)%top }
	// Where only some ranks can have a say, they take turns.
	turn := (rank + int(g.random(-1, position)>>8)) % g.Ranks
	limit := exactUpTo(g.Type)
	bit := 1 << (upTo(bits.Len(uint(limit))-1) - 1)

	var magnitude int
	switch g.Op {
	case reduce.Sum, reduce.Avg:
		if contributors := min(g.Ranks, limit/2); turn < contributors {
			magnitude = upTo(limit / contributors)
		}
	case reduce.Prod:
		factors := [...]int{7, 2, 2, 2, 2, 1}
		magnitude = upTo(factors[min(turn, len(factors)-1)])
	case reduce.And:
		magnitude = limit - 1 - bit
	case reduce.Or:
		magnitude = bit
	default:
		magnitude = upTo(limit)
	}
	unsigned := g.Type == reduce.Uint8 || g.Type == reduce.Uint32 || g.Type == reduce.Uint64
	if random&1 != 0 && !unsigned {
		return -magnitude
	}
	return magnitude
}

// reduced computes the result in integers, apart from the arithmetic under test.
func (g generator) reduced(position int) float64 {
	result := g.operand(0, position)
	for rank := 1; rank < g.Ranks; rank++ {
		switch x := g.operand(rank, position); g.Op {
		case reduce.Prod:
			result *= x
		case reduce.Max:
			result = max(result, x)
		case reduce.Min:
			result = min(result, x)
		case reduce.And:
			result &= x
		case reduce.Or:
			result |= x
		case reduce.Xor:
			result ^= x
		default:
			result += x
		}
	}
	if g.Op == reduce.Avg {
		return float64(result) / float64(g.Ranks)
	}
	return float64(result)
}

// poison returns a tile that differs from the given one in every byte.
func poison(tile []byte) []byte {
	opposite := make([]byte, len(tile))
	for i, b := range tile {
		opposite[i] = ^b
	}
	return opposite
}

// countWrong returns how many elements of got differ from the repeated tile.
func countWrong(got, tile []byte, size int) (wrong int) {
	for len(got) > 0 {
		n := min(len(got), len(tile))
		if !bytes.Equal(got[:n], tile[:n]) {
			for i := 0; i < n; i += size {
				if !bytes.Equal(got[i:i+size], tile[i:i+size]) {
					wrong++
				}
			}
		}
		got = got[n:]
	}
	return wrong
}

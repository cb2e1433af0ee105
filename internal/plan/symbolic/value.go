package symbolic

import (
	"fmt"
	"math/big"
	"slices"
)

// Value is what a chunk holds: one rank's input chunk, or a sum of that chunk over several ranks.
type Value struct {
	Chunk   int  // the input chunk
	Lowest  int  // the lowest rank that contributes
	Divided bool // whether an average has been divided

	count    int      // of contributions
	ranks    big.Int  // a bit for each, in a sum
	operands []*Value // nil for an input
}

// Input returns the value that an input chunk starts with.
func Input(rank, chunk int) *Value { return &Value{Chunk: chunk, Lowest: rank, count: 1} }

func (v *Value) includes(rank int) bool { return rank == v.Lowest || v.ranks.Bit(rank) == 1 }

func add(operands []*Value) (*Value, error) {
	sum := &Value{Chunk: operands[0].Chunk, Lowest: operands[0].Lowest, operands: operands}
	var own, shared big.Int
	for _, v := range operands {
		if v.Chunk != sum.Chunk {
			return nil, fmt.Errorf("it adds input chunk %d to input chunk %d", v.Chunk, sum.Chunk)
		}
		own.SetBit(&v.ranks, v.Lowest, 1)
		if shared.And(&own, &sum.ranks).Sign() != 0 {
			return nil, fmt.Errorf("it adds the contribution of rank %d to chunk %d twice", shared.TrailingZeroBits(), v.Chunk)
		}
		sum.ranks.Or(&sum.ranks, &own)
		sum.Lowest = min(sum.Lowest, v.Lowest)
		sum.count += v.count
	}
	return sum, nil
}

// SameBits reports whether both values come from the same operations in the same order.
func (v *Value) SameBits(w *Value) bool {
	return v == w || v.Chunk == w.Chunk && v.Lowest == w.Lowest && v.Divided == w.Divided &&
		slices.EqualFunc(v.operands, w.operands, (*Value).SameBits)
}

// InRankOrder reports whether v is an input, or a single sum of inputs in rank order.
func (v *Value) InRankOrder() bool {
	for rank, operand := range v.operands {
		if operand.operands != nil || operand.Lowest != rank {
			return false
		}
	}
	return true
}

package bench

import (
	"bytes"
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// A ring rounds to the element type after every step, and starts at any rank.
func TestResultsAreExactInAnyOrder(t *testing.T) {
	steps := map[reduce.Op]func(a, b float64) float64{
		reduce.Sum:  func(a, b float64) float64 { return a + b },
		reduce.Prod: func(a, b float64) float64 { return a * b },
	}
	for kind := range reduce.NumTypes {
		for op, step := range steps {
			for _, ranks := range []int{1, 2, 3, 8, 64} {
				w := Workload{Collective: plan.AllReduce, Type: kind, Op: op, Ranks: ranks, Count: 200}
				order := rand.Perm(ranks)
				got := generator{Workload: w, salt: 1}.input(order[0], 0, w.Count)
				for _, rank := range order[1:] {
					next := generator{Workload: w, salt: 1}.input(rank, 0, w.Count)
					for i := 0; i < len(got); i += kind.Size() {
						total, operand := unsafe.Pointer(&got[i]), unsafe.Pointer(&next[i])
						reduce.Encode(kind, total, step(reduce.Decode(kind, total), reduce.Decode(kind, operand)))
					}
				}
				if !bytes.Equal(got, w.Pattern(0, 1).Output[0]) {
					t.Errorf("%v of %v is inexact in the order %v", op, kind, order)
				}
			}
		}
	}
}

func TestDataDependsOnRankPositionAndSalt(t *testing.T) {
	for _, collective := range []plan.Collective{plan.AllReduce, plan.AllGather} {
		for kind := range reduce.NumTypes {
			w := Workload{Collective: collective, Type: kind, Ranks: 4, Count: 1000}
			input := w.Pattern(0, 1).Input
			for name, other := range map[string][]byte{
				"rank": w.Pattern(1, 1).Input, "salt": w.Pattern(0, 2).Input, "position": input[kind.Size():],
			} {
				if differing := countWrong(other, input, kind.Size()); differing < w.Count/2 {
					t.Errorf("%v of %v: another %s changes only %d elements", collective, kind, name, differing)
				}
			}
		}
	}
}

func TestParseSize(t *testing.T) {
	for text, want := range map[string]int{"0": 0, "8": 8, "8B": 8, "16k": 16 << 10, "1.5M": 3 << 19, "2GiB": 2 << 30} {
		if got, err := ParseSize(text); got != want || err != nil {
			t.Errorf("%s: got %d, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "M", "-1", "4X", "NaN", "Inf", "1e30"} {
		if got, err := ParseSize(text); err == nil {
			t.Errorf("%q: got %d", text, got)
		}
	}
}

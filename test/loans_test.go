package test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/engine/gpu"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/rank"
)

// checkLoans all-reduces in the memory of ncclMemAlloc. Ranks replace theirs at different times, and more often than
// there are rows for it.
func checkLoans(m *member) (err error) {
	const bytes = 1 << 20
	ordinary := m.memory
	defer func() { m.memory = ordinary }()
	var memory *gpu.Lendable
	for round := range 40 {
		if memory == nil || m.Rank() == 0 || round%3 == 0 {
			if memory != nil {
				err = memory.Free()
			}
			var failure error
			memory, failure = gpu.NewLendable(m.device, bytes)
			if err := errors.Join(err, failure); err != nil {
				return err
			}
		}
		m.memory = shoal.Device(memory.Address, shoal.Uint8, bytes)
		// Every fourth buffer is freed before the peers have had time to map it.
		calls := min(1+2*(round%4), 3)
		for i := range calls {
			m.used = 256 * m.Rank()
			tr := trial{
				Collective: plan.AllReduce, Algorithm: shoal.DDATree, Protocol: shoal.Simple, Type: shoal.Float32, Count: 3001,
				InPlace: uint64(round), Seed: uint64(3*round + i),
			}
			if err := m.play(tr); err != nil {
				return err
			}
		}
		if calls > 1 && rank.Behind(m.Comm).GPU.Locate(&call.Region{Device: memory.Address, Bytes: bytes}) == call.Private {
			return fmt.Errorf("in round %d the peers still do not reach the memory", round)
		}
	}
	return memory.Free()
}

func TestLoans(t *testing.T) {
	if must(t, installGPU()); realGPU() {
		t.Skip("ranks that share a context lend nothing; TestRanksAsProcesses lends under MPS")
	}
	comms, err := shoal.Local(background, 2, shoal.OnGPU(0, 1))
	must(t, err)
	w := &world{engine: onGPU}
	defer func() { must(t, w.close()) }()
	for ordinal, comm := range comms {
		m, err := newMember(comm, onGPU, ordinal, defaultMemory)
		must(t, err)
		w.ranks = append(w.ranks, m)
	}
	w.each(t, checkLoans)
}

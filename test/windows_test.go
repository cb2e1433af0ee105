package test

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
)

// checkWindows all-reduces in memory that peers reach directly: on all ranks, and on all but one.
func checkWindows(m *member) error {
	ordinary := m.memory
	defer func() { m.memory = ordinary }()
	allocated, err := m.Alloc(background, shoal.Uint8, 3<<20+m.Rank())
	if err != nil {
		return err
	}
	if slices.ContainsFunc(m.read(allocated), func(b byte) bool { return b != 0 }) {
		return errors.New("Alloc returned memory that is not zero")
	}
	windows := []shoal.Buffer{allocated}
	if m.device != nil {
		registered := ordinary.Sub(4<<20+256*m.Rank(), ordinary.Len())
		if err := m.Register(background, registered); err != nil {
			return err
		}
		windows = append(windows, registered)
	}
	for i, count := range []int{0, 1, 1001, 70_003, 300_000, 5, 40_000} {
		for _, outsider := range []int{-1, i % m.Size()} {
			m.memory, m.used = windows[(i+m.Rank())%len(windows)], 256*m.Rank()
			if m.Rank() == outsider {
				m.memory = ordinary
			}
			err := m.play(trial{
				Collective: plan.AllReduce, Algorithm: shoal.DDATree, Protocol: shoal.Simple, Count: count,
				Type: []shoal.Type{shoal.Float32, shoal.Float16, shoal.Int32}[i%3], Op: shoal.Op(i % 5),
				InPlace: uint64(i), Misaligned: uint64(i / 5), Seed: uint64(i),
			})
			if err != nil {
				return err
			}
		}
	}
	for _, window := range windows {
		err = errors.Join(err, m.Free(background, window))
	}
	if again := m.Free(background, allocated); !errors.Is(again, shoal.ErrInvalid) {
		return fmt.Errorf("freeing twice gave %w", again)
	}
	return errors.Join(err, m.Barrier(background))
}

// play runs one rank's side of a trial.
func (m *member) play(tr trial) error {
	s := tr.write(m.Size())
	st := s.stage(m)
	err := s.prepare(m, st)()
	if err == nil {
		err = st.verify(m)
	}
	if err != nil {
		return fmt.Errorf("%+v: %w", tr, err)
	}
	return nil
}

func TestRanksLeaveWindowsAtDifferentTimes(t *testing.T) {
	newWorld(t, onGPU, 2).each(t, func(m *member) error {
		core := partsOf(m.Comm)
		for i := range 3 {
			if err := m.Register(background, m.memory); err != nil {
				return err
			}
			if m.Rank() == 0 {
				must(t, core.Unregister(background, m.memory.Pointer()))
			}
			if m.used = 0; i != 1 {
				must(t, m.play(trial{
					Collective: plan.AllReduce, Algorithm: shoal.DDATree, Protocol: shoal.Simple, Count: 9000, Type: shoal.Float32,
				}))
			}
			if m.Rank() == 1 {
				must(t, core.Unregister(background, m.memory.Pointer()))
			}
		}
		if err := core.Unregister(background, m.memory.Pointer()); !errors.Is(err, shoal.ErrInvalid) {
			return fmt.Errorf("leaving twice gave %w", err)
		}
		return nil
	})
}

func TestWindows(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		for _, size := range []int{1, 2, 3, 8} {
			w := newWorld(t, e, size)
			w.each(t, checkWindows)
			must(t, w.close())
		}
	})
}

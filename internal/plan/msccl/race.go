package msccl

import (
	"github.com/shoal/shoal/internal/plan"
)

// clocks tell which of one rank's steps are sure to have finished before any step of the file
// starts. They cover other ranks' steps too, as a message and its answer also order two blocks.
type clocks struct {
	*run
	rank     int      // that finished is about, or none
	finished []uint16 // by step, then by block of the rank: how many of the block's steps
}

func (c *clocks) of(step int) []uint16 {
	blocks := len(c.blocks[c.rank])
	return c.finished[step*blocks:][:blocks]
}

func (c *clocks) wind(rank int) {
	c.rank = rank
	c.finished = append(c.finished[:0], make([]uint16, len(c.blocks[rank])*len(c.steps))...)
	for _, index := range c.sorted {
		clock := c.of(index)
		for _, earlier := range c.after[index] {
			for block, steps := range c.of(earlier) {
				clock[block] = max(clock[block], steps)
			}
		}
		if step := c.steps[index]; step.rank == rank {
			clock[step.block] = uint16(step.step + 1)
		}
	}
}

// ordered winds the clocks only for ranks whose blocks share a chunk, as that reads the whole file.
func (c *clocks) ordered(earlier, later *step) bool {
	if earlier.block == later.block {
		return true
	}
	if c.rank != later.rank {
		c.wind(later.rank)
	}
	return int(c.of(later.index)[earlier.block]) > earlier.step
}

// chunkUsers holds the last step to write a chunk, and the steps that have read it since.
type chunkUsers struct {
	writer  *step
	readers []*step
}

// checkRaces looks for a write that nothing orders with another step's use of the same chunk.
func (r *run) checkRaces() error {
	byRank := make([][]*step, r.Ranks)
	for _, index := range r.sorted {
		s := r.steps[index]
		byRank[s.rank] = append(byRank[s.rank], s)
	}
	c := clocks{run: r, rank: none}
	for _, steps := range byRank {
		users := map[plan.Ref]chunkUsers{}
		for _, s := range steps {
			if err := r.checkUses(s, users, &c); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *run) checkUses(s *step, users map[plan.Ref]chunkUsers, c *clocks) error {
	check := func(ref plan.Ref, rivals ...*step) error {
		for _, rival := range rivals {
			if rival != nil && !c.ordered(rival, s) {
				return r.fault(s.position, "race: it shares %s with block %d, step %d, and one of them writes it: "+
					"add a dependency", spell(ref), rival.block, rival.step)
			}
		}
		return nil
	}
	for i := 0; s.readsSrc && i < s.count; i++ {
		chunk := r.memoryOf(s.rank, offset(s.src, i))
		if err := check(offset(s.src, i), users[chunk].writer); err != nil {
			return err
		}
		users[chunk] = chunkUsers{users[chunk].writer, append(users[chunk].readers, s)}
	}
	for i := 0; s.stores && i < s.count; i++ {
		chunk := r.memoryOf(s.rank, offset(s.dst, i))
		if err := check(offset(s.dst, i), append(users[chunk].readers, users[chunk].writer)...); err != nil {
			return err
		}
		users[chunk] = chunkUsers{writer: s}
	}
	if s.readsSrc && s.stores {
		return r.checkOverlap(s)
	}
	return nil
}

// checkOverlap refuses a step whose source and destination overlap without being the same, as the
// threads of its block would race with each other.
func (r *run) checkOverlap(s *step) error {
	written := make(map[plan.Ref]int, s.count)
	for i := range s.count {
		written[r.memoryOf(s.rank, offset(s.dst, i))] = i
	}
	for i := range s.count {
		if j, found := written[r.memoryOf(s.rank, offset(s.src, i))]; found && j != i {
			return r.fault(s.position, "race: its source and destination overlap at %s", spell(offset(s.src, i)))
		}
	}
	return nil
}

package gpu

import (
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/memory"
)

// notice is what a rank says of one row, in memory that all share. It changes only when every peer has answered.
type notice struct {
	serial  atomic.Uint64
	address driver.Ptr // zero once the memory is freed
	handle  driver.IPCHandle
	// answers holds, for each peer, twice the last serial that it has seen, plus one if it mapped the memory.
	answers [kernels.MaxRanks]atomic.Uint64
}

// NoticeBytes returns the length of Options.Notices.
func NoticeBytes(ranks int) int { return ranks * kernels.MaxLoans * int(unsafe.Sizeof(notice{})) }

// stage is how far a row's loan has come.
type stage uint8

const (
	unposted stage = iota
	offered
	granted
	withdrawn
)

// clerk is the goroutine that offers a rank's loans, takes back those whose memory was freed, and maps its peers'.
type clerk struct {
	loans  *loans
	shared []byte
	wake   chan struct{}

	started            bool
	running, unmapping sync.WaitGroup
	grantedBytes       atomic.Int64

	stages   [kernels.MaxLoans]stage
	imported [kernels.MaxRanks][kernels.MaxLoans]driver.Ptr
}

// start, rouse and stop need the engine's lock. All ranks start at the first call that could use a loan.
func (c *clerk) start() {
	if !c.started {
		c.started = true
		c.running.Go(c.run)
	}
}

func (c *clerk) rouse() {
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

func (c *clerk) stop() {
	close(c.wake)
	c.running.Wait()
}

// free follows stop, once no kernel can use a peer's memory.
func (c *clerk) free() error {
	for peer := range c.imported {
		for row := range kernels.MaxLoans {
			c.giveBack(peer, row)
		}
	}
	c.unmapping.Wait()
	return memory.Unmap(c.shared)
}

func (c *clerk) run() {
	e, timer := c.loans.engine, time.NewTimer(0)
	defer timer.Stop()
	for period := eagerClerkPeriod; ; timer.Reset(period) {
		select {
		case _, open := <-c.wake:
			if period = eagerClerkPeriod; !open {
				return
			}
		case <-timer.C:
			period = min(period+period/8, clerkPeriod)
		}
		for row := range kernels.MaxLoans {
			err := c.lend(row)
			for peer := range e.geometry.ranks {
				if err == nil && peer != e.rank {
					err = c.borrow(peer, row)
				}
			}
			if err != nil {
				_ = e.monitor.Fail(err)
				return
			}
		}
	}
}

func (c *clerk) notice(rank, row int) *notice {
	return memory.At[notice](c.shared, (rank*kernels.MaxLoans+row)*int(unsafe.Sizeof(notice{})))
}

// answered reports whether every peer has seen the row's notice, or has left, and, if mapped is 1, has mapped its memory.
func (c *clerk) answered(row int, mapped uint64) bool {
	e := c.loans.engine
	n := c.notice(e.rank, row)
	for peer := range e.geometry.ranks {
		if peer != e.rank && n.answers[peer].Load() < 2*n.serial.Load()+mapped && (mapped == 1 || !e.monitor.Departed(peer)) {
			return false
		}
	}
	return true
}

// lend takes a row one stage further, if it can.
func (c *clerk) lend(row int) error {
	e, block := c.loans.engine, c.loans.block(row)
	if block.Bytes == 0 || !c.answered(row, 0) {
		return nil
	}
	n, stage := c.notice(e.rank, row), &c.stages[row]
	now, _ := c.loans.lender.Identify(block.Base)
	switch {
	case *stage == withdrawn, *stage == unposted && now != block:
		*stage = unposted
		c.loans.vacate(row)
	case now != block:
		if *stage == granted {
			c.grantedBytes.Add(-int64(block.Bytes))
		}
		*stage, n.address = withdrawn, 0
		n.serial.Add(1)
		return c.write(e.sections.grants+8*row, 0)
	case *stage == unposted:
		*stage, n.address = offered, block.Base
		var err error
		if n.handle, err = e.device.Export(block.Base); err != nil {
			n.address = 0 // and the row is never granted
		}
		n.serial.Add(1)
		return c.enter(row, e.rank, block.Base)
	case *stage == offered && c.answered(row, 1):
		*stage = granted
		defer c.grantedBytes.Add(int64(block.Bytes))
		return c.write(e.sections.grants+8*row, kernels.Granted)
	}
	return nil
}

func (c *clerk) borrow(peer, row int) error {
	e, n := c.loans.engine, c.notice(peer, row)
	answer := 2 * n.serial.Load()
	if n.answers[e.rank].Load() >= answer {
		return nil
	}
	c.giveBack(peer, row)
	address := n.address
	if address != 0 && !e.inProcess(e.group.Peers()[peer]) {
		var err error
		if address, err = e.device.Import(n.handle); err != nil {
			address = 0 // it may have been freed already, and calls can do without it
		}
		c.imported[peer][row] = address
	}
	if address != 0 {
		if err := c.enter(row, peer, address); err != nil {
			return err
		}
		answer++
	}
	n.answers[e.rank].Store(answer)
	return nil
}

// giveBack unmaps in the background, because that may wait for every kernel of the context.
func (c *clerk) giveBack(peer, row int) {
	if address := c.imported[peer][row]; address != 0 {
		c.imported[peer][row] = 0
		c.unmapping.Go(func() { _ = c.loans.engine.device.Unimport(address) }) // a broken device fails the next launch
	}
}

// enter tells this rank's kernels where a rank's memory is.
func (c *clerk) enter(row, rank int, address driver.Ptr) error {
	e := c.loans.engine
	return c.write(e.sections.windows+8*((call.MaxWindows+row)*e.geometry.ranks+rank), uint64(address))
}

func (c *clerk) write(offset int, word uint64) error {
	e := c.loans.engine
	return e.device.Upload(e.at(offset), argument(&word), e.service)
}

package gpu

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/engine/gpu/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
)

// maxLoans is how many rows of the kernels' table of windows follow those of call.Windows.
const maxLoans = 32

// notice is what a rank says of one row. It changes only when every peer has answered.
type notice struct {
	serial  atomic.Uint64
	address driver.Ptr // zero once the memory is freed
	handle  driver.IPCHandle
	// answers holds, for each peer, twice the last serial that it has seen, plus one if it mapped the memory.
	answers [kernels.MaxRanks]atomic.Uint64
}

type noticeboard struct {
	changes atomic.Uint64
	notices [maxLoans]notice
}

// NoticeBytes returns the length of Options.Notices.
func NoticeBytes(ranks int) int { return ranks * int(unsafe.Sizeof(noticeboard{})) }

// loans makes windows of Lendable memory without any rank waiting for another. A rank posts a notice when a call uses
// such memory, peers map it during their next, and calls are staged until all have. The engine's lock guards it.
type loans struct {
	engine *Engine
	shared []byte
	rows   [maxLoans]*Lendable
	// seen holds each peer's changes so far, and imported what this rank has mapped of its rows.
	seen      [kernels.MaxRanks]uint64
	imported  [kernels.MaxRanks][maxLoans]driver.Ptr
	unmapping sync.WaitGroup
}

func (l *loans) board(rank int) *noticeboard {
	return memory.At[noticeboard](l.shared, rank*int(unsafe.Sizeof(noticeboard{})))
}

// attend does the work that may wait for the device, and so comes before any of a group's kernels.
func (l *loans) attend(c *call.Call) error {
	for row, lent := range l.rows {
		if lent != nil && lent.freed.Load() && l.answered(row, 0) {
			l.post(row, nil)
		}
	}
	for peer := range l.engine.geometry.ranks {
		if changes := l.board(peer).changes.Load(); changes != l.seen[peer] && peer != l.engine.rank {
			l.seen[peer] = changes
			if err := l.borrow(peer); err != nil {
				return err
			}
		}
	}
	return errors.Join(l.offer(&c.Src), l.offer(&c.Dst))
}

// answered reports whether every peer has seen the row's notice and, if mapped is 1, has mapped its memory.
func (l *loans) answered(row int, mapped uint64) bool {
	n := &l.board(l.engine.rank).notices[row]
	for peer := range l.engine.geometry.ranks {
		if peer != l.engine.rank && n.answers[peer].Load() < 2*n.serial.Load()+mapped {
			return false
		}
	}
	return true
}

func (l *loans) post(row int, lent *Lendable) {
	board := l.board(l.engine.rank)
	n := &board.notices[row]
	if n.address, l.rows[row] = 0, lent; lent != nil {
		n.address, n.handle = lent.Address, lent.handle
	}
	n.serial.Add(1)
	board.changes.Add(1)
}

func (l *loans) offer(region *call.Region) error {
	for _, lent := range currentLendables() {
		if !lent.holds(region) || lent.device != l.engine.device.Device || slices.Contains(l.rows[:], lent) {
			continue
		}
		for row := range l.rows {
			if l.rows[row] == nil && l.answered(row, 0) {
				l.post(row, lent)
				return l.enter(row, l.engine.rank, lent.Address)
			}
		}
	}
	return nil
}

func (l *loans) borrow(peer int) error {
	e := l.engine
	for row := range maxLoans {
		n := &l.board(peer).notices[row]
		answer := 2 * n.serial.Load()
		if n.answers[e.rank].Load() >= answer {
			continue
		}
		l.giveBack(peer, row)
		address := n.address
		if address != 0 && !e.inProcess(e.group.Peers()[peer]) {
			var err error
			if address, err = e.device.Import(n.handle); err != nil {
				address = 0 // it may have been freed already, and calls can do without it
			}
			l.imported[peer][row] = address
		}
		if address != 0 {
			if err := l.enter(row, peer, address); err != nil {
				return err
			}
			answer++
		}
		n.answers[e.rank].Store(answer)
	}
	return nil
}

// giveBack unmaps in the background, because that waits for every kernel of the context.
func (l *loans) giveBack(peer, row int) {
	if address := l.imported[peer][row]; address != 0 {
		l.imported[peer][row] = 0
		l.unmapping.Go(func() { _ = l.engine.device.Unimport(address) }) // a broken device fails the next launch
	}
}

// enter tells this rank's kernels where a rank's memory is.
func (l *loans) enter(row, rank int, address driver.Ptr) error {
	e := l.engine
	entry := (call.MaxWindows+row)*e.geometry.ranks + rank
	return e.device.Upload(e.at(e.sections.windows+8*entry), argument(&address), e.service)
}

func (l *loans) locate(region *call.Region) uint64 {
	for row, lent := range l.rows {
		if lent != nil && lent.holds(region) && !lent.freed.Load() && l.answered(row, 1) {
			return call.Location(call.MaxWindows+row, region.Device-lent.Address)
		}
	}
	return call.Private
}

func (l *loans) free() error {
	for peer := range l.imported {
		for row := range maxLoans {
			l.giveBack(peer, row)
		}
	}
	l.unmapping.Wait()
	return memory.Unmap(l.shared)
}

// Locate returns where the kernels of all ranks find a buffer of this one, or call.Private.
func (e *Engine) Locate(region *call.Region) uint64 {
	location := e.windows.Locate(e.rank, region)
	if location == call.Private && e.loans != nil {
		return e.loans.locate(region)
	}
	return location
}

// attendToLoans acts only for the calls that can use one.
func (e *Engine) attendToLoans(calls []call.Call) error {
	// Where ranks share a context, one's upload could be stuck behind another's waiting kernel.
	for i := 0; e.loans != nil && !e.shared && i < len(calls); i++ {
		if c := &calls[i]; c.Collective == plan.AllReduce && c.Algorithm == plan.DDATree && c.Protocol == plan.Simple {
			if err := e.loans.attend(c); err != nil {
				return err
			}
		}
	}
	return nil
}

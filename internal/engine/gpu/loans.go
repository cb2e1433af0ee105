package gpu

import (
	"sync"
	"time"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/memory"
)

const (
	// minLoanBytes keeps the few rows for buffers that gain from them.
	minLoanBytes = 1 << 20
	// The clerk looks this often for memory that was freed, and much more often just after a new loan.
	clerkPeriod, eagerClerkPeriod = 50 * time.Millisecond, 200 * time.Microsecond
)

// Dedicated holds the addresses of allocations that were made for collectives. No limit applies to lending them.
var Dedicated sync.Map

// loans makes windows of the caller's ordinary allocations, without any call waiting for that. A call gives an
// allocation a row of the table, and kernels use the row once the clerk has had every peer map it.
type loans struct {
	engine *Engine
	lender driver.Lender
	clerk  clerk
	lends  bool // or only borrows

	mu sync.Mutex
	// rows holds zero in those that are free. Calls fill them, and the clerk empties them.
	rows [kernels.MaxLoans]loan
	// room is how many more bytes may be lent.
	room int
}

type loan struct {
	driver.Block
	counted int // against the limit
	// captured says that a graph names the row. It is then never used for another allocation.
	captured bool
}

// newLoans takes over the notices. It returns nil if the device allows no loan.
func newLoans(e *Engine, notices []byte, limit int) (*loans, error) {
	lender, ok := e.device.Device.(driver.Lender)
	if !ok {
		return nil, memory.Unmap(notices)
	}
	l := &loans{engine: e, lender: lender, room: limit, lends: limit > 0}
	l.clerk = clerk{loans: l, shared: notices, wake: make(chan struct{}, 1)}
	return l, nil
}

// locate needs the engine's lock.
func (l *loans) locate(region *call.Region, captured bool) uint64 {
	if !l.lends {
		return call.Private
	}
	block, ok := l.lender.Identify(region.Device)
	offset := region.Device - block.Base
	if !ok || block.Bytes < minLoanBytes || int(offset)+region.Bytes > block.Bytes {
		return call.Private
	}
	row, isNew := l.rowOf(block, captured)
	if row < 0 {
		return call.Private
	}
	if isNew {
		l.clerk.rouse()
	}
	return call.Location(call.MaxWindows+row, offset)
}

// rowOf returns -1 if there is no room for a block.
func (l *loans) rowOf(block driver.Block, captured bool) (row int, isNew bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	free := -1
	for row := range l.rows {
		if l.rows[row].Block == block {
			l.rows[row].captured = l.rows[row].captured || captured
			return row, false
		}
		if free < 0 && l.rows[row] == (loan{}) {
			free = row
		}
	}
	if free < 0 {
		return -1, false
	}
	counted := block.Bytes
	if _, dedicated := Dedicated.Load(block.Base); dedicated {
		counted = 0
	}
	if counted > l.room {
		return -1, false
	}
	l.rows[free], l.room = loan{block, counted, captured}, l.room-counted
	return free, true
}

func (l *loans) block(row int) driver.Block {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.rows[row].Block
}

func (l *loans) vacate(row int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.rows[row], l.room = loan{captured: l.rows[row].captured}, l.room+l.rows[row].counted
}

// LentBytes returns how much of the caller's memory every peer has mapped without being asked to.
func (e *Engine) LentBytes() int {
	if e.loans == nil {
		return 0
	}
	return int(e.loans.clerk.grantedBytes.Load())
}

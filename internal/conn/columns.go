package conn

import (
	"maps"
	"slices"
	"sync"
	"unsafe"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/mem"
	"github.com/shoal/shoal/internal/memory"
)

// columnsAtOnce is how many columns for distant peers one allocation holds.
const columnsAtOnce = 32

// A column is what kernels know of one peer, for Collectives or for Transfers: a path for each block, then its
// counters. Those of the machine's ranks lie side by side, and exist from the start. Any other is made when a call first
// needs it. A column never moves, so programs and graphs may hold its address.
type column struct {
	address driver.Ptr
	paths   []kernels.Path
}

type columnKey struct {
	use  Use
	peer int
}

type columns struct {
	// machine has, for each use, the address of the first of the machine's columns. spare lists the addresses that no column
	// has yet, and is guarded by the table's lock.
	machine   [Transfers + 1]driver.Ptr
	spare     []driver.Ptr
	directory driver.Ptr

	// mu is never held in a call to the driver or to a peer, so a call that is connected waits for none that is not.
	mu        sync.Mutex
	made      map[columnKey]*column
	connected map[Need]bool
}

func (s *Sizes) columnBytes() int {
	return s.WideBlocks * int(unsafe.Sizeof(kernels.Path{})+unsafe.Sizeof(kernels.Counters{}))
}

// Columns returns the address of the columns of this machine's ranks, for Collectives or Transfers.
func (t *Table) Columns(use Use) driver.Ptr { return t.columns.machine[use] }

// Column returns the address of a peer's column. The peer must be on this machine, or already connected for that use.
func (t *Table) Column(use Use, peer int) driver.Ptr { return t.column(use, peer).address }

// Directory returns an array with the address of each rank's column for Transfers, once that is made. It is zero if all
// ranks are on the machine.
func (t *Table) Directory() driver.Ptr { return t.columns.directory }

func (t *Table) directoryBytes() int { return 8 * t.Sizes.Ranks }

func (t *Table) column(use Use, peer int) *column {
	t.columns.mu.Lock()
	defer t.columns.mu.Unlock()
	return t.columns.made[columnKey{use, peer}]
}

// layMachineColumns makes the columns of this machine's ranks. The flags must be mapped already.
func (t *Table) layMachineColumns() error {
	t.columns.made, t.columns.connected = map[columnKey]*column{}, map[Need]bool{}
	if len(t.machine) < t.size {
		block, err := t.Heap.Alloc(mem.Scratch, t.directoryBytes())
		if err != nil {
			return err
		}
		t.columns.directory = block.Address
	}
	for use := range t.columns.machine {
		if err := t.allocateColumns(len(t.machine)); err != nil {
			return err
		}
		t.columns.machine[use] = t.columns.spare[0]
		for _, peer := range t.machine {
			if err := t.makeColumn(Use(use), peer); err != nil {
				return err
			}
		}
	}
	return nil
}

func (t *Table) allocateColumns(count int) error {
	block, err := t.Heap.Alloc(mem.Scratch, count*t.Sizes.columnBytes())
	for i := 0; i < count && err == nil; i++ {
		t.columns.spare = append(t.columns.spare, block.Address+uintptr(i*t.Sizes.columnBytes()))
	}
	return err
}

// makeColumn does nothing if the column exists. Paths across the network get their flags with their relays.
func (t *Table) makeColumn(use Use, peer int) error {
	if t.column(use, peer) != nil {
		return nil
	}
	if len(t.columns.spare) == 0 {
		if err := t.allocateColumns(columnsAtOnce); err != nil {
			return err
		}
	}
	c := &column{address: t.columns.spare[0], paths: make([]kernels.Path, t.Sizes.WideBlocks)}
	t.columns.spare = t.columns.spare[1:]
	seat, near := slices.BinarySearch(t.machine, peer)
	for block := range t.blocksOf(use) {
		path := &c.paths[block]
		if path.Rank, path.SlotBytes = uint16(peer), uint32(t.Sizes.Transfers[t.To(peer)].SlotBytes); near {
			path.Seat = uint8(seat)
			path.In, path.Out = t.flags.fifos(use, block, seat)
		}
		if t.To(peer) == algo.Network {
			path.Out, path.Proxied = path.In, 1
		}
	}
	first := uint32(call.FirstCount)
	counters := slices.Repeat([]kernels.Counters{{Sent: first, Credited: first, Received: first, LLSent: first, LLReceived: first}}, len(c.paths))
	if err := t.Heap.Upload(c.address, slices.Concat(memory.Bytes(c.paths), memory.Bytes(counters))); err != nil {
		return err
	}
	if use == Transfers && t.columns.directory != 0 {
		if err := t.Heap.Upload(t.columns.directory+uintptr(8*peer), memory.Bytes([]driver.Ptr{c.address})); err != nil {
			return err
		}
	}
	t.columns.mu.Lock()
	defer t.columns.mu.Unlock()
	t.columns.made[columnKey{use, peer}] = c
	return nil
}

// AddTraffic adds the bytes that finished kernels have sent to each peer.
func (t *Table) AddTraffic(byPeer []uint64) error {
	t.columns.mu.Lock()
	made := maps.Clone(t.columns.made)
	t.columns.mu.Unlock()
	counters := make([]kernels.Counters, t.Sizes.WideBlocks)
	for key, c := range made {
		if err := t.readCounters(c, counters); err != nil {
			return err
		}
		for i := range counters {
			byPeer[key.peer] += counters[i].BytesSent
		}
	}
	return nil
}

func (t *Table) readCounters(c *column, byBlock []kernels.Counters) error {
	return t.Heap.Device.Download(memory.Bytes(byBlock), c.address+uintptr(len(c.paths))*unsafe.Sizeof(kernels.Path{}), t.Heap.Stream)
}

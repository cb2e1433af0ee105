package onesided

import (
	"context"
	"crypto/rand"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/memory"
)

// MaxWindows is how many windows on host memory a rank can have open.
const MaxWindows = 4096

// copyTime is more than a neighbour needs for one copy, unless it is stopped.
const copyTime = 2 * time.Second

// Counters counts one peer's signals. Only that peer, or the agent that takes its messages, writes them.
type Counters [call.Counters]atomic.Uint64

// pair is what one origin writes for one target.
type pair struct {
	// writing is set from before the origin looks at a window's slot until its copy is complete.
	writing  atomic.Uint64
	_        [15]uint64
	counters Counters
}

// slots has the Number of each of a rank's open windows.
type slots [MaxWindows]atomic.Uint64

// BoardBytes returns the shared memory of so many ranks of a host. Only the pages in use take room.
func BoardBytes(ranks int) int {
	return ranks*int(unsafe.Sizeof(slots{})) + ranks*ranks*int(unsafe.Sizeof(pair{}))
}

// Board is the memory through which the ranks of a host signal each other, and keep puts out of closed windows.
//
// An origin raises its flag and then reads the slot, and a target clears the slot and then reads the flags. So either
// the origin writes nothing, or the target waits for it.
type Board struct {
	group  *bootstrap.Group
	config *config.Config
	// ranks lists those that have the board, and place is this one's among them.
	ranks []int
	place int
	slots []slots
	pairs []pair
	token *[16]byte

	// mu guards the rank's own slots.
	mu     sync.Mutex
	closed bool
}

// NewBoard takes shared zeros of BoardBytes, and the ranks in ascending order.
func NewBoard(group *bootstrap.Group, cfg *config.Config, ranks []int, shared []byte) *Board {
	n := len(ranks)
	b := &Board{group: group, config: cfg, ranks: ranks, place: slices.Index(ranks, group.Rank()), token: new([16]byte)}
	b.slots = unsafe.Slice(memory.At[slots](shared, 0), n)
	b.pairs = unsafe.Slice(memory.At[pair](shared, n*int(unsafe.Sizeof(slots{}))), n*n)
	_, _ = rand.Read(b.token[:]) // it never fails
	return b
}

// PlaceOf returns a rank's place on the board, if it has one.
func (b *Board) PlaceOf(rank int) (place int, found bool) { return slices.BinarySearch(b.ranks, rank) }

func (b *Board) pair(origin, target int) *pair { return &b.pairs[target*len(b.ranks)+origin] }

// Open shows that a window takes puts, and returns where.
func (b *Board) Open(number int) (slot int, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed {
		return 0, fault.Sentinels[fault.Closed]
	}
	for slot := range MaxWindows {
		if b.slots[b.place][slot].CompareAndSwap(0, uint64(number)) {
			return slot, nil
		}
	}
	return 0, fault.Invalidf("the rank has %d open windows, its limit; close some, or use offsets in a larger one", MaxWindows)
}

// Shut undoes Open, and returns when no neighbour is writing to the window.
func (b *Board) Shut(ctx context.Context, slot int) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed {
		return nil
	}
	b.slots[b.place][slot].Store(0)
	return b.awaitWriters(ctx)
}

// Close shuts all windows. The board may be unmapped once this rank's own puts have ended too.
func (b *Board) Close(ctx context.Context) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed {
		return nil
	}
	b.closed = true
	for i := range MaxWindows {
		if slot := &b.slots[b.place][i]; slot.Load() != 0 {
			slot.Store(0)
		}
	}
	return b.awaitWriters(ctx)
}

func (b *Board) awaitWriters(ctx context.Context) error {
	origin := 0 // one that has been seen at rest will find the slot cleared
	writer := func() (int, error) {
		for ; origin < len(b.ranks); origin++ {
			if b.pair(origin, b.place).writing.Load() != 0 && !hasLeft(b.group, b.ranks[origin]) {
				return b.ranks[origin], nil
			}
		}
		return nobody, nil
	}
	// A copy is short, and worth waiting for even when the caller has given up.
	brief, cancel := context.WithTimeout(context.WithoutCancel(ctx), copyTime)
	defer cancel()
	if awaitPeers(brief, b.group, b.config, writer) == nil {
		return nil
	}
	return awaitPeers(ctx, b.group, b.config, writer)
}

// Proof lets a neighbour find out whether the kernel copies into this process for it. A process ID alone may mean
// another process in the neighbour's namespace.
type Proof struct {
	Address uintptr
	Token   [16]byte
}

// Proof returns this rank's.
func (b *Board) Proof() Proof { return Proof{uintptr(unsafe.Pointer(b.token)), *b.token} }

// Holds reports whether the process is the one that gave the proof, and can be written.
func (p Proof) Holds(pid int) bool {
	var seen [16]byte
	local, remote := []unix.Iovec{{Base: &seen[0], Len: uint64(len(seen))}}, []unix.RemoteIovec{{Base: p.Address, Len: len(seen)}}
	if bytes, err := unix.ProcessVMReadv(pid, local, remote, 0); err != nil || bytes != len(seen) || seen != p.Token {
		return false
	}
	return copyToProcess(pid, p.Address, unsafe.Pointer(&seen), len(seen)) == nil
}

func copyToProcess(pid int, to uintptr, from unsafe.Pointer, bytes int) error {
	local, remote := [...]unix.Iovec{{Base: (*byte)(from), Len: uint64(bytes)}}, [...]unix.RemoteIovec{{Base: to, Len: bytes}}
	written, err := unix.ProcessVMWritev(pid, local[:], remote[:], 0)
	if err == nil && written != bytes {
		return unix.EFAULT
	}
	return err
}

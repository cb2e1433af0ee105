package mem

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/memory"
)

// Registering involves no call by the peers, whose goroutines map the memory on request:
//
//	owner                                  each peer on a fabric
//	Register:   offer              ->      map, and answer with the address
//	            write the row of shifts; launches may now name it
//	Deregister: stop naming the row; wait for the last launch that did
//	            withdraw           ->      unmap, and answer
//
// A row holds, for each rank of the machine, what to add to the owner's address to get that rank's. It changes only while no kernel
// can be reading it, so all blocks of a kernel take the same path. A kernel of the owner ends only when the peers'
// kernels have finished with its buffers, so the owner's own event covers them too.

// maxRows is how many registrations can have the direct path at once. Further ones are staged.
const maxRows = 4096

// Registry holds a rank's registrations, and its mappings of its peers'.
type Registry struct {
	heap  *Heap
	group *bootstrap.Group
	log   *slog.Logger
	// machine lists the ranks that a row has, and peers those of them that kernels may read from.
	machine, peers []int
	shifts         *Block
	mappings       mappings
	// requests holds, by peer, a token for each request that is under way.
	requests map[int]chan struct{}

	open     context.Context
	cancel   context.CancelFunc
	offering sync.WaitGroup
	// retiring counts the registrations between retire and the end of finish, and overdue those that nobody waits for.
	retiring sync.WaitGroup
	overdue  atomic.Int32

	// mu is held for the length of a launch, and guards what follows.
	mu sync.Mutex
	// usable holds the registrations whose rows are written, by address.
	usable    []*Registration
	named     []*Registration // by the launch under way
	capturing bool            // that launch goes into a graph
	all       map[*Registration]bool
	freeRows  []int
	usedRows  int
	automatic automatic
}

// Registration is a range of the caller's device memory that peers may map.
type Registration struct {
	start, end driver.Ptr
	// row is -1 if there was none left.
	row int
	// offered is closed once every peer has answered, and the row is written.
	offered chan struct{}
	// peers are asked to map it, and mappers have.
	peers, mappers []int
	// window says that only those peers' calls name it. See windows.go.
	window bool
	// onlyVirtual keeps other processes from mapping any other kind of memory.
	onlyVirtual bool
	// A companion has the row of its window, and the means to wait for its last use. See companion.go.
	companionOf *int
	await       func(context.Context, driver.Event) error
	// An automatic one's first allocation ends at firstEnd, and its last begins at lastStart. See segments.go.
	automatic           bool
	firstEnd, lastStart driver.Ptr
	// abandoned says that Release has returned before its work was done.
	abandoned atomic.Bool

	// The registry's lock guards these. reach is the furthest end among the usable ones up to this.
	reach              driver.Ptr
	lastUse            driver.Event
	captured, complete bool
}

// NewRegistry returns an empty registry. machine lists the ranks of this machine, and peers those of them that a fabric
// joins to this rank. Call Open next.
func NewRegistry(heap *Heap, group *bootstrap.Group, machine, peers []int, log *slog.Logger) *Registry {
	r := &Registry{heap: heap, group: group, log: log, machine: machine, peers: peers, all: map[*Registration]bool{}}
	r.requests = map[int]chan struct{}{}
	for _, peer := range machine {
		r.requests[peer] = make(chan struct{}, maxRequests)
	}
	// A deadline keeps the group from applying its own timeout to a peer that is merely slow.
	r.open, r.cancel = context.WithTimeout(context.Background(), config.Forever)
	return r
}

// RegistryBytes returns what a registry holds on a machine with so many ranks.
func RegistryBytes(ranks int) int { return 8 * maxRows * ranks }

// Open starts to map what peers offer.
func (r *Registry) Open() (err error) {
	r.shifts, err = r.heap.Alloc(Scratch, RegistryBytes(len(r.machine)))
	mapService.Serve(r.group, r.serve)
	return err
}

// Shifts returns the table of rows on the device.
func (r *Registry) Shifts() driver.Ptr { return r.shifts.Address }

// Register asks the peers to map a range, and does not wait. Calls on it are staged until they have, or always if they
// cannot.
func (r *Registry) Register(address driver.Ptr, bytes int) (*Registration, error) {
	return r.register(&Registration{start: address, end: address + uintptr(bytes)})
}

// RegisterIfVirtual is Register, but other processes map only virtual memory. To unmap another kind they would wait for
// all the work on their device and block its launches, at a moment that their programs have not chosen.
func (r *Registry) RegisterIfVirtual(address driver.Ptr, bytes int) (*Registration, error) {
	return r.register(&Registration{start: address, end: address + uintptr(bytes), onlyVirtual: true})
}

func (r *Registry) register(g *Registration) (*Registration, error) {
	if _, _, err := r.heap.Device.Allocation(g.start); err != nil {
		return nil, err
	}
	if !r.heap.Device.Reaches(g.start, max(int(g.end-g.start), 1)) {
		return nil, fault.Invalidf("the buffer ends past the end of its allocation; register one allocation at a time")
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.begin(g); err != nil {
		return nil, err
	}
	return g, nil
}

// begin needs the lock.
func (r *Registry) begin(g *Registration) (err error) {
	if r.open.Err() != nil {
		return &fault.Error{Kind: fault.Closed, Detail: "register memory before closing it"}
	}
	if g.lastUse, err = r.heap.Device.NewEvent(false); err != nil {
		return err
	}
	if !g.window {
		g.peers = r.peers
	}
	g.row, g.offered = r.takeRow(), make(chan struct{})
	r.all[g] = true
	r.offering.Go(func() {
		defer close(g.offered)
		if err := r.offer(g); err != nil {
			r.log.Info("calls on a registered buffer are staged", "address", memory.Pointer(g.start), "bytes", g.end-g.start, "why", err)
		}
	})
	return nil
}

// Offered is closed once the registration has taken effect.
func (g *Registration) Offered() <-chan struct{} { return g.offered }

func (r *Registry) takeRow() (row int) {
	if last := len(r.freeRows) - 1; last >= 0 {
		row, r.freeRows = r.freeRows[last], r.freeRows[:last]
		return row
	}
	if r.usedRows == maxRows {
		return -1
	}
	r.usedRows++
	return r.usedRows - 1
}

func (r *Registry) offer(g *Registration) error {
	if g.row < 0 {
		return errors.New("the communicator has too many registrations")
	}
	shifts, refusals := r.mapOnPeers(g)
	if g.window {
		return refusals
	}
	if err := r.writeRow(g.row, shifts); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if g.complete = len(g.mappers) == len(r.peers) && len(r.peers) > 0; r.all[g] && !g.automatic {
		r.insert(g)
	}
	return refusals
}

func (r *Registry) privateRow() []uint64 {
	return slices.Repeat([]uint64{kernels.Private}, len(r.machine))
}

func (r *Registry) writeRow(row int, shifts []uint64) error {
	return r.heap.Upload(r.shifts.Address+uintptr(8*row*len(shifts)), memory.Bytes(shifts))
}

// startsBy makes a search end just after the last registration that starts at or before an address.
func startsBy(g *Registration, address driver.Ptr) int {
	if g.start <= address {
		return -1
	}
	return 1
}

func (r *Registry) insert(g *Registration) {
	i, _ := slices.BinarySearchFunc(r.usable, g.start, startsBy)
	r.setUsable(slices.Insert(r.usable, i, g))
}

func (r *Registry) setUsable(usable []*Registration) {
	var reach driver.Ptr
	for _, g := range usable {
		reach = max(reach, g.end)
		g.reach = reach
	}
	r.usable = usable
}

// Deregister returns once the launches that use the registration are complete, which await finds out, and the peers
// have unmapped the memory. It does nothing a second time, or after Close.
func (r *Registry) Deregister(ctx context.Context, g *Registration, await func(context.Context, driver.Event) error) error {
	if !r.retire(g) {
		return nil
	}
	return r.finish(ctx, g, await)
}

// releaseTime is how long queued calls hold up Release, for one registration or for many in a row.
const releaseTime = 2 * unmapTime

// Release is Deregister for a caller that may be on its way to abort the calls that use the memory. If they take long,
// it returns, and the rest follows their end. No later launch names the registration.
func (r *Registry) Release(ctx context.Context, g *Registration, await func(context.Context, driver.Event) error) error {
	if !r.retire(g) {
		return nil
	}
	return r.finishInTime(ctx, g, await)
}

func (r *Registry) finishInTime(ctx context.Context, g *Registration, await func(context.Context, driver.Event) error) error {
	patience := releaseTime
	if r.overdue.Load() > 0 && !g.captured { // giving up on a graph's keeps its memory mapped
		patience = 0
	}
	outcome, abandoned := make(chan error), make(chan struct{})
	go func() {
		select {
		case outcome <- r.finish(context.WithoutCancel(ctx), g, await):
		case <-abandoned:
			r.overdue.Add(-1)
		}
	}()
	select {
	case err := <-outcome:
		return err
	case <-ctx.Done():
	case <-time.After(patience):
	}
	g.abandoned.Store(true)
	r.overdue.Add(1)
	close(abandoned)
	return nil
}

func (r *Registry) finish(ctx context.Context, g *Registration, await func(context.Context, driver.Event) error) error {
	defer r.retiring.Done()
	// After a failure a peer's kernel may still be using the memory, so its mapping stays until it closes.
	if err := cmp.Or(await(ctx, g.lastUse), r.heap.Device.DestroyEvent(g.lastUse)); err != nil {
		return err
	}
	// The caller may since have queued a replay that reads the row, so here too the mappings stay.
	if g.captured && g.abandoned.Load() {
		return nil
	}
	select {
	case <-r.startWithdrawing(g):
	case <-r.open.Done():
	case <-ctx.Done():
	case <-time.After(4 * unmapTime): // a peer is stopped
	}
	return nil
}

// retire keeps later launches from naming a registration. It reports whether that was still to do,
// in which case finish must follow.
func (r *Registry) retire(g *Registration) (was bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if was = r.all[g]; was {
		r.retiring.Add(1)
	}
	delete(r.all, g)
	same := func(other *Registration) bool { return other == g }
	r.setUsable(slices.DeleteFunc(r.usable, same))
	r.automatic.registrations = slices.DeleteFunc(r.automatic.registrations, same)
	return was
}

func (r *Registry) startWithdrawing(g *Registration) <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	withdrawn := make(chan struct{})
	if r.open.Err() == nil {
		r.offering.Go(func() {
			defer close(withdrawn)
			r.withdraw(g)
		})
	}
	return withdrawn
}

func (r *Registry) withdraw(g *Registration) {
	<-g.offered
	// A graph may still name the row. Its replays are staged from now on, and the row is never used again.
	if g.captured {
		_ = r.writeRow(g.row, r.privateRow())
	}
	r.unmapOnPeers(g)
	r.mu.Lock()
	defer r.mu.Unlock()
	if g.row >= 0 && !g.captured {
		r.freeRows = append(r.freeRows, g.row)
	}
}

// DeregisterAll is for a rank that is about to leave its group.
func (r *Registry) DeregisterAll(ctx context.Context, await func(context.Context, driver.Event) error) {
	for _, m := range r.mappings.all.Range {
		m.(*Mapping).Forget()
	}
	var ending sync.WaitGroup
	r.mu.Lock()
	for g := range r.all {
		ending.Go(func() { _ = r.Deregister(ctx, g, await) }) // the communicator has the error
	}
	r.mu.Unlock()
	ending.Wait()
	r.retiring.Wait()
}

// Close ends the registry's work. The heap still holds the mappings.
func (r *Registry) Close() {
	followers.Delete(r)
	r.mu.Lock()
	r.cancel()
	for g := range r.all {
		_ = r.heap.Device.DestroyEvent(g.lastUse) // closing the heap reports a broken device
	}
	clear(r.all)
	r.mu.Unlock()
	r.offering.Wait()
}

// BeginLaunch keeps registrations from ending until EndLaunch. Row may be called between the two.
func (r *Registry) BeginLaunch(captured bool) {
	r.mu.Lock()
	r.capturing = captured
}

// Row returns the row that covers a region, or kernels.Unregistered. A collective needs every peer on the fabric to have mapped it.
func (r *Registry) Row(region *call.Region, collective bool) uint16 {
	end := region.Device + uintptr(region.Bytes)
	i, _ := slices.BinarySearchFunc(r.usable, region.Device, startsBy)
	for i--; i >= 0 && r.usable[i].reach >= end; i-- {
		if g := r.usable[i]; g.end >= end && (g.complete || !collective) {
			return r.name(g)
		}
	}
	if collective {
		return r.automaticRow(region)
	}
	return kernels.Unregistered
}

func (r *Registry) name(g *Registration) (row uint16) {
	if !slices.Contains(r.named, g) {
		r.named = append(r.named, g)
	}
	return uint16(g.row)
}

// EndLaunch notes that the rows which were named are in use up to this point of the stream.
func (r *Registry) EndLaunch(stream driver.Stream) (err error) {
	defer r.mu.Unlock()
	for _, g := range r.named {
		if g.captured = g.captured || r.capturing; !r.capturing && err == nil {
			err = r.heap.Device.Record(g.lastUse, stream)
		}
	}
	r.named = r.named[:0]
	return err
}

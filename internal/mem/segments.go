package mem

import (
	"context"
	"slices"
	"sync"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
)

// A caching allocator, such as PyTorch's, says which segments it holds and when it gives one back. Each registry then
// registers those that large collectives use, by itself. The program has not asked for that, so it must gain no wait:
//
//   - A registration serves only buffers that touch both its first and its last allocation, of which an expandable
//     segment has many. So once the allocator frees any part of it, all its calls are on buffers that have been freed,
//     for which the allocator waits anyway.
//   - No graph names one, because nothing shows whether a replay is in flight.
//   - No send does, because a direct send waits for its receive.

const (
	// minAutomaticBytes is the shortest buffer that is worth a mapping in every peer.
	minAutomaticBytes = 1 << 20
	// maxAutomatic leaves most rows to the program's own registrations, and bounds a launch's search.
	maxAutomatic = maxRows / 4
)

// span is the addresses from start up to end.
type span struct{ start, end driver.Ptr }

func (s span) overlaps(other span) bool { return s.start < other.end && other.start < s.end }

// spanSet is sorted, and no two of its spans touch.
type spanSet []span

// from returns the index of the first span that ends at or after an address.
func (set spanSet) from(address driver.Ptr) int {
	i, _ := slices.BinarySearchFunc(set, address, func(s span, address driver.Ptr) int {
		if s.end < address {
			return -1
		}
		return 1
	})
	return i
}

// touching returns the range of the spans that overlap or adjoin s, and their union with it.
func (set spanSet) touching(s span) (first, last int, union span) {
	first = set.from(s.start)
	for last, union = first, s; last < len(set) && set[last].start <= s.end; last++ {
		union = span{min(union.start, set[last].start), max(union.end, set[last].end)}
	}
	return first, last, union
}

func (set spanSet) with(s span) spanSet {
	first, last, union := set.touching(s)
	return slices.Replace(set, first, last, union)
}

func (set spanSet) without(s span) spanSet {
	first, last, union := set.touching(s)
	rest := slices.DeleteFunc([]span{{union.start, s.start}, {s.end, union.end}}, func(s span) bool { return s.start == s.end })
	return slices.Replace(set, first, last, rest...)
}

func (set spanSet) contains(s span) bool {
	i := set.from(s.end)
	return i < len(set) && set[i].start <= s.start
}

// segments holds what the process's allocator has announced. It is empty unless the user has asked for this.
var segments struct {
	sync.RWMutex
	set spanSet
}

// followers holds each *Registry that registers segments.
var followers sync.Map

// AddSegment lets registries register the memory, until RemoveSegment.
func AddSegment(address driver.Ptr, bytes int) {
	segments.Lock()
	defer segments.Unlock()
	if bytes > 0 {
		segments.set = segments.set.with(span{address, address + uintptr(bytes)})
	}
}

// RemoveSegment takes any range, in which no buffer is in use but by calls that are queued. It returns when those are
// complete and the peers have unmapped the range, or have taken too long to.
func RemoveSegment(address driver.Ptr, bytes int) {
	if bytes <= 0 {
		return
	}
	freed := span{address, address + uintptr(bytes)}
	segments.Lock()
	segments.set = segments.set.without(freed)
	segments.Unlock()
	var releasing sync.WaitGroup
	for r := range followers.Range {
		r.(*Registry).release(freed, &releasing)
	}
	releasing.Wait()
}

// automatic is the part of a Registry that follows segments. The registry's lock guards it.
type automatic struct {
	await         func(context.Context, driver.Event) error
	registrations []*Registration
}

// FollowSegments makes the registry register the allocator's segments, until it closes. await is as for Deregister.
func (r *Registry) FollowSegments(await func(context.Context, driver.Event) error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.peers) > 0 {
		r.automatic.await = await
		followers.Store(r, nil)
	}
}

// automaticRow is Row for a collective's buffer that the program has not registered.
func (r *Registry) automaticRow(region *call.Region) uint16 {
	a := &r.automatic
	if region.Bytes < minAutomaticBytes || a.await == nil || r.capturing {
		return kernels.Unregistered
	}
	buffer := span{region.Device, region.Device + uintptr(region.Bytes)}
	for _, g := range a.registrations {
		if g.start <= buffer.start && buffer.start < g.firstEnd && g.lastStart < buffer.end && buffer.end <= g.end {
			if !g.complete {
				return kernels.Unregistered
			}
			return r.name(g)
		}
	}
	if len(a.registrations) < maxAutomatic && isInSegment(buffer) {
		r.registerAround(buffer)
	}
	return kernels.Unregistered
}

func isInSegment(s span) bool {
	segments.RLock()
	defer segments.RUnlock()
	return segments.set.contains(s)
}

// registerAround registers the allocations under a buffer, which the allocator cannot free during a call on it.
// Without them calls are staged, so an error is none of the call's.
func (r *Registry) registerAround(buffer span) {
	first, firstBytes, err := r.heap.Device.Allocation(buffer.start)
	if err != nil {
		return
	}
	last, lastBytes, err := r.heap.Device.Allocation(buffer.end - 1)
	whole := span{first, last + uintptr(lastBytes)}
	if err != nil || !isInSegment(whole) {
		return
	}
	g := &Registration{start: whole.start, end: whole.end, automatic: true, firstEnd: first + uintptr(firstBytes), lastStart: last}
	if r.begin(g) == nil {
		r.automatic.registrations = append(r.automatic.registrations, g)
	}
}

func (r *Registry) release(freed span, releasing *sync.WaitGroup) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, g := range r.automatic.registrations {
		if freed.overlaps(span{g.start, g.end}) {
			releasing.Go(func() { r.deregisterAutomatic(g) })
		}
	}
}

// deregisterAutomatic gives the calls all the time that they take, as the allocator would, and limits only the peers'.
// Any error is the communicator's too.
func (r *Registry) deregisterAutomatic(g *Registration) {
	if ctx, await := context.Background(), r.automatic.await; r.retire(g) {
		_ = await(ctx, g.lastUse)
		_ = r.finishInTime(ctx, g, await)
	}
}

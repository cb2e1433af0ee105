package health

import (
	"cmp"
	"slices"

	"github.com/shoal/shoal/internal/call"
)

// Track is a sequence of calls that are numbered together. Kernels number their own calls, because a
// graph replays them without the host.
type Track uint8

// The tracks. Collectives have the same numbers on all ranks; sends and receives do not.
const (
	HostCollectives Track = iota
	DeviceCollectives
	HostTransfers
	DeviceTransfers
	numTracks
)

var trackNames = [numTracks]string{"collective", "GPU collective", "transfer", "GPU transfer"}

func (t Track) String() string { return trackNames[t] }

func (t Track) collective() bool { return t <= DeviceCollectives }

// FlightRecorderLength is how many calls a track remembers.
const FlightRecorderLength = 64

// Entry is one call. Kernels write entries too.
type Entry struct {
	Number uint64
	Shape  call.Packed
	// Signature also tells a reader that the entry is whole.
	Signature uint64
	// Started and Finished are nanoseconds by the time that a monitor sees them: since 1970 on the host,
	// and by its own clock on a GPU. Finished is zero while the call runs.
	Started, Finished uint64
}

// FlightRecorder is a ring of recent calls, for diagnosis and traces.
type FlightRecorder [FlightRecorderLength]Entry

// Record notes a call and returns its signature.
func (r *FlightRecorder) Record(number uint64, shape call.Packed) uint64 {
	signature := shape.Signature(number)
	entry := &r[number%FlightRecorderLength]
	entry.Number, entry.Shape, entry.Signature = number, shape, signature
	return signature
}

// Find returns the shape of a call that is still in the ring.
func (r *FlightRecorder) Find(number uint64) (call.Packed, bool) {
	entry := r[number%FlightRecorderLength]
	return entry.Shape, entry.Number == number && entry.whole()
}

// At returns the place of a call, for its times.
func (r *FlightRecorder) At(number uint64) *Entry { return &r[number%FlightRecorderLength] }

// RecentInto returns the calls in the ring, oldest first, in the room of an earlier result.
func (r *FlightRecorder) RecentInto(room []Entry) []Entry {
	entries := slices.DeleteFunc(append(room[:0], r[:]...), func(e Entry) bool { return !e.whole() })
	slices.SortFunc(entries, func(a, b Entry) int { return cmp.Compare(int64(a.Number-b.Number), 0) })
	return entries
}

// Digest changes whenever a call is recorded.
func (r *FlightRecorder) Digest() uint64 {
	var sum uint64
	for i := range r {
		sum += r[i].Number
	}
	return sum
}

func (e Entry) whole() bool { return e.Signature == e.Shape.Signature(e.Number) }

func (e Entry) running() bool { return e.Started != 0 && e.Finished == 0 }

// Wait is a call that cannot go on until a peer acts. A Wait that stays the same is a stall.
type Wait struct {
	Track  Track
	Number uint64 // of a collective
	Shape  call.Packed
	Tag    int32 `json:",omitempty"`
	// Peer is the rank's own number in a collective that cannot tell whose data is late.
	Peer     int
	Progress uint64
	// Got and Want differ when the peer's message belongs to another call.
	Got, Want uint64
	// HasDeadline says that the caller's context replaces SHOAL_TIMEOUT.
	HasDeadline bool
}

// Engine is what a monitor needs from an engine. The methods are safe during calls.
type Engine interface {
	// Observe appends the current waits, and returns a number that changes with every collective. An
	// error is one that the engine cannot recover from. It allocates nothing.
	Observe(waits []Wait) (_ []Wait, activity uint64, _ error)
	// Recent stores the recent calls of the engine's tracks, reusing the room that is there.
	Recent(calls *Calls)
	// Halt ends all current and future waits. The monitor's Err is set by then.
	Halt()
}

// interruptible is an Engine whose Observe would hold up a call that is making progress.
type interruptible interface{ Busy() bool }

// Calls holds recent calls by track, oldest first.
type Calls [numTracks][]Entry

func findEntry(entries []Entry, number uint64) (Entry, bool) {
	i := slices.IndexFunc(entries, func(e Entry) bool { return e.Number == number })
	if i < 0 {
		return Entry{}, false
	}
	return entries[i], true
}

func (c *Calls) any() bool {
	return slices.ContainsFunc(c[:], func(calls []Entry) bool { return len(calls) > 0 })
}

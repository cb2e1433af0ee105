package health

import (
	"math"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/pulse"
	"github.com/shoal/shoal/internal/reduce"
)

// traceTick is how often a GPU's flight recorders are copied for a long trace.
const traceTick = 2 * time.Millisecond

var traceSamples pulse.Set

// sampler counts and logs the calls of an engine from its flight recorders, because a graph replays them without the
// host. Calls that have come and gone between two samples are counted as being like those that were seen.
type sampler struct {
	mu     sync.Mutex
	engine Engine // nil if there is none to sample
	calls  Calls
	// counted holds each track's latest call that is in the tallies.
	counted [numTracks]uint64
	tallies Tallies
	logs    [numTracks]CallLog
	clock   deviceClock
}

func (s *sampler) follow(engines []Engine, logged int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.engine, s.clock.lastSample = nil, time.Now().UnixNano()
	for _, engine := range engines {
		if _, counts := engine.(meter); !counts {
			s.engine = engine
		}
	}
	for track := range s.counted {
		s.counted[track], s.logs[track].Limit = call.FirstCount, logged
	}
}

func (s *sampler) sample() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.engine == nil {
		return
	}
	before := time.Now().UnixNano()
	s.engine.Recent(&s.calls)
	s.clock.adjust(s.calls[DeviceCollectives], before, time.Now().UnixNano())
	s.clock.toHost(s.calls[DeviceCollectives])
	for track, entries := range s.calls {
		s.count(track, entries)
	}
}

// count takes the new calls up to the first that still runs.
func (s *sampler) count(track int, entries []Entry) {
	for len(entries) > 0 && int64(entries[0].Number-s.counted[track]) <= 0 {
		entries = entries[1:]
	}
	seen := 0
	for seen < len(entries) && !entries[seen].running() {
		seen++
	}
	if seen == 0 {
		return
	}
	made := entries[seen-1].Number - s.counted[track]
	s.counted[track] = entries[seen-1].Number
	for i, entry := range entries[:seen] {
		weight := (made + uint64(i)) / uint64(seen) // these add up to made
		tally, shape := s.tallies.Of(entry.Shape), entry.Shape.Unpack()
		if tally.Calls += weight; shape.Type < reduce.NumHostTypes {
			tally.Bytes += weight * uint64(shape.Count*shape.Type.Size())
		}
		if entry.Finished > entry.Started {
			tally.Time += time.Duration(weight * (entry.Finished - entry.Started))
		}
		s.logs[track].Add(entry)
	}
}

// toHostClock is for collectives that the sampled engine has just given.
func (s *sampler) toHostClock(calls *Calls) {
	s.sample()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.engine != nil {
		s.clock.toHost(calls[DeviceCollectives])
	}
}

// deviceClock relates a GPU's clock to the host's. A time that a sample is the first to see was taken since the sample
// before, which bounds the offset from both sides. The offset moves only as far as those bounds push it.
type deviceClock struct {
	offset     int64
	latest     uint64 // of the GPU's times so far
	lastSample int64
}

func (c *deviceClock) adjust(entries []Entry, before, after int64) {
	var earliest, latest uint64 = math.MaxUint64, c.latest
	for _, entry := range entries {
		for _, at := range [...]uint64{entry.Started, entry.Finished} {
			if at > c.latest {
				earliest, latest = min(earliest, at), max(latest, at)
			}
		}
	}
	if latest > c.latest {
		c.offset = min(max(c.offset, c.lastSample-int64(earliest)), after-int64(latest))
	}
	c.latest, c.lastSample = latest, before
}

func (c *deviceClock) toHost(entries []Entry) {
	for i := range entries {
		for _, at := range [...]*uint64{&entries[i].Started, &entries[i].Finished} {
			if *at != 0 {
				*at += uint64(c.offset)
			}
		}
	}
}

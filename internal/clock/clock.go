// Package clock takes times for a few nanoseconds each, and leaves the arithmetic to whoever reads them.
package clock

import "time"

// reading pairs a value of Ticks with the time.
type reading struct {
	ticks uint64
	at    time.Time
}

// read takes the closest of a few pairs, since the thread may lose its processor during one.
func read() (best reading) {
	narrowest := ^uint64(0)
	for range 4 {
		before, at, after := Ticks(), time.Now(), Ticks()
		if after-before < narrowest {
			narrowest, best = after-before, reading{before + (after-before)/2, at}
		}
	}
	return best
}

var origin = read()

// Scale converts the ticks that have been taken so far.
type Scale struct {
	now          reading
	nanosPerTick float64
}

// NewScale measures the rate of the ticks over the life of the process.
func NewScale() Scale {
	now := read()
	return Scale{now, float64(now.at.Sub(origin.at)) / float64(max(now.ticks-origin.ticks, 1))}
}

// UnixNano returns the time of a value of Ticks. Zero stands for no time in both.
func (s Scale) UnixNano(ticks uint64) uint64 {
	if ticks == 0 {
		return 0
	}
	return uint64(s.now.at.UnixNano() - int64(float64(int64(s.now.ticks-ticks))*s.nanosPerTick))
}

// Duration returns the length of so many ticks.
func (s Scale) Duration(ticks uint64) time.Duration {
	return time.Duration(float64(ticks) * s.nanosPerTick)
}

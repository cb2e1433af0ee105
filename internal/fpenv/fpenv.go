// Package fpenv gives arithmetic the default floating-point state: rounding to nearest, denormals kept, no traps.
//
// Go never changes that state, but C code in the process does. Merely loading a library that was built with
// -ffast-math makes the thread flush denormals from then on, and so every thread that it starts.
package fpenv

import "runtime"

// State is a thread's control register: MXCSR on amd64, and FPCR on arm64.
type State uint32

// Saved is what Restore puts back.
type Saved struct {
	state   State
	changed bool
}

// Default keeps the goroutine on its thread, in the default state, until Restore is called on the result.
func Default() Saved { return Set(standard) }

// Set is Default for any state.
func Set(state State) Saved {
	runtime.LockOSThread()
	before := load()
	changed := before&control != state&control
	if changed {
		store(state)
	}
	return Saved{before, changed}
}

// Restore undoes Default or Set.
func (s Saved) Restore() {
	if s.changed {
		store(s.state)
	}
	runtime.UnlockOSThread()
}

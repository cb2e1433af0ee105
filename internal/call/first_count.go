//go:build !shoal_wrap

package call

// FirstCount is where a new communicator's counts of calls and messages start.
const FirstCount uint64 = 0

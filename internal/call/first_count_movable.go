//go:build shoal_wrap

package call

// FirstCount is a variable only in this build. Tests move it, on every rank, to just below the point where counts
// wrap: by more than plan.Depth, or fresh memory would pass for a message.
var FirstCount uint64

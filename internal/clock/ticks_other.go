//go:build !amd64 && !arm64

package clock

import "time"

// Ticks reads a counter that advances steadily.
func Ticks() uint64 { return uint64(time.Now().UnixNano()) }

//go:build shoal_wrap

package proxy

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
)

// In this build every test passes over the counts' wrap.
func init() { call.FirstCount -= 2 * plan.Depth }

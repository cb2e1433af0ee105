package rank

import (
	"github.com/shoal/shoal/internal/engine/gpu/driver"
	"github.com/shoal/shoal/internal/plan"
)

// site is where a rank's GPU lies in its machine.
type site struct{ BusID string }

// locate involves no other rank. The device is nil on a rank that has none.
func (r *Rank) locate(device *driver.Info) (site, error) {
	if device == nil {
		return site{}, nil
	}
	return site{BusID: device.BusID}, nil
}

// place gives the same result on every rank.
func (r *Rank) place([]introduction) *plan.Placement { return nil }

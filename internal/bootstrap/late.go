package bootstrap

import (
	"context"
	"sync/atomic"

	"github.com/shoal/shoal/internal/bootstrap/gather"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/lateness"
)

// watchJoining warns of the ranks that keep a new communicator waiting, until stop is called. The caller stores its
// seat once it has one. Without an answer from there, the holder of the rendezvous is the one that is late.
func watchJoining(cfg *config.Config, rank int, holder string) (seat *atomic.Pointer[gather.Seat], stop func()) {
	seat = new(atomic.Pointer[gather.Seat])
	return seat, lateness.Watch(cfg, rank, "the making of a communicator", func(ctx context.Context) string {
		var missing []int
		if s := seat.Load(); s != nil {
			missing = s.Missing(ctx)
		}
		switch len(missing) {
		case 0:
			return holder + " has not opened the rendezvous, or does not answer there"
		case 1:
			return gather.NameRanks(missing) + " has not joined"
		}
		return gather.NameRanks(missing) + " have not joined"
	})
}

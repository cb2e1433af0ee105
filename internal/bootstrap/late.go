package bootstrap

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/shoal/shoal/internal/bootstrap/rendezvous"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/lateness"
)

// watchJoining warns of the ranks that keep a new communicator waiting, until stop is called. The caller stores its
// client once it has one. Without an answer from there, the holder of the rendezvous is the one that is late.
func watchJoining(cfg *config.Config, rank int, holder string) (client *atomic.Pointer[rendezvous.Client], stop func()) {
	client = new(atomic.Pointer[rendezvous.Client])
	return client, lateness.Watch(cfg, fmt.Sprint("Rank ", rank), "the making of a communicator", func(ctx context.Context) string {
		var missing []int
		if c := client.Load(); c != nil {
			if missing = c.Missing(ctx); missing == nil && c.Relayed() {
				return holder + ", or a rank that relays its rendezvous, does not answer"
			}
		}
		switch len(missing) {
		case 0:
			return holder + " has not opened the rendezvous, or does not answer there"
		case 1:
			return rendezvous.NameRanks(missing) + " has not joined"
		}
		return rendezvous.NameRanks(missing) + " have not joined"
	})
}

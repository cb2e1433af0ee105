package comm

import (
	"slices"

	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/net"
)

// describeLinks returns the rank's traffic and adapters for metrics. It leaves out what kernels have sent, since reading
// that takes driver calls, which could break a graph capture.
func (r *Rank) describeLinks() health.Links {
	links := health.Links{HostBytesSent: map[string]uint64{}, Adapters: []health.Adapter{}}
	sent := make([]uint64, r.Group.Size())
	r.Host.AddTraffic(sent)
	for peer, bytes := range sent {
		switch {
		case bytes == 0:
		case r.layout.domains[peer] == r.layout.domains[r.Group.Rank()]:
			links.HostBytesSent["shared memory"] += bytes
		default:
			links.HostBytesSent["network"] += bytes
		}
	}
	for _, network := range []*net.Transport{r.links.network, r.gpuLinks.network} {
		if network == nil {
			continue
		}
		traits := network.Traits()
		used := health.Adapter{Network: traits.Name, Name: traits.Adapter.Name, Port: traits.Adapter.Port, BytesPerSecond: 1e9 * traits.Adapter.GBps}
		if !slices.Contains(links.Adapters, used) {
			links.Adapters = append(links.Adapters, used)
		}
	}
	return links
}

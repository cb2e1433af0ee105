package socket

import (
	"net/netip"
	"slices"

	"github.com/shoal/shoal/internal/config"
)

// ByInterface returns the best address of each interface through which other machines may reach this one.
func ByInterface(cfg *config.Config) map[string]netip.Addr {
	present, _ := interfaceAddresses()
	allowed, _ := choose(cfg, Reach{OtherMachines: true}, present)
	best := map[string]netip.Addr{}
	for _, address := range slices.Backward(allowed) {
		best[present[slices.IndexFunc(present, func(a interfaceAddress) bool { return a.address == address })].name] = address
	}
	return best
}

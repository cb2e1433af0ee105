package socket

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/config"
)

const (
	mostAddresses = 8
	// fewestAnnounced is how many addresses peers hear of at least: an ID has little room.
	fewestAnnounced = 3
)

func choose(cfg *config.Config, reach Reach, present []interfaceAddress) ([]netip.Addr, error) {
	chosen, err := candidates(cfg, reach, present)
	var addresses []netip.Addr
	for _, a := range chosen {
		addresses = append(addresses, a.address)
	}
	return addresses, err
}

// candidates returns the addresses to offer, the most promising first.
func candidates(cfg *config.Config, reach Reach, present []interfaceAddress) ([]interfaceAddress, error) {
	chosen, err := allowed(cfg, reach, present)
	if err != nil {
		return nil, err
	}
	// Loopback serves one machine best, and several only as a last resort.
	chosen = preferring(chosen, func(a interfaceAddress) bool { return a.address.IsLoopback() != reach.OtherMachines })
	likeNCCL := choiceOfNCCL(chosen, cfg.SocketIfname != "")
	// Every container's interface has a link-local address, so these are offered only for a reason.
	if slices.ContainsFunc(chosen, func(a interfaceAddress) bool { return a.running && !a.isBridge() && !needsZone(a.address) }) {
		chosen = slices.DeleteFunc(chosen, func(a interfaceAddress) bool {
			return needsZone(a.address) && a != likeNCCL && a.address != reach.Proven
		})
	}
	slices.SortStableFunc(chosen, func(a, b interfaceAddress) int {
		return cmp.Or(a.preference(reach)-b.preference(reach), a.address.BitLen()-b.address.BitLen())
	})
	// However many look better, peers must hear of the addresses that are known to serve.
	advance(chosen, slices.Index(chosen, likeNCCL), fewestAnnounced-1)
	advance(chosen, slices.IndexFunc(chosen, func(a interfaceAddress) bool { return a.address == reach.Proven }), mostAddresses-1)
	return chosen, nil
}

// allowed returns the addresses that fit the settings.
func allowed(cfg *config.Config, reach Reach, present []interfaceAddress) ([]interfaceAddress, error) {
	filter, err := config.ParseInterfaceFilter(cfg.SocketIfname)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", cfg.Spelling("SHOAL_SOCKET_IFNAME"), err)
	}
	chosen := where(present, func(a interfaceAddress) bool {
		inFamily := cfg.SocketFamily == "" || a.address.Is4() == (cfg.SocketFamily == config.IPv4)
		return filter.Selects(a.label) && (inFamily || rendezvousOverrulesFamily(cfg) && cfg.SocketIfname == "" && a.address == reach.Proven)
	})
	if len(chosen) == 0 {
		return nil, fmt.Errorf("no network interface that is up fits %s=%q and %s=%q: choose among %v",
			cfg.Spelling("SHOAL_SOCKET_IFNAME"), cfg.SocketIfname, cfg.Spelling("SHOAL_SOCKET_FAMILY"), cfg.SocketFamily, present)
	}
	return chosen, nil
}

// choiceOfNCCL returns the one address that NCCL would use, on which a cluster may have come to rely.
func choiceOfNCCL(chosen []interfaceAddress, named bool) interfaceAddress {
	chosen = preferring(chosen, func(a interfaceAddress) bool { return a.running })
	if !named {
		chosen = preferring(chosen, func(a interfaceAddress) bool { return a.startsWith("ib") })
		for _, avoided := range []string{"virbr", "lo", "docker"} {
			chosen = preferring(chosen, func(a interfaceAddress) bool { return !a.startsWith(avoided) })
		}
	}
	return chosen[0]
}

// preference is lower for a better address.
func (a interfaceAddress) preference(reach Reach) int {
	switch {
	case !a.running:
		return 6
	case a.startsWith("ib") && !needsZone(a.address):
		return 0
	case a.address == reach.Proven:
		return 1
	case a.isBridge() && needsZone(a.address):
		return 5
	case a.isBridge():
		return 4
	case needsZone(a.address):
		return 3
	}
	return 2
}

// isBridge reports whether the interface leads to containers or virtual machines.
func (a interfaceAddress) isBridge() bool {
	return slices.ContainsFunc([]string{"docker", "br-", "virbr", "cni", "flannel"}, a.startsWith)
}

func (a interfaceAddress) startsWith(prefix string) bool { return strings.HasPrefix(a.label, prefix) }

func where(all []interfaceAddress, keep func(interfaceAddress) bool) []interfaceAddress {
	return slices.DeleteFunc(slices.Clone(all), func(a interfaceAddress) bool { return !keep(a) })
}

// preferring returns the addresses that keep accepts, or all of them if it accepts none.
func preferring(all []interfaceAddress, keep func(interfaceAddress) bool) []interfaceAddress {
	if kept := where(all, keep); len(kept) > 0 {
		return kept
	}
	return all
}

// advance moves an element forward to the given place, unless it is there or further already.
func advance(list []interfaceAddress, from, to int) {
	for ; from > to; from-- {
		list[from-1], list[from] = list[from], list[from-1]
	}
}

package socket

import (
	"cmp"
	"net"
	"net/netip"
	"slices"
	"sync"
)

// zonesReached holds the interface through which each link-local address last answered.
var zonesReached sync.Map

// withZones replaces each link-local endpoint by one for every interface through which it may be reached. Machines
// name their interfaces differently, so a zone that came with the address only says which to try first.
func withZones(endpoints []Endpoint) (all []Endpoint) {
	for _, endpoint := range endpoints {
		target, err := netip.ParseAddrPort(endpoint.Address)
		if err != nil || !needsZone(target.Addr()) {
			all = append(all, endpoint)
			continue
		}
		for _, zone := range zonesFor(target.Addr()) {
			all = append(all, Endpoint{endpoint.Network, netip.AddrPortFrom(target.Addr().WithZone(zone), target.Port()).String()})
		}
	}
	return all
}

func zonesFor(target netip.Addr) (zones []string) {
	present, _ := interfaceAddresses() // without any, dialling the address as it is gives the error
	present = where(present, func(a interfaceAddress) bool { return needsZone(a.address) })
	reached, _ := zonesReached.Load(target.WithZone(""))
	order := func(a interfaceAddress) int {
		switch {
		case a.name == reached:
			return -2
		case a.name == target.Zone():
			return -1
		}
		return a.preference(Reach{Proven: target.WithZone("")})
	}
	slices.SortStableFunc(present, func(a, b interfaceAddress) int { return cmp.Compare(order(a), order(b)) })
	for _, a := range present {
		if !slices.Contains(zones, a.name) {
			zones = append(zones, a.name)
		}
	}
	if zones == nil {
		return []string{target.Zone()}
	}
	return zones
}

// rememberZone spares later connections the wait for the wrong interfaces.
func rememberZone(conn net.Conn) {
	if far, ok := conn.RemoteAddr().(*net.TCPAddr); ok && far.Zone != "" {
		zonesReached.Store(AddrPort(far).Addr(), far.Zone)
	}
}

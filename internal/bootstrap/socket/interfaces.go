package socket

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/config"
)

const mostAddresses = 8

// Reach says who must be able to reach a TCP listener.
type Reach struct {
	OtherMachines bool
	// Proven is an address of this machine that another one has reached, if any is known.
	Proven netip.Addr
}

// TCPNetwork returns the network, in the terms of package net, that the settings allow.
func TCPNetwork(cfg *config.Config) string {
	switch cfg.SocketFamily {
	case config.IPv4:
		return "tcp4"
	case config.IPv6:
		return "tcp6"
	}
	return "tcp"
}

// TCP returns the endpoints of addresses.
func TCP(addresses ...netip.AddrPort) []Endpoint {
	endpoints := make([]Endpoint, len(addresses))
	for i, address := range addresses {
		endpoints[i] = Endpoint{"tcp", address.String()}
	}
	return endpoints
}

// AddrPort returns a TCP address in its plain form, and the zero value for any other address.
func AddrPort(address net.Addr) netip.AddrPort {
	tcp, _ := address.(*net.TCPAddr)
	return netip.AddrPortFrom(tcp.AddrPort().Addr().Unmap(), tcp.AddrPort().Port())
}

// Addresses returns this machine's addresses that peers might reach, the most promising first. No rule can tell
// which of them works, so diallers try them all.
func Addresses(cfg *config.Config, reach Reach) ([]netip.Addr, error) {
	present, err := interfaceAddresses()
	if err != nil {
		return nil, Explain(fmt.Errorf("listing network interfaces: %w", err))
	}
	return choose(cfg, reach, present)
}

// ListenTCP opens a port on each of the Addresses, or on one if only this machine will dial.
func ListenTCP(cfg *config.Config, reach Reach) ([]net.Listener, error) {
	addresses, err := Addresses(cfg, reach)
	if err != nil {
		return nil, err
	}
	var listeners []net.Listener
	for _, address := range addresses {
		var listener net.Listener
		// An IPv6 address cannot be bound while it is still being checked for duplicates.
		if listener, err = TCP(netip.AddrPortFrom(address, 0))[0].Listen(); err != nil {
			continue
		}
		listeners = append(listeners, listener)
		if len(listeners) == mostAddresses || !reach.OtherMachines {
			break
		}
	}
	if len(listeners) == 0 {
		return nil, err
	}
	return listeners, nil
}

// InterfaceOf returns the name of the interface that has an address, or "".
func InterfaceOf(address netip.Addr) string {
	present, _ := interfaceAddresses() // the name is only for people to read
	for _, a := range present {
		if a.address == address {
			return a.name
		}
	}
	return ""
}

type interfaceAddress struct {
	name    string
	address netip.Addr
}

func (a interfaceAddress) String() string { return a.name + " " + a.address.String() }

// interfaceAddresses leaves out link-local IPv6 addresses, which mean nothing without the dialler's zone.
func interfaceAddresses() ([]interfaceAddress, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	var found []interfaceAddress
	for _, device := range interfaces {
		if device.Flags&net.FlagUp == 0 {
			continue
		}
		addresses, err := device.Addrs()
		if err != nil {
			return nil, err
		}
		for _, address := range addresses {
			prefix, err := netip.ParsePrefix(address.String())
			if ip := prefix.Addr(); err == nil && (ip.Is4() || !ip.IsLinkLocalUnicast()) {
				found = append(found, interfaceAddress{device.Name, ip})
			}
		}
	}
	return found, nil
}

func choose(cfg *config.Config, reach Reach, present []interfaceAddress) ([]netip.Addr, error) {
	filter, err := config.ParseInterfaceFilter(cfg.SocketIfname)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", cfg.Spelling("SHOAL_SOCKET_IFNAME"), err)
	}
	chosen := slices.DeleteFunc(slices.Clone(present), func(a interfaceAddress) bool {
		return !filter.Selects(a.name) ||
			cfg.SocketFamily == config.IPv4 && !a.address.Is4() || cfg.SocketFamily == config.IPv6 && a.address.Is4()
	})
	if len(chosen) == 0 {
		return nil, fmt.Errorf("no network interface that is up fits %s=%q and %s=%q: choose among %v",
			cfg.Spelling("SHOAL_SOCKET_IFNAME"), cfg.SocketIfname, cfg.Spelling("SHOAL_SOCKET_FAMILY"), cfg.SocketFamily, present)
	}
	// Loopback serves one machine best, and several only as a last resort.
	unsuited := func(a interfaceAddress) bool { return a.address.IsLoopback() == reach.OtherMachines }
	if suited := slices.DeleteFunc(slices.Clone(chosen), unsuited); len(suited) > 0 {
		chosen = suited
	}
	slices.SortStableFunc(chosen, func(a, b interfaceAddress) int {
		return cmp.Or(a.preference(reach)-b.preference(reach), a.address.BitLen()-b.address.BitLen())
	})
	addresses := make([]netip.Addr, len(chosen))
	for i, a := range chosen {
		addresses[i] = a.address
	}
	return addresses, nil
}

// preference is lower for a better address.
func (a interfaceAddress) preference(reach Reach) int {
	hasPrefix := func(prefix string) bool { return strings.HasPrefix(a.name, prefix) }
	switch {
	case hasPrefix("ib"):
		return 0
	case a.address == reach.Proven:
		return 1
	case slices.ContainsFunc([]string{"docker", "br-", "virbr", "cni", "flannel"}, hasPrefix):
		return 3
	}
	return 2
}

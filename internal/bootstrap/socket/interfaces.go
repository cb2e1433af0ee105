package socket

import (
	"context"
	"net"
	"net/netip"

	"github.com/shoal/shoal/internal/config"
)

// Reach says who must be able to reach a TCP listener.
type Reach struct {
	OtherMachines bool
	// Proven is an address of this machine that another one has reached, if any is known.
	Proven netip.Addr
}

// TCPNetwork returns the network, in the terms of package net, that the settings allow for a rendezvous.
func TCPNetwork(cfg *config.Config) string {
	if rendezvousOverrulesFamily(cfg) {
		return "tcp"
	}
	switch cfg.SocketFamily {
	case config.IPv4:
		return "tcp4"
	case config.IPv6:
		return "tcp6"
	}
	return "tcp"
}

// rendezvousOverrulesFamily is true where NCCL would use NCCL_COMM_ID's address whatever its family.
func rendezvousOverrulesFamily(cfg *config.Config) bool {
	return cfg.CommID != "" && !cfg.Strict("SHOAL_SOCKET_FAMILY")
}

// TCP returns the endpoints of addresses.
func TCP(addresses ...netip.AddrPort) []Endpoint {
	endpoints := make([]Endpoint, len(addresses))
	for i, address := range addresses {
		endpoints[i] = Endpoint{"tcp", address.String()}
	}
	return endpoints
}

// AddrPort returns a TCP address in its plain form, without a zone, and the zero value for any other address.
func AddrPort(address net.Addr) netip.AddrPort {
	tcp, _ := address.(*net.TCPAddr)
	return netip.AddrPortFrom(tcp.AddrPort().Addr().Unmap().WithZone(""), tcp.AddrPort().Port())
}

// Addresses returns this machine's addresses that peers might reach, the most promising first. No rule can tell
// which of them works, so diallers try them all.
func Addresses(cfg *config.Config, reach Reach) ([]netip.Addr, error) {
	present, err := interfaceAddresses()
	if err != nil {
		return nil, err
	}
	return choose(cfg, reach, present)
}

// ListenTCP opens a port on each of the Addresses, or on one if only this machine will dial.
func ListenTCP(cfg *config.Config, reach Reach) ([]net.Listener, error) {
	present, err := interfaceAddresses()
	if err != nil {
		return nil, err
	}
	if !reach.Proven.IsValid() && (reach.OtherMachines || cfg.SocketFamily != "") {
		reach.Proven = besideRendezvous(cfg.CommID, present)
	}
	chosen, err := candidates(cfg, reach, present)
	var listeners []net.Listener
	// Interfaces may share a link-local address. Peers cannot tell them apart, so they get one port.
	ports := map[netip.Addr]uint16{}
	for _, a := range chosen {
		var listener net.Listener
		// An IPv6 address cannot be bound while it is still being checked for duplicates.
		if listener, err = TCP(netip.AddrPortFrom(a.zoned(), ports[a.address]))[0].Listen(); err != nil {
			continue
		}
		listeners, ports[a.address] = append(listeners, listener), AddrPort(listener.Addr()).Port()
		if len(listeners) == mostAddresses || !reach.OtherMachines {
			break
		}
	}
	if len(listeners) == 0 {
		return nil, err
	}
	return listeners, nil
}

// besideRendezvous returns this machine's address in the subnet of the rendezvous's host:port, if it has one. The
// machine that holds the rendezvous has no other way to tell where its peers are.
func besideRendezvous(hostPort string, present []interfaceAddress) netip.Addr {
	host, _, err := net.SplitHostPort(hostPort)
	if err != nil {
		return netip.Addr{}
	}
	ctx, cancel := context.WithTimeout(context.Background(), connectTime)
	defer cancel()
	found, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", host) // without an answer, the usual order holds
	for _, address := range found {
		address = address.Unmap().WithZone("")
		// Every interface is in the link-local subnet, so the address itself goes first.
		for _, exact := range []bool{true, false} {
			for _, a := range present {
				if a.address == address || !exact && a.subnet.Contains(address) {
					return a.address
				}
			}
		}
	}
	return netip.Addr{}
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

package socket

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// interfaceAddress is one address of an interface that is up.
type interfaceAddress struct {
	name string
	// label is what settings select by: an alias such as eth0:1, or else the name.
	label   string
	address netip.Addr // without a zone, which would mean nothing to another machine
	subnet  netip.Prefix
	running bool // the interface has a carrier
}

func (a interfaceAddress) String() string { return a.label + " " + a.address.String() }

func needsZone(address netip.Addr) bool { return address.Is6() && address.IsLinkLocalUnicast() }

// zoned returns the address in the form that can be bound.
func (a interfaceAddress) zoned() netip.Addr {
	if needsZone(a.address) {
		return a.address.WithZone(a.name)
	}
	return a.address
}

// interfaceAddresses keeps the kernel's order, which NCCL goes by. It asks the kernel itself because package net
// does not give labels.
func interfaceAddresses() (found []interfaceAddress, err error) {
	defer func() {
		if err != nil {
			err = Explain(fmt.Errorf("listing network interfaces: %w", err))
		}
	}()
	devices, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	table, err := syscall.NetlinkRIB(unix.RTM_GETADDR, unix.AF_UNSPEC)
	if err != nil {
		return nil, err
	}
	messages, err := syscall.ParseNetlinkMessage(table)
	if err != nil {
		return nil, err
	}
	for _, message := range messages {
		if a, ok := decodeAddress(&message, devices); ok {
			found = append(found, a)
		}
	}
	return found, nil
}

func decodeAddress(message *syscall.NetlinkMessage, devices []net.Interface) (a interfaceAddress, ok bool) {
	var head unix.IfAddrmsg
	if _, err := binary.Decode(message.Data, binary.NativeEndian, &head); err != nil || message.Header.Type != unix.RTM_NEWADDR {
		return a, false
	}
	attributes, err := syscall.ParseNetlinkRouteAttr(message)
	i := slices.IndexFunc(devices, func(device net.Interface) bool { return device.Index == int(head.Index) })
	if err != nil || i < 0 || devices[i].Flags&net.FlagUp == 0 {
		return a, false
	}
	a = interfaceAddress{name: devices[i].Name, label: devices[i].Name, running: devices[i].Flags&net.FlagRunning != 0}
	var local, far netip.Addr // the two differ on a point-to-point link
	for _, attribute := range attributes {
		switch attribute.Attr.Type {
		case unix.IFA_LOCAL:
			local, _ = netip.AddrFromSlice(attribute.Value)
		case unix.IFA_ADDRESS:
			far, _ = netip.AddrFromSlice(attribute.Value)
		case unix.IFA_LABEL:
			a.label = unix.ByteSliceToString(attribute.Value)
		}
	}
	a.address = cmp.Or(local, far)
	a.subnet = netip.PrefixFrom(a.address, int(head.Prefixlen))
	return a, a.address.IsValid()
}

package emulator

import (
	"errors"
	"fmt"

	"github.com/shoal/shoal/internal/device/driver"
)

// owner and path are the twins of Owner and Path in routes.h.
type (
	owner uint16
	path  uint8
)

const (
	ownerNobody owner = iota
	ownerHost
	ownerFirstDevice
	ownerPrivate owner = 0x8000
)

const (
	pathWhole path = iota
	pathTearing
	pathBroken
	pathNone
)

func (d *device) owner() owner { return ownerFirstDevice + owner(d.ordinal) }

// paths lists them by device, then by owner.
func (o *Options) paths() (paths []path) {
	for from := range o.Devices {
		paths = append(paths, pathWhole, pathTearing) // the host is behind PCIe
		for to := range o.Devices {
			paths = append(paths, o.path(from, to))
		}
	}
	return paths
}

func (o *Options) path(from, to int) path {
	switch link := o.link(from, to); {
	case !link.Reachable:
		return pathNone
	case from != to && o.BrokenP2P != nil && o.BrokenP2P(from, to):
		return pathBroken
	case !link.WholeLines:
		return pathTearing
	}
	return pathWhole
}

func (o *Options) link(from, to int) driver.Link {
	link := driver.Link{Reachable: true, WholeLines: true}
	if o.Link != nil && from != to {
		link = o.Link(from, to)
	}
	link.Known = true
	return link
}

func (d *device) LinkTo(peer driver.UUID) (driver.Link, error) {
	for _, other := range d.emulator.devices {
		if other.info.UUID == peer {
			return d.emulator.options.link(d.ordinal, other.ordinal), nil
		}
	}
	return driver.Link{}, nil
}

func (d *device) checkPath(to *device) error {
	if !d.emulator.options.link(d.ordinal, to.ordinal).Reachable {
		return fmt.Errorf("device %d has no path to the memory of device %d", d.ordinal, to.ordinal)
	}
	return nil
}

func (d *device) EnablePeer(peer driver.Device) error {
	other, emulated := peer.(*device)
	if !emulated || other.emulator != d.emulator {
		return errors.New("EnablePeer: the peer belongs to another driver")
	}
	return d.checkPath(other)
}

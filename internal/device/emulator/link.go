package emulator

import (
	"errors"
	"fmt"

	"github.com/shoal/shoal/internal/device/driver"
)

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

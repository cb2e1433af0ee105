package verbs

import (
	"net/netip"

	"github.com/shoal/shoal/internal/bootstrap/wire"
	"github.com/shoal/shoal/internal/net/adapter"
)

// invitation is what a handle holds.
type invitation struct {
	Secret   [16]byte
	Listener uint64
	// Places are where the network listens, each after its length. A host with an interface for each rail has many.
	Used   uint8
	Places [adapter.HandleBytes - 25]byte
}

func (i *invitation) key() wire.Key { return wire.NewKey("verbs", string(i.Secret[:])) }

// add reports whether there was room.
func (i *invitation) add(place netip.AddrPort) bool {
	encoded, _ := netip.AddrPortFrom(place.Addr().Unmap().WithZone(""), place.Port()).MarshalBinary() // it never fails
	free := i.Places[i.Used:]
	if len(encoded) >= len(free) {
		return false
	}
	free[0] = byte(copy(free[1:], encoded))
	i.Used += 1 + free[0]
	return true
}

// places returns nil for bytes that are no invitation.
func (i *invitation) places() (all []netip.AddrPort) {
	for rest := i.Places[:min(int(i.Used), len(i.Places))]; len(rest) > 0; {
		var place netip.AddrPort
		end := 1 + int(rest[0])
		if end > len(rest) || place.UnmarshalBinary(rest[1:end]) != nil || !place.IsValid() {
			return nil
		}
		all, rest = append(all, place), rest[end:]
	}
	return all
}

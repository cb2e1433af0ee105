package verbs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/shoal/shoal/internal/config"
)

// GID is an entry of a port's table of addresses.
type GID struct {
	Index   int
	Address netip.Addr
	version int // of RoCE
}

func (g GID) String() string { return fmt.Sprintf("GID %d (%v)", g.Index, g.Address.Unmap()) }

// mostGIDs is how many entries a queue pair can name.
const mostGIDs = 256

// gidAt returns an entry, and whether the table has one there.
func (p Port) gidAt(index int) (GID, bool) {
	address, err := netip.ParseAddr(p.read("gids/" + strconv.Itoa(index)))
	if raw := address.As16(); err != nil || binary.BigEndian.Uint64(raw[8:]) == 0 && (address.IsUnspecified() || address.IsLinkLocalUnicast()) {
		return GID{}, false
	}
	g := GID{Index: index, Address: address, version: 1}
	if p.read("gid_attrs/types/"+strconv.Itoa(index)) == "RoCE v2" {
		g.version = 2
	}
	return g, true
}

func (p Port) gids(yield func(GID) bool) {
	for index := range mostGIDs {
		if g, ok := p.gidAt(index); ok && !yield(g) {
			return
		}
	}
}

// GID returns the address that the port sends from, which is the one that NCCL would choose.
func (p Port) GID(cfg *config.Config) (GID, error) {
	if p.Link == InfiniBand {
		if g, ok := p.gidAt(1); ok && routerLID(g.Address) != 0 {
			return g, nil
		}
		g, _ := p.gidAt(0) // inside a subnet, the LID is enough
		return g, nil
	}
	if cfg.IBGIDIndex != "" {
		return p.namedGID(cfg)
	}
	best, bestFit := GID{}, -1
	for g := range p.gids {
		if fit := g.fit(cfg); fit > bestFit {
			best, bestFit = g, fit
		}
		if bestFit == fitsWholly {
			break
		}
	}
	if bestFit < 0 {
		return GID{}, p.failure(errors.New("it has no GID"), "give its network interface an IP address, in this network namespace")
	}
	return best, nil
}

const (
	fitsNot = iota
	fitsButForVersion
	fitsWholly
)

func (g GID) fit(cfg *config.Config) int {
	address, wantIPv4 := g.Address.Unmap(), cfg.IBAddressFamily == config.IPv4
	// A range of the other family does not count.
	ranged := cfg.IBAddressRange.IsValid() && cfg.IBAddressRange.Addr().Is4() == wantIPv4
	switch {
	case address.Is4() != wantIPv4, address.Is6() && address.IsLinkLocalUnicast(), ranged && !cfg.IBAddressRange.Contains(address):
		return fitsNot
	case g.version != cfg.IBRoCEVersion:
		return fitsButForVersion
	}
	return fitsWholly
}

func (p Port) namedGID(cfg *config.Config) (GID, error) {
	index, _ := strconv.Atoi(cfg.IBGIDIndex) // the settings have checked it
	if g, ok := p.gidAt(index); ok {
		return g, nil
	}
	advice := []string{"unset it"}
	for g := range p.gids {
		advice = append(advice, fmt.Sprintf("%d for %v with RoCE v%d", g.Index, g.Address.Unmap(), g.version))
	}
	return GID{}, p.failure(fmt.Errorf("%s=%d names an empty entry of its table of GIDs", cfg.Spelling("SHOAL_IB_GID_INDEX"), index),
		strings.Join(advice, ", or write "))
}

// routerLID returns the LID by which other InfiniBand subnets reach a GID, or 0.
func routerLID(gid netip.Addr) uint16 {
	raw := gid.As16()
	return binary.BigEndian.Uint16(raw[4:])
}

func subnetOf(gid netip.Addr) uint16 {
	raw := gid.As16()
	return binary.BigEndian.Uint16(raw[6:])
}

package net

import (
	"errors"
	"fmt"
	"strconv"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/plugin"
	"github.com/shoal/shoal/internal/net/verbs"
	"github.com/shoal/shoal/internal/topo"
)

func openPlugin(group *bootstrap.Group, cfg *config.Config, tag uint16) (adapter.Network, error) {
	id, _ := strconv.ParseUint(group.Name(), 16, 64) // the name is hexadecimal
	return plugin.Open(cfg, id+uint64(tag), cfg.Logger().With("subsystem", "INIT,NET"))
}

// OpenAdapters starts the network of adapters that this rank would offer to a job, for a tool that uses them directly.
func OpenAdapters(group *bootstrap.Group, cfg *config.Config) (network adapter.Network, isPlugin bool, why error) {
	kinds := candidates(cfg, false)
	for _, k := range kinds {
		var err error
		switch {
		case k == overPlugin:
			network, err = openPlugin(group, cfg, 0)
		case k == overVerbs && cfg.IBDisable && len(kinds) > 1:
			err = errors.New("it has " + cfg.Spelling("SHOAL_IB_DISABLE") + "=1")
		case k == overVerbs:
			network, err = verbs.Open(cfg)
		case why == nil:
			err = fmt.Errorf("%s asks for %s", cfg.Spelling("SHOAL_NET"), cfg.Net)
		default:
			continue
		}
		if err == nil {
			return network, k == overPlugin, nil
		}
		if why != nil {
			err = fmt.Errorf("%w; and %w", why, err)
		}
		why = err
	}
	return nil, false, why
}

// WithAdapters returns the machine with the network's adapters as its NICs. If a plugin names a topology file, that is
// applied too, since a cloud's virtual machine may hide its PCIe tree.
func WithAdapters(m *topo.Machine, network adapter.Network, cfg *config.Config) *topo.Machine {
	if p, describes := network.(interface{ TopologyFile() string }); describes && p.TopologyFile() != "" && cfg.TopoFile == "" {
		if file, err := topo.ReadFile(p.TopologyFile()); err == nil {
			m = file.Over(m)
		} else {
			cfg.Logger().Warn("ignoring the net plugin's topology file", "error", err)
		}
	}
	nics := make([]topo.NIC, len(network.Adapters()))
	for i, a := range network.Adapters() {
		nics[i] = topo.NIC{Name: a.Name, Port: a.Port, Mbps: int(a.GBps * 8000)}
		nics[i].BusID, _ = topo.ParseBusID(a.BusID)
	}
	return m.WithNICs(nics)
}

// GPUDirect returns the ways in which an adapter can reach the memory of a GPU that is near enough. A plugin may need
// no peer-memory module, as on EFA.
func GPUDirect(cfg *config.Config, a adapter.Properties, gpu driver.GPUDirect, isPlugin bool) (dmaBuf, peerMemory bool) {
	return a.DmaBuf && gpu.DmaBuf && cfg.DmaBuf && (!gpu.DmaBufOnRequest || cfg.DmaBufGiven()), a.PeerMemory && (gpu.PeerMemory || isPlugin)
}

// Farthest returns how far an adapter may be from a GPU for GPUDirect. On C2C, the way to any adapter leads through a CPU.
func Farthest(cfg *config.Config, gpu driver.GPUDirect) topo.Distance {
	if gpu.OnC2C && (cfg.GDRLevel == "P2C" || cfg.GDRLevel == "PXN") {
		return topo.OneNode
	}
	return topo.Farthest(cfg.GDRLevel)
}

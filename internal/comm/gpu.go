package comm

import (
	"context"
	"slices"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu"
	"github.com/shoal/shoal/internal/engine/host"
	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/plan"
)

// gpuNetworkTag tells the proxies' network from the host engines'.
const gpuNetworkTag = 1

// devices holds every rank's GPU, or nil.
type devices []*driver.Info

func (d devices) any() bool {
	return slices.ContainsFunc(d, func(info *driver.Info) bool { return info != nil })
}

// mixed reports whether only some ranks have a GPU. Their kernels then talk to the others' host engines.
func (d devices) mixed() bool { return d.any() && slices.Contains(d, nil) }

// Mixed reports whether only some ranks have a GPU, in which case those take no host memory.
func (r *Rank) Mixed() bool { return r.mixed }

// gpuIslands is equal for ranks that reach each other's memory, with kernels or from the host. It is
// numbered from 0, as plans need.
func (r *Rank) gpuIslands(all devices) (islands []int, count int) {
	type identity struct {
		host, loner int
		gpu         bool
		vendor      driver.Vendor
	}
	numbers := map[identity]int{}
	for rank, peer := range r.Group.Peers() {
		id := identity{host: peer.Host, gpu: all[rank] != nil}
		if id.gpu {
			id.vendor = all[rank].Vendor
		}
		if id.gpu && r.config.P2PDisable {
			id.loner = rank
		}
		if _, known := numbers[id]; !known {
			numbers[id] = len(numbers)
		}
		islands = append(islands, numbers[id])
	}
	return islands, len(numbers)
}

// takesTurns reports whether ranks should wait on their streams, because two of them cannot run kernels together.
func (r *Rank) takesTurns(all devices) bool {
	if r.config.StreamWaits != "" {
		return r.config.StreamWaits == "1"
	}
	peers := r.Group.Peers()
	for a := range all {
		for b := range all {
			if all[a].TimeSliced && all[a].UUID == all[b].UUID && peers[a].Process != peers[b].Process {
				return true
			}
		}
	}
	return false
}

// openGPU is collective when any rank has a GPU. The device is nil on a rank that has none.
func (r *Rank) openGPU(ctx context.Context, device *gpu.Device, all devices) (err error) {
	islands, count := r.gpuIslands(all)
	options := gpu.Options{
		Group: r.Group, Monitor: r.Monitor, Device: device, Devices: all, MaxBlocks: r.config.MaxBlocks, Islands: islands,
		MaxLentBytes: r.config.MaxLentBytes,
	}
	switch {
	case r.mixed:
		options.Network, options.PieceBytes = r.links.network, r.Host.SliceBytes[plan.Simple]
	case count > 1:
		options.PieceBytes = gpu.PortablePieceBytes(len(all))
		frames := net.Options{Tag: gpuNetworkTag, Channels: host.Channels, MaxBytes: options.PieceBytes, Failed: r.failLink}
		if r.gpuLinks.network, err = net.Open(ctx, r.Group, r.gpuNetworkConfig(), frames); err != nil {
			return err
		}
		options.Network = r.gpuLinks.network
	case r.takesTurns(all):
		options.Bells, err = r.shareMemory(ctx, gpu.BellBytes(len(all)))
	default:
		options.Notices, err = r.shareMemory(ctx, gpu.NoticeBytes(len(all)))
	}
	if err != nil {
		return err
	}

	gpus := algo.GPUs{Domains: islands, Blocks: host.Workers, InlineBytes: -1, RoundTrip: 1, HostPeers: r.mixed}
	gpus.Uses[algo.Network] = true
	if device == nil {
		r.HostRouter = r.newRouter(algo.OnGPUs(len(all), gpus, r.placement))
		return gpu.Attend(ctx, r.Group)
	}
	if r.GPU, err = gpu.New(ctx, options); err != nil {
		return err
	}
	if count == 1 {
		gpus = algo.GPUs{
			Blocks: r.GPU.Blocks(), InlineBytes: r.GPU.InlineBytes(), PairGBps: 1500, EgressGBps: 1500, RoundTrip: 1,
			StreamWaits: r.GPU.TakesTurns(),
		}
		gpus.Uses[algo.Fabric], gpus.Uses[algo.PCIe] = true, !r.GPU.WholeLines()
	}
	r.GPURouter = r.newRouter(algo.OnGPUs(len(all), gpus, r.placement))
	return nil
}

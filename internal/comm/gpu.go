package comm

import (
	"context"
	"slices"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu"
	"github.com/shoal/shoal/internal/engine/host"
	"github.com/shoal/shoal/internal/mem"
	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/msccl"
	"github.com/shoal/shoal/internal/topo"
)

// gpuNetworkTag keeps the connections of the proxies' network apart from those of the host engines'.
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

// openGPU is collective when any rank has a GPU. The device is nil on a rank that has none.
func (r *Rank) openGPU(ctx context.Context, device *gpu.Device) (err error) {
	if err := r.openConnections(ctx, device); err != nil {
		return err
	}
	gpus := r.describeGPUs()
	options := gpu.Options{Device: device, Monitor: r.Monitor, Connections: r.Connections}
	if gpus.StreamWaits {
		if options.Doorbells, err = r.shareMemory(ctx, gpu.DoorbellBytes(r.Group.Size())); err != nil {
			return err
		}
	}
	machine := algo.OnGPUs(r.Group.Size(), gpus, r.placement)
	machine.Slots = gpu.Slots(&r.Connections.Sizes)
	machine.Adapters = r.adapters(r.dataNetwork())
	router := r.newRouter(machine)
	if device == nil {
		r.HostRouter = router
		return agree.Succeeded(ctx, r.Group, nil)
	}
	transports, rank := r.Connections.Transports, r.Group.Rank()
	r.registry = mem.NewRegistry(r.heap, r.Group, transports.Machine(rank), transports.Peers(rank, algo.Fabric), r.logger("REG"))
	options.Registry, r.GPURouter = r.registry, router
	if r.GPU, err = gpu.New(options); err == nil {
		err = r.registry.Open()
		r.registry.FollowSegments(r.GPU.AwaitEvent)
	}
	return agree.Succeeded(ctx, r.Group, err)
}

func (r *Rank) openConnections(ctx context.Context, device *gpu.Device) (err error) {
	options := conn.Options{
		Group: r.Group, Monitor: r.Monitor, Config: r.config, Devices: r.devices, OpenNetwork: r.openGPUNetwork,
		Machine: func(withLinks bool) *topo.Machine { return r.machine(withLinks && !r.topology.statesLinks()) },
	}
	if r.mixed {
		options.HostPeers = &conn.HostPeers{
			Blocks: host.Workers, SlotBytes: r.Host.SliceBytes[plan.Simple],
			ScratchSliceBytes: host.ScratchSliceBytes, ScratchBytes: msccl.MaxChannelScratch * host.ScratchSliceBytes,
		}
	}
	if device != nil {
		r.heap, err = mem.NewHeap(device.Device, r.sharesContext())
		options.Heap, options.Probe = r.heap, device.Probe()
	}
	r.Connections, err = conn.Open(ctx, options, err)
	return err
}

// openGPUNetwork opens a network for the proxy. If only some ranks have a GPU, it returns the host engines' network, since
// the proxies must talk to those.
func (r *Rank) openGPUNetwork(ctx context.Context, channels, frameBytes int) (_ *net.Transport, err error) {
	if r.mixed {
		return r.links.network, nil
	}
	options := r.networkOptions(gpuNetworkTag, channels, frameBytes)
	options.Proxied = true
	r.gpuLinks.network, err = net.Open(ctx, r.Group, r.gpuNetworkConfig(), options)
	return r.gpuLinks.network, err
}

func (r *Rank) sharesContext() bool {
	mine := r.devices[r.Group.Rank()]
	return len(r.ranksWhere(func(rank int) bool {
		return r.devices[rank] != nil && r.devices[rank].UUID == mine.UUID && mem.SameProcess(r.Group, rank)
	})) > 1
}

// describeGPUs describes the GPUs for the cost model. The result is the same on every rank.
func (r *Rank) describeGPUs() algo.GPUs {
	gpus := gpu.Describe(&r.Connections.Sizes, r.Connections.Transports)
	// Stream waits need doorbells in host memory that all ranks share, and the proxy cannot ring one.
	gpus.StreamWaits = !gpus.Uses[algo.Network] && len(r.hostRanks()) == r.Group.Size() && r.wantsStreamWaits()
	return gpus
}

// wantsStreamWaits follows SHOAL_STREAM_WAITS if it is set. Otherwise it reports whether two ranks must take turns on a GPU.
func (r *Rank) wantsStreamWaits() bool {
	if r.config.StreamWaits != "" {
		return r.config.StreamWaits == "1"
	}
	all, peers := r.devices, r.Group.Peers()
	for a := range all {
		for b := range all {
			if all[a].TimeSliced && all[a].UUID == all[b].UUID && peers[a].Process != peers[b].Process {
				return true
			}
		}
	}
	return false
}

// freeGPU frees the registry and the engine. The connections and the networks must be closed already.
func (r *Rank) freeGPU() error {
	if r.registry != nil {
		r.registry.Close()
	}
	switch {
	case r.GPU != nil:
		return r.GPU.Close()
	case r.heap != nil:
		return r.heap.Close()
	}
	return nil
}

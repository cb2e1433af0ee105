package comm

import (
	"context"
	"math"
	"slices"
	"time"
	"unsafe"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/engine/host"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/quant"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/tune"
)

const (
	// Below autoMinBytes, latency decides.
	autoMinBytes = 64 << 10
	// autoMargin is how much faster compression must promise to be, since it costs precision.
	autoMargin = 1.05
	// The timing trial sends enough to outlast the burst that a switch or a traffic shaper allows. It connects to every
	// host, so it runs only on a few hosts.
	trialBytes  = 8 << 20
	trialRounds = 3
	trialHosts  = 64
)

// compressor decides which calls are compressed, from facts that all ranks share.
type compressor struct {
	settings *config.Config
	ranks    int
	// spreads has the spread for calls on host memory, and then the one for calls on the GPU.
	spreads     [2]spread
	slowNetwork bool
	// mixed says that only some ranks have a GPU, so calls on host memory exchange data with kernels too.
	mixed bool
	// tiered chooses the plans of calls that are compressed only between hosts: first on host memory, then on the GPU. Where
	// it is nil, a call is compressed between all ranks.
	tiered [2]*tune.Router
}

// spread is the number of domains (see layout), and the number of ranks in the largest.
type spread struct{ domains, largest int }

func spreadOf(domainOf []int) spread {
	s := algo.SpreadOf(domainOf)
	return spread{max(s.Sets, 1), s.Most}
}

// newCompressor is collective. Where auto is the communicator's mode, it times the network. Otherwise TCP
// counts as slow enough to gain from compression, and RDMA as too fast.
func (r *Rank) newCompressor(ctx context.Context) (c compressor, err error) {
	c = compressor{settings: r.config, ranks: r.Group.Size(), slowNetwork: !r.HostRouter.Adapters.RDMA, mixed: r.mixed}
	onHost := spreadOf(r.layout.domains)
	if c.spreads = [2]spread{onHost, onHost}; r.GPU != nil && !r.mixed {
		c.spreads[1] = spreadOf(r.Connections.Transports.Domains())
	}
	if onHost.domains > 1 && onHost.largest > 1 && !r.mixed && !r.config.Deterministic {
		c.tiered[0] = r.HostRouter
	}
	if onGPU := c.spreads[1]; r.GPU != nil && onGPU.domains > 1 && onGPU.largest > 1 && !r.mixed && !r.config.Deterministic {
		c.tiered[1] = r.GPURouter
	}
	// If only some ranks have a GPU, not all make calls on host memory. And a choice by timing could change a deterministic
	// job's bits between runs.
	timed := onHost.domains > 1 && onHost.domains <= trialHosts && !r.mixed && !r.config.Deterministic
	if r.config.LowPrecision == config.CompressAuto && timed {
		c.slowNetwork, err = r.timeCompression(ctx, c.tiered[0] != nil)
	}
	return c, err
}

// choose compresses the call if it should be, and its engine can reach all the ranks that this needs. The mode is the call's own, or zero.
func (c *compressor) choose(out *call.Call, mode config.CompressionMode, onDevice bool) {
	bytes := max(out.Src.Bytes, out.Dst.Bytes)
	if mode == 0 {
		mode = c.settings.CompressionOf(out.Collective, bytes)
	}
	if mode == config.CompressOff || c.ranks == 1 || !out.Compressible() {
		return
	}
	format, auto, tiered := mode.Format(), mode == config.CompressAuto, c.tiered[0]
	if onDevice {
		tiered = c.tiered[1]
	}
	switch {
	case auto && (bytes < autoMinBytes || !c.slowNetwork):
	case tiered != nil && out.Collective != plan.AllToAll:
		if tiered.CanCompress(out.Collective) && (!auto || tiered.PaysToCompress(out.Shape, autoMargin)) {
			out.CompressBetweenHosts(format)
		}
	case (onDevice || c.mixed) && c.ranks > plan.MaxPeers: // the quantised kernel counts the rank itself
	case !auto || c.savesTraffic(&out.Shape, onDevice):
		out.Compress(format)
	}
}

// savesTraffic reports whether compression sends less out of the largest domain. It may not: a compressed call sends from
// every rank, while an exact plan first combines the domain's data.
func (c *compressor) savesTraffic(s *call.Shape, onDevice bool) bool {
	where := c.spreads[0]
	if onDevice {
		where = c.spreads[1]
	}
	if where.domains == 1 {
		return false
	}
	growth := float64(where.largest)
	switch s.Collective {
	case plan.AllToAll:
		growth = 1
	case plan.AllReduce:
		growth *= (1 - float64(where.largest)/float64(c.ranks)) / (1 - 1/float64(where.domains))
	}
	return growth*autoMargin*float64(quant.FP8.BlockBytes()) < float64(quant.BlockLength*s.Type.Size())
}

// timeCompression reports whether a call between the host engines is faster when it is compressed: an all-reduce if
// that is done only between hosts, or else an all-to-all.
func (r *Rank) timeCompression(ctx context.Context, betweenHosts bool) (bool, error) {
	count := call.CeilDiv(trialBytes/4, r.Group.Size())
	buffer := func() call.Region {
		data := make([]float32, count*r.Group.Size())
		return call.Region{Host: unsafe.Pointer(&data[0]), Bytes: 4 * len(data)}
	}
	exact := call.Call{Shape: call.Shape{Collective: plan.AllToAll, Type: reduce.Float32, Count: count}, Src: buffer(), Dst: buffer()}
	if betweenHosts {
		exact.Collective, exact.Count = plan.AllReduce, count*r.Group.Size()
	}
	trials := [2]call.Call{exact, exact}
	if trials[1].Compress(quant.FP8); betweenHosts {
		trials[1].CompressBetweenHosts(quant.FP8)
	}
	for i := range trials {
		if err := r.HostRouter.Route(&trials[i]); err != nil {
			return false, err
		}
	}
	best := [2]float64{math.MaxFloat32, math.MaxFloat32}
	for range trialRounds {
		for i := range trials {
			start := time.Now()
			if err := r.Host.Run(ctx, &trials[i], host.Request{}); err != nil {
				return false, err
			}
			seconds, err := agree.Exchange(ctx, r.Group, time.Since(start).Seconds(), nil)
			if err != nil {
				return false, err
			}
			best[i] = min(best[i], slices.Max(seconds))
		}
	}
	r.config.Logger().Info("timed compression on the network", "exact_seconds", best[0], "fp8_seconds", best[1])
	return autoMargin*best[1] < best[0], nil
}

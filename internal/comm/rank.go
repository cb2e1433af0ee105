// Package comm implements one rank of a communicator. Comm checks calls, selects how they run and hands them to an engine.
// Rank, beneath it, sets up the engines and their links, and frees them again.
//
// A function that "is collective" must be called by every rank, in the same order. Many take a failure argument: a rank that
// has already failed still takes part, so that all ranks return an error and none waits.
package comm

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu"
	"github.com/shoal/shoal/internal/engine/host"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/mem"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/status"
	"github.com/shoal/shoal/internal/tune"
	"github.com/shoal/shoal/internal/version"
)

// NoGPU is the ordinal of a rank that has only host memory.
const NoGPU = -1

// Rank is a working rank. Every rank has the host engine; GPU is nil without a device.
type Rank struct {
	Group   *bootstrap.Group
	Monitor *health.Monitor
	Host    *host.Engine
	GPU     *gpu.Engine
	// Connections is nil unless some rank has a GPU.
	Connections *conn.Table

	HostRouter, GPURouter *tune.Router

	config    *config.Config
	ordinal   int
	devices   devices
	layout    layout
	selection selection
	topology  topology
	placement *plan.Placement // of the GPUs; nil if it says nothing
	links     links
	heap      *mem.Heap
	registry  *mem.Registry
	// gpuLinks holds the proxy's network. It is unused if only some ranks have a GPU, when the proxy uses that of links.
	gpuLinks links
	mixed    bool
	// hostScratch is the rank's share of the host engines' shared memory.
	hostScratch int
	// bindGPU is nil without a device.
	bindGPU func() (unbind func(), err error)

	// control orders the calls that talk to other ranks outside the engines, and guards what follows.
	control     sync.Mutex
	windows     map[uintptr]window
	windowsMade int
	oneSided    oneSided
	suspended   atomic.Bool
	// signalled lists the peers whose GPUs count this rank's signals, and the other way round. It is fixed from the first window on.
	signalled []int
	// expertSets lists those that are open.
	expertSets     atomic.Pointer[[]*Experts]
	expertSetsMade int

	// announced has a bit for each kernel that the log has named for a collective.
	announced [plan.NumCollectives]atomic.Uint32

	// withdraw undoes status.Publish.
	withdraw func()

	closing  sync.Once
	closeErr error
	draining atomic.Bool
}

// introduction is what ranks must know of each other before they lay anything out.
type introduction struct {
	Version    string
	Settings   []config.Value
	Processors []int
	HasDevice  bool
	Device     *driver.Info `json:"-"` // see introduce
}

// Open is collective. It takes over the group, and closes it if it fails.
func Open(ctx context.Context, group *bootstrap.Group, cfg *config.Config, ordinal int) (*Rank, error) {
	started := time.Now()
	r := &Rank{
		Group: group, Monitor: health.NewMonitor(group, cfg),
		config: cfg, ordinal: ordinal, windows: map[uintptr]window{},
	}
	if err := r.open(ctx); err != nil {
		if failure := health.Explain(err, group); failure != nil {
			err = failure
		}
		if cleanup := errors.Join(group.Close(nil), r.free()); cleanup != nil {
			cfg.Logger().Warn("cannot free a communicator that failed to start", "error", cleanup)
		}
		return nil, err
	}
	r.Host.KeepCalls(cfg.TraceCalls)
	r.Monitor.DescribeLinks(r.describeLinks)
	if r.GPU != nil {
		r.Monitor.Start(r.Host, r.GPU)
	} else {
		r.Monitor.Start(r.Host)
	}
	r.announce(time.Since(started))
	return r, nil
}

func (r *Rank) open(ctx context.Context) error {
	mine, device, failure := r.prepare()
	r.announceStart(mine.Device)
	all, err := r.introduce(ctx, mine, failure)
	if err != nil {
		return err
	}
	gpus, err := r.checkIntroductions(all)
	if err != nil {
		return err
	}
	r.devices, r.mixed = gpus, gpus.mixed()
	if err := r.followTopology(ctx, gpus); err != nil {
		return err
	}
	if err := r.openHost(ctx, all); err != nil {
		return err
	}
	r.HostRouter = r.newRouter(r.hostMachine(all))
	if !gpus.any() {
		return nil
	}
	return r.openGPU(ctx, device)
}

// introduce exchanges the ranks' introductions. The devices go in a second exchange, because they differ on every rank. The
// rest is long but has few variants, each of which is then sent and decoded only once.
func (r *Rank) introduce(ctx context.Context, mine introduction, failure error) ([]introduction, error) {
	mine.HasDevice = mine.Device != nil
	all, err := agree.Exchange(ctx, r.Group, mine, failure)
	if err != nil || !slices.ContainsFunc(all, func(theirs introduction) bool { return theirs.HasDevice }) {
		return all, err
	}
	gpus, err := agree.Exchange(ctx, r.Group, mine.Device, nil)
	for rank, device := range gpus {
		all[rank].Device = device
	}
	return all, err
}

// prepare does the work that involves no other rank.
func (r *Rank) prepare() (mine introduction, device *gpu.Device, err error) {
	loaded, err := r.loadSelection()
	mine = introduction{Version: version.Number, Settings: r.config.Shared(loaded...), Processors: usableProcessors()}
	if err != nil {
		return mine, nil, err
	}
	if r.ordinal != NoGPU {
		if device, err = gpu.Open(r.ordinal, r.config); err != nil {
			return mine, nil, err
		}
		mine.Device, r.bindGPU = new(device.Info()), device.BindThread
	}
	if err := r.loadTopology(mine.Device); err != nil {
		return mine, nil, err
	}
	r.withdraw, err = status.Publish()
	return mine, device, err
}

func (r *Rank) checkIntroductions(all []introduction) (gpus devices, err error) {
	if err := checkVersions(all, r.Group.Peers()); err != nil {
		return nil, err
	}
	settings := make([][]config.Value, len(all))
	for rank, theirs := range all {
		settings[rank], gpus = theirs.Settings, append(gpus, theirs.Device)
	}
	if err := r.settle(settings); err != nil || !gpus.any() {
		return gpus, err
	}
	return gpus, conn.CheckDevices(gpus)
}

// checkVersions refuses even versions that share a wire format, because they may choose different algorithms for a call.
func checkVersions(all []introduction, peers []bootstrap.Peer) error {
	other := slices.IndexFunc(all, func(theirs introduction) bool { return theirs.Version != all[0].Version })
	if other < 0 {
		return nil
	}
	return fault.Invalidf("rank 0 (%s) runs Shoal %s and rank %d (%s) runs Shoal %s; install the same version on every host",
		peers[0].Hostname, all[0].Version, other, peers[other].Hostname, all[other].Version)
}

// gpuBytes returns the memory that the rank now holds for its kernels.
func (r *Rank) gpuBytes() int {
	if r.GPU == nil {
		return 0
	}
	return r.heap.Bytes() + r.gpuLinks.bytes()
}

// Idle reports whether no call is queued or under way.
func (r *Rank) Idle() bool {
	if r.Host.Busy() || r.draining.Load() {
		return false
	}
	waits, _, _ := r.Host.Observe(nil)
	return len(waits) == 0 && (r.GPU == nil || r.GPU.Idle())
}

// Close waits for the kernels that were queued, ends all other calls, and frees the rank.
func (r *Rank) Close() error {
	r.closing.Do(func() {
		if r.GPU != nil {
			_ = r.GPU.Drain(context.Background()) // a fault is no reason to keep the memory
			r.Connections.StopProxy()
			r.registry.DeregisterAll(r.Monitor.UntilAbort(), r.GPU.AwaitEvent)
		}
		r.closeErr = r.drainWindows()
		healthy := r.Monitor.Err() == nil
		farewell := r.Monitor.Stop()
		r.Host.Close()
		if r.closeErr = errors.Join(r.closeErr, r.shutWindows()); healthy {
			r.draining.Store(true)
			ctx := r.Monitor.UntilAbort()
			r.closeErr = errors.Join(r.closeErr, r.links.drain(ctx), r.gpuLinks.drain(ctx), r.oneSided.remote.Load().settle(ctx))
		}
		r.closeErr = errors.Join(r.closeErr, r.Group.Close(farewell))
		r.control.Lock()
		defer r.control.Unlock()
		r.closeErr = errors.Join(r.closeErr, r.free())
	})
	return r.closeErr
}

func (r *Rank) free() (err error) {
	r.selection.tuning.Close()
	if r.withdraw != nil {
		r.withdraw()
	}
	if r.Connections != nil {
		r.Connections.Close()
	}
	err = errors.Join(r.freeWindows(), r.links.disconnect(), r.gpuLinks.disconnect(), r.freeExperts(), r.freeGPU())
	for _, w := range r.windows {
		if w.mapped != nil {
			err = errors.Join(err, memory.Unmap(w.mapped))
		}
	}
	clear(r.windows)
	return errors.Join(err, r.links.free())
}

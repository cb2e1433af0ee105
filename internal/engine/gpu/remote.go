package gpu

import (
	"cmp"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/proxy"
)

// inPlaceBytes is the length from which a copy to host memory takes longer than waiting for an adapter to read the source.
const inPlaceBytes = 64 << 10

// remote is what an engine has for one-sided calls across the network.
type remote struct {
	*proxy.Windows
	kernels kernels.RemoteKernels
	// The engine's lock guards the arguments.
	puts  kernels.RemotePuts
	waits kernels.RemoteWaits
}

// OpenRemote loads the kernels of LaunchRemote, and starts the threads that serve them.
func (e *Engine) OpenRemote(windows *proxy.Windows) (err error) {
	r := &remote{Windows: windows}
	if r.kernels, err = kernels.LoadRemote(e.device, e.device.compiling); err != nil {
		return err
	}
	r.Arguments.Status = e.pinned.Address
	r.puts.Remote, r.waits.Remote = r.Arguments, r.Arguments
	e.remote.Store(r)
	windows.Start(e.deliver)
	return nil
}

// LaunchRemote is Launch for one-sided calls that go through the network: either puts and signals, or waits. With
// confirm, the stream passes a put only once it has landed.
func (e *Engine) LaunchRemote(calls []call.OneSided, confirm bool, streams []driver.Stream) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := cmp.Or(e.monitor.Err(), e.checkResumed()); err != nil {
		return err
	}
	r := e.remote.Load()
	o, err := e.beginOneSided(calls, streams[0])
	if err == nil {
		e.recordOneSided(calls)
		err = e.amid(streams[1:], o, func() error {
			if calls[0].Collective == plan.WaitSignal {
				return e.launchRemoteWaits(r, calls, o.stream)
			}
			return e.launchRemotePuts(r, calls, confirm, o.stream)
		})
	}
	if err != nil {
		return e.monitor.Fail(err)
	}
	r.Rouse()
	return nil
}

func (e *Engine) launchRemotePuts(r *remote, calls []call.OneSided, confirm bool, stream driver.Stream) error {
	_, adapterReads := r.GPUDirect()
	for len(calls) > 0 {
		count := min(len(calls), kernels.RemotePutCapacity)
		for i := range count {
			c := &calls[i]
			put := kernels.RemotePut{Src: c.Src.Device, Offset: uint64(c.Offset), Bytes: uint64(c.Src.Bytes), Peer: uint32(c.Root)}
			if c.Puts() {
				put.Window = uint32(c.Window.Number)
			}
			if c.Signals() {
				put.Signal = uint32(c.Counter) + 1
			}
			put.Flags = flag(confirm)*kernels.Confirm | flag(adapterReads && put.Bytes >= inPlaceBytes)*kernels.ReadInPlace
			r.puts.List[i] = put
		}
		r.puts.Count, calls = uint64(count), calls[count:]
		if err := e.device.Launch(r.kernels.Put, 1, e.sizes.Threads, kernels.Argument(&r.puts), stream); err != nil {
			return err
		}
	}
	return nil
}

func (e *Engine) launchRemoteWaits(r *remote, calls []call.OneSided, stream driver.Stream) error {
	for len(calls) > 0 {
		count := min(len(calls), kernels.RemoteWaitCapacity, e.sizes.Threads)
		for i := range count {
			cell, err := r.CellOf(int(calls[i].Root), calls[i].Counter)
			if err != nil {
				return err
			}
			r.waits.List[i] = kernels.RemoteWait{Cell: cell, Rank: uint32(calls[i].Root), Count: uint32(calls[i].Count)}
		}
		r.waits.Count, calls = uint64(count), calls[count:]
		if err := e.device.Launch(r.kernels.Wait, 1, e.sizes.Threads, kernels.Argument(&r.waits), stream); err != nil {
			return err
		}
	}
	return nil
}

// deliver launches the kernel that copies arrivals into their windows, unless the last such launch is still queued.
func (e *Engine) deliver() {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed || e.monitor.Err() != nil {
		return
	}
	r, o := e.remote.Load(), &e.deliveries.eager
	done, err := e.device.Done(o.event)
	if o.stream = e.heap.Stream; done {
		err = cmp.Or(e.device.Launch(r.kernels.Deliver, 1, e.sizes.Threads, kernels.Argument(&r.Arguments), o.stream), e.end(o))
	}
	if err != nil {
		_ = e.monitor.Fail(err)
	}
}

// Package rdma carries frames over an adapter.Network: verbs, or a net plugin.
//
// Each direction of a channel is a connection with registered slots, made at its first use. A frame is two messages,
// the header and the data. So the data may lie on a GPU, and the receives for both can be posted ahead.
package rdma

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/shoal/shoal/internal/lateness"
	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/backend"
)

// Transport implements backend.Backend on one adapter.
type Transport struct {
	backend.Options
	traits    backend.Traits
	oneThread bool

	// mu orders the calls of the network, and guards the queues' plain fields and the pump.
	mu      sync.Mutex
	network adapter.Network
	pump    pump

	// tables guards what follows. It may be taken under mu.
	tables     sync.Mutex
	outboxes   map[key]*outbox
	inboxes    map[key]*inbox
	all        []queue            // replaced when it shrinks
	news       []queue            // listed, but not yet among the pump's
	adapterFor func(peer int) int // nil if all take the rank's own
	attached   []queue            // since the last call of Connected

	reclaimed reclaimed

	// polled says that the rank has called since the pump last looked, and drowsy that it is going to sleep. Dozing
	// says that the pump must be told of new work, and lent that its thread runs the proxy.
	polled, drowsy, dozing, lent atomic.Bool
	sweepsLeft                   atomic.Int32
	wake                         chan struct{}
	loops                        chan func()
	// dials bounds the descriptors that notes hold.
	dials chan struct{}
	bytes atomic.Int64

	open     context.Context
	cancel   context.CancelFunc
	running  sync.WaitGroup
	closeErr error
}

type key struct{ peer, channel int }

// Source is where a transport gets its network.
type Source struct {
	// Bind gives the calling thread the context of the rank's GPU. It is nil where none is needed.
	Bind func() (unbind func(), err error)
	Open func() (adapter.Network, error)
	// Choose returns the index of the adapter to use.
	Choose func(adapter.Network) int
}

// Open starts a network on a thread of its own. The context must have a deadline, however distant.
func Open(ctx context.Context, options backend.Options, source Source) (*Transport, error) {
	t := &Transport{
		Options: options, outboxes: map[key]*outbox{}, inboxes: map[key]*inbox{},
		wake: make(chan struct{}, 1), loops: make(chan func()), dials: make(chan struct{}, mostDials),
	}
	t.open, t.cancel = context.WithCancel(ctx)
	started := make(chan error)
	t.running.Go(func() { t.live(source, started) })
	if err := <-started; err != nil {
		t.Stop()
		return nil, err
	}
	t.running.Go(t.readNotes)
	return t, nil
}

// live is the pump's goroutine, from opening the network to closing it.
func (t *Transport) live(source Source, started chan<- error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if source.Bind != nil {
		unbind, err := source.Bind()
		if err != nil {
			started <- err
			return
		}
		defer unbind()
	}
	err := t.start(source)
	if !t.oneThread {
		runtime.UnlockOSThread()
	}
	if started <- err; err == nil {
		t.serve()
		t.closeErr = t.closeNetwork()
	}
}

func (t *Transport) start(source Source) (err error) {
	if t.network, err = source.Open(); err != nil {
		return err
	}
	adapters := t.network.Adapters()
	if len(adapters) == 0 {
		return errors.Join(fmt.Errorf("the network %s has no adapter that is up", t.network.Name()), t.network.Close())
	}
	index := source.Choose(t.network)
	t.oneThread = t.network.OneThread()
	t.pump.sleeper, _ = t.network.(adapter.Sleeper)
	t.pump.wake = t.stir
	t.traits = backend.Traits{Name: t.network.Name(), Adapter: adapters[index], Index: index, Adapters: adapters}
	return nil
}

// Traits implements backend.Backend.
func (t *Transport) Traits() backend.Traits { return t.traits }

// Bytes implements backend.Backend.
func (t *Transport) Bytes() int { return int(t.bytes.Load()) }

// blame names the adapter, unless the error does.
func (t *Transport) blame(err error, advice string) error {
	return blame(t.traits.Adapter, err, advice)
}

func blame(used adapter.Properties, err error, advice string) error {
	if _, named := errors.AsType[*adapter.Error](err); named {
		return err
	}
	return &adapter.Error{Adapter: used, Cause: err, Advice: advice}
}

// Connected implements backend.Backend.
func (t *Transport) Connected(ctx context.Context) error {
	t.tables.Lock()
	attached := t.attached
	t.attached = nil
	t.tables.Unlock()
	ctx, cancel := context.WithTimeout(ctx, t.Config.Timeout)
	defer cancel()
	var awaited atomic.Int64
	defer lateness.Watch(t.Config, t.Group.Subject(), "a call that connects to it", func(context.Context) string {
		return fmt.Sprintf("%s does not answer on the adapter %s:%d", t.Group.Mention(int(awaited.Load())).Subject(),
			t.traits.Adapter.Name, t.traits.Adapter.Port)
	})()
	for _, q := range attached {
		awaited.Store(int64(q.base().peer))
		if err := t.await(ctx, q); err != nil {
			return err
		}
	}
	return nil
}

// await returns when a queue is connected, or never will be.
func (t *Transport) await(ctx context.Context, q queue) error {
	for e := q.base(); ; {
		select {
		case instead := <-e.declined:
			slots, err := instead()
			if err != nil {
				return err
			}
			e.slots.Store(&slots)
			t.prod(q)
		case <-e.settled:
			return e.refusal
		case <-e.gone: // which matters only if a kernel comes to wait for it
			return nil
		case <-ctx.Done():
			return e.blame(fmt.Errorf("no connection with rank %d was made: %w", e.peer, ctx.Err()), checkFabric)
		}
	}
}

// Settle implements backend.Backend.
func (t *Transport) Settle() (waiting []int) {
	for _, q := range t.queues() {
		if !q.settle() {
			waiting = append(waiting, q.base().peer)
		}
	}
	return waiting
}

func (t *Transport) queues() []queue {
	t.tables.Lock()
	defer t.tables.Unlock()
	return slices.Clip(t.all)
}

// Stop implements backend.Backend. It closes the network, because only the pump's thread may.
func (t *Transport) Stop() {
	t.tables.Lock()
	t.cancel() // so that no note starts during the wait
	t.tables.Unlock()
	t.running.Wait()
}

func (t *Transport) closeNetwork() (err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, q := range t.queues() {
		err = errors.Join(err, q.base().disconnect())
	}
	return errors.Join(err, t.closeHalted(), t.network.Close())
}

// Close implements backend.Backend.
func (t *Transport) Close() error {
	err := t.closeErr
	for _, q := range t.queues() {
		err = errors.Join(err, q.base().free())
	}
	return err
}

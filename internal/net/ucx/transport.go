// Package ucx carries frames as UCX's tagged messages, on a libucp that is loaded at run time.
package ucx

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"
	"unsafe"

	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net/poll"
	"github.com/shoal/shoal/internal/net/verbs"
)

// Options describes a transport.
type Options struct {
	Config                   *config.Config
	Poller                   *poll.Poller
	Rank, Channels, MaxBytes int
	// Broken is told of each link that stops working, even if the peer has merely left. It must not block.
	Broken func(peer int, err error)
}

// PeerInfo is what peers need to reach a rank.
type PeerInfo struct {
	Address []byte
	// FirstTag starts the tags that the rank receives. It is random, so only the group can match one.
	FirstTag uint64
	// DeviceMemory says that the rank's UCX takes a GPU's addresses.
	DeviceMemory bool
}

// Transport is a rank's UCX worker.
type Transport struct {
	Options
	// Self is this rank's. Peers must be set to all ranks' before a link is used.
	Self  PeerInfo
	Peers []PeerInfo

	setup
	locked int64 // its part of the process's

	// mu orders all calls of UCX, and guards what follows.
	mu              sync.Mutex
	frame           *dl.Frame
	context, worker uintptr
	endpoints       map[int]*endpoint
	links           []*Link // those in use
	// The arguments of frequent calls are here because the heap does not move.
	plain, deferred requestParams
	received        receiveInfo

	events int // the worker's descriptor
	timer  *time.Timer
	// polled says that the rank has called since the timer was set, and drowsy that it is going to sleep.
	ticking, polled, drowsy, stopped bool
}

// New starts a worker with no endpoints.
func New(options Options) (*Transport, error) {
	if err := load(options.Config.UCX); err != nil {
		return nil, err
	}
	chosen, err := host{verbs.Sysfs, os.Getenv, api.minor}.setUp(options.Config)
	if err != nil {
		return nil, err
	}
	t := &Transport{Options: options, setup: chosen, frame: dl.NewFrame(), endpoints: map[int]*endpoint{}}
	t.deferred.mask = neverImmediately
	if err := t.reserveLocked(); err != nil {
		return nil, errors.Join(err, t.Close())
	}
	t.mu.Lock()
	err = t.openContext()
	if err == nil {
		err = t.openWorker()
	}
	t.mu.Unlock()
	if err != nil {
		t.Stop()
		return nil, errors.Join(fmt.Errorf("%w; %s", err, t.advice()), t.Close())
	}
	t.warnWithoutRDMA()
	return t, nil
}

func (t *Transport) advice() string {
	if t.ports == nil {
		return "check SHOAL_UCX_TLS, UCX_TLS and UCX_NET_DEVICES against ucx_info -d, or set SHOAL_NET=tcp"
	}
	return fmt.Sprintf("check that ucx_info -d lists %v, which UCX_MODULES and UCX_IB_GID_INDEX can prevent, or set SHOAL_NET=verbs", t.ports)
}

func (t *Transport) call(fn dl.Func, arguments ...uintptr) status {
	return status(t.frame.Call(fn, arguments...))
}

func (t *Transport) openContext() error {
	f := t.frame
	if err := t.call(api.configRead, 0, 0, f.Out(0)).explain("read its settings"); err != nil {
		return err
	}
	theirs := f.Word(0)
	defer f.Call(api.configRelease, theirs)
	for name, value := range t.settings {
		if err := t.call(api.configModify, theirs, f.CString(name), f.CString(value)).explain("set " + name + " to " + value); err != nil {
			return err
		}
	}
	params := contextParams{mask: fieldFeatures, features: featureTag | featureWakeup}
	if err := t.call(api.init, apiMajor, apiMinor, f.Stage(bytesOf(&params)), theirs, f.Out(0)).explain("start"); err != nil {
		return err
	}
	t.context = f.Word(0)
	attributes := &contextAttributes{mask: fieldMemoryTypes}
	err := t.call(api.query, t.context, f.Pin(bytesOf(attributes))).explain("describe itself")
	t.Self.DeviceMemory = t.Config.UCXDeviceMemory && attributes.memoryTypes&(memoryCUDA|memoryROCm) != 0
	return err
}

func (t *Transport) openWorker() error {
	f, params := t.frame, workerParams{mask: fieldThreadMode, threadMode: threadSerialized}
	if err := t.call(api.workerCreate, t.context, f.Stage(bytesOf(&params)), f.Out(0)).explain("create a worker"); err != nil {
		return err
	}
	t.worker = f.Word(0)
	if err := t.call(api.address, t.worker, f.Out(0), f.Out(1)).explain("give its address"); err != nil {
		return err
	}
	t.Self.Address = slices.Clone(unsafe.Slice((*byte)(dl.Pointer(f.Word(0))), f.Word(1)))
	f.Call(api.releaseAddress, t.worker, f.Word(0))
	t.Self.FirstTag = randomTag()

	if err := t.call(api.eventFD, t.worker, f.Out(0)).explain("wake a sleeper"); err != nil {
		return err
	}
	t.events = int(int32(f.Word(0)))
	t.ticking, t.timer = true, time.AfterFunc(tickTime, t.tick)
	return t.Poller.Add(t.events, t.serve)
}

func randomTag() uint64 {
	var random [8]byte
	_, _ = rand.Read(random[:]) // it never fails
	return binary.LittleEndian.Uint64(random[:])
}

// Settle is a step towards closing. It returns the peers that do not yet have all that was sent, and
// drops what they send, since they may be closing too.
func (t *Transport) Settle() (waiting []int) {
	for _, l := range t.links {
		if _, _, ok := l.Peek(); ok {
			l.Release()
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.progress()
	for _, l := range t.links {
		if !l.endpoint.failed && (l.reap() > 0 || !l.flushed()) {
			waiting = append(waiting, l.peer)
		}
	}
	return waiting
}

// Stop ends progress in the background. The poller may be closed afterwards.
func (t *Transport) Stop() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stopped = true
	if t.timer != nil {
		t.timer.Stop()
	}
}

// Close frees everything, after Stop and the poller's Close.
func (t *Transport) Close() (err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, e := range t.endpoints {
		e.close()
	}
	for _, l := range t.links {
		l.abandonRequests()
	}
	if t.worker != 0 {
		t.frame.Call(api.progress, t.worker)
		t.frame.Call(api.workerDestroy, t.worker)
	}
	if t.context != 0 {
		t.frame.Call(api.cleanup, t.context)
	}
	for _, l := range t.links {
		err = errors.Join(err, memory.Unmap(l.memory))
	}
	locked.Add(-t.locked)
	t.frame.Release()
	return err
}

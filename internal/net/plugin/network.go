package plugin

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"time"
	"unsafe"

	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/verbs"
)

// network is one communicator's use of a plugin.
type network struct {
	functions
	library  *library
	version  int
	frame    *dl.Frame
	context  uintptr
	adapters []adapter.Properties
	maxBytes []int // of a message, for each adapter
	topology string
	// trafficClass is the whole of ncclNetCommConfig_t. A plugin may keep its address.
	trafficClass int32
	// abandoned says that a connection was closed with requests under way.
	abandoned, closed bool
	unhush            func()
}

func start(l *library, commID uint64, trafficClass int, logger uintptr) (*network, error) {
	n := &network{functions: l.functions(), library: l, version: l.version, frame: new(dl.Frame), trafficClass: int32(trafficClass)}
	err := l.startErr
	switch {
	case !l.started:
		if err = n.initialise(commID, logger); err == nil {
			err = watchExit()
		}
		l.started, l.startErr = true, err
	case err == nil && l.version >= withContext:
		err = n.initialise(commID, logger)
	}
	if err != nil {
		return nil, err
	}
	n.functions = l.functions()
	if slices.Contains(n.required(n.version), 0) {
		return nil, errors.New("it lacks a function that every plugin needs: install another release")
	}
	if err := n.describe(); err != nil {
		return nil, errors.Join(err, n.end())
	}
	return n, nil
}

// call does nothing once the process is exiting. Its results then stay null, which means "call again".
func (n *network) call(function uintptr, arguments ...uintptr) result {
	if exiting.Load() != 0 {
		return success
	}
	return result(n.frame.Call(dl.Func{Address: function}, arguments...))
}

func (n *network) config() uintptr { return uintptr(unsafe.Pointer(&n.trafficClass)) }

func (n *network) initialise(commID uint64, logger uintptr) error {
	arguments := []uintptr{logger, profiler()} // the oldest versions take only the first
	if n.version >= withContext {
		arguments = append([]uintptr{n.frame.Out(0), uintptr(commID), n.config()}, arguments...)
	}
	began := time.Now()
	if r := n.call(n.init, arguments...); r != success {
		return fmt.Errorf("%w; %s", callError("init", r, began), adviceStart)
	}
	n.context = n.frame.Word(0)
	return nil
}

var pciAddress = regexp.MustCompile(`[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]`)

func (n *network) describe() error {
	began := time.Now()
	if r := n.call(n.devices, n.frame.Out(0)); r != success {
		return fmt.Errorf("%w; %s", callError("devices", r, began), adviceStart)
	}
	count := int(int32(n.frame.Word(0)))
	if count <= 0 {
		return errors.New("it finds no adapter; " + adviceStart)
	}
	defer n.frame.Unpin()
	for index := range count {
		raw := new(propertiesMemory)
		if r := n.call(n.getProperties, uintptr(index), n.frame.Pin(memory.Bytes(raw[:]))); r != success {
			return fmt.Errorf("%w; %s", callError("getProperties", r, began), adviceStart)
		}
		p := raw.decode(n.version)
		if p.deviceType != 0 {
			return fmt.Errorf("its adapter %s leaves unpacking to the GPU's kernel (device type %d), which Shoal's do not do: "+
				"choose another plugin, or set NCCL_NET_PLUGIN=none", dl.String(p.name), p.deviceType)
		}
		a := adapter.Properties{
			Name: dl.String(p.name), Port: int(p.port), GBps: float64(max(p.mbps, 0)) / 8000, Latency: float64(max(p.latency, 0)),
			PeerMemory: p.pointerSupport&pointerDevice != 0,
			DmaBuf:     p.pointerSupport&pointerDmaBuf != 0 && n.regMrDmaBuf != 0,
			ForceFlush: p.forceFlush,
		}
		a.Link = verbs.LinkOf(a.Name) // plugins that are built on verbs keep Linux's names
		// The path names the bridges above the adapter first.
		if path := pciAddress.FindAllString(dl.String(p.pciPath), -1); path != nil {
			a.BusID = path[len(path)-1]
		}
		n.adapters, n.maxBytes = append(n.adapters, a), append(n.maxBytes, p.maxBytes)
	}
	return nil
}

// heed takes what a plugin says about the machine through NCCL's variables.
func (n *network) heed(environment *cEnvironment) {
	n.topology = environment.get("NCCL_TOPO_FILE")
	if force, _ := strconv.Atoi(environment.get("NCCL_NET_FORCE_FLUSH")); force != 0 {
		for i := range n.adapters {
			n.adapters[i].ForceFlush = true
		}
	}
}

// TopologyFile returns NCCL_TOPO_FILE as the plugin has left it. Some describe the PCI tree that a cloud's machine hides.
func (n *network) TopologyFile() string { return n.topology }

func (n *network) Name() string                   { return dl.String(n.name) }
func (n *network) Adapters() []adapter.Properties { return n.adapters }

// OneThread is true because aws-ofi-nccl keeps its endpoints by thread.
func (n *network) OneThread() bool { return true }

// Check has nothing to ask: a plugin reports its faults only through requests.
func (n *network) Check() error { return nil }

func (n *network) Close() error {
	starting.Lock()
	defer starting.Unlock()
	defer n.unhush()
	return n.end()
}

// end finalizes the context that was closed before this one, so the plugin always has one. NCCL unloads a plugin after
// its last context, and aws-ofi-nccl counts on that to start afresh. Here a library stays loaded.
func (n *network) end() error {
	if n.version < withContext || n.closed {
		return nil
	}
	n.closed = true
	earlier, began := n.library.kept, time.Now()
	if n.library.kept = n; earlier == nil {
		return nil
	}
	if r := n.call(n.finalize, earlier.context); r != success {
		return fmt.Errorf("the net plugin %s: %w", n.Name(), callError("finalize", r, began))
	}
	return nil
}

func (n *network) checkIndex(index int) error {
	if index < 0 || index >= len(n.adapters) {
		return fmt.Errorf("the net plugin %s has no adapter %d: choose one from 0 to %d", n.Name(), index, len(n.adapters)-1)
	}
	return nil
}

// inContext calls a function that takes the context first, in the versions that have one.
func (n *network) inContext(function uintptr, arguments ...uintptr) result {
	if n.version >= withContext {
		arguments = append([]uintptr{n.context}, arguments...)
	}
	return n.call(function, arguments...)
}

func (n *network) Listen(index int) (adapter.Listener, adapter.Handle, error) {
	if err := n.checkIndex(index); err != nil {
		return nil, adapter.Handle{}, err
	}
	l := &listener{object: object{network: n, adapter: index}}
	defer n.frame.Unpin()
	if r := n.inContext(n.listen, uintptr(index), n.frame.Pin(l.handle[:]), n.frame.Out(0)); r != success {
		return nil, adapter.Handle{}, l.blame(recentError("listen", r), adviceListen)
	}
	l.comm = n.frame.Word(0)
	return l, l.handle, nil
}

func (n *network) Connect(index int, handle *adapter.Handle) (adapter.Sender, error) {
	if err := n.checkIndex(index); err != nil {
		return nil, err
	}
	defer n.frame.Unpin()
	arguments := []uintptr{uintptr(index), n.frame.Pin(handle[:]), n.frame.Out(0), n.frame.Out(1)}
	if n.version == withProfiler { // only this version takes the config here
		arguments = slices.Insert(arguments, 1, n.config())
	}
	r := n.inContext(n.connect, arguments...)
	made := object{network: n, adapter: index, comm: n.frame.Word(0)}
	if r != success || made.comm == 0 {
		return nil, made.failure("connect", r)
	}
	return &sender{conn{object: made}}, nil
}

// object is a listener or a connection.
type object struct {
	network *network
	adapter int
	comm    uintptr // zero once closed
}

func (o *object) close(name string, function uintptr) error {
	comm := o.comm
	if o.comm = 0; comm == 0 {
		return nil
	}
	return o.failure(name, o.network.call(function, comm))
}

type listener struct {
	object
	handle adapter.Handle
}

func (l *listener) Accept() (adapter.Receiver, error) {
	n := l.network
	r := n.call(n.accept, l.comm, n.frame.Out(0), n.frame.Out(1))
	made := object{network: n, adapter: l.adapter, comm: n.frame.Word(0)}
	if r != success || made.comm == 0 {
		return nil, made.failure("accept", r)
	}
	return &receiver{conn{object: made}}, nil
}

func (l *listener) Close() error { return l.close("closeListen", l.network.closeListen) }

package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"unsafe"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/tools/bench"
)

const (
	windowSymmetric = 1
	windowAlignment = 4096
)

type ncclID [128]byte

// ncclCollectives names NCCL's function for each collective. Their parameters differ only in whether
// an operation and a root follow the type.
var ncclCollectives = map[plan.Collective]string{
	plan.AllReduce: "ncclAllReduce", plan.AllGather: "ncclAllGather", plan.ReduceScatter: "ncclReduceScatter",
	plan.Broadcast: "ncclBroadcast", plan.Reduce: "ncclReduce", plan.AllToAll: "ncclAlltoAll",
	plan.Gather: "ncclGather", plan.Scatter: "ncclScatter",
}

// nccl is the bench.Library of an NCCL communicator. Only one thread may use it.
type nccl struct {
	library *dl.Library
	frame   *dl.Frame
	gpu     *bench.GPU
	version int32
	comm    uintptr
	rank    int
	// windows holds the handle of each, by its address.
	windows map[uintptr]uintptr
	// deregistrations undo the windows and the registrations.
	deregistrations []func() error
}

func loadNCCL(path string, gpu *bench.GPU) (*nccl, error) {
	library, err := dl.Open(path)
	if err != nil {
		return nil, err
	}
	n := &nccl{library: library, frame: dl.NewFrame(), gpu: gpu, windows: map[uintptr]uintptr{}}
	err = n.bind("ncclGetVersion", n.frame.Out(0))()
	n.version = int32(n.frame.Word(0))
	return n, err
}

// bind looks the function up once, so that a timed call is only the call.
func (n *nccl) bind(name string, arguments ...uintptr) func() error {
	function, found := n.library.Lookup(name)
	if !found {
		return func() error { return fmt.Errorf("this NCCL has no %s: use 2.30 or later", name) }
	}
	return func() error {
		if status := int32(n.frame.Call(function, arguments...)); status != 0 {
			return fmt.Errorf("%s: %s: %s", name, n.text("ncclGetErrorString", uintptr(status)), n.text("ncclGetLastError", 0))
		}
		return nil
	}
}

func (n *nccl) text(name string, argument uintptr) string {
	function, found := n.library.Lookup(name)
	if !found {
		return ""
	}
	return dl.String(n.frame.Call(function, argument))
}

func (n *nccl) newID() (ncclID, error) {
	id := new(ncclID)
	err := n.bind("ncclGetUniqueId", n.frame.Pin(id[:]))()
	return *id, err
}

// ncclConfig is ncclConfig_t as of version 2.17, which later versions accept.
type ncclConfig struct {
	size                                    uint64
	magic, version                          uint32
	blocking, clusterSize, minCTAs, maxCTAs int32
	netName                                 uintptr
}

// join takes zero for maxBlocks to leave it to the library.
func (n *nccl) join(id ncclID, rank, ranks, maxBlocks int) error {
	var config uintptr
	if maxBlocks > 0 {
		const magic, version, undefined = 0xcafebeef, 21700, math.MinInt32
		config = n.frame.Pin(memory.Bytes([]ncclConfig{{
			uint64(unsafe.Sizeof(ncclConfig{})), magic, version, undefined, undefined, undefined, int32(maxBlocks), 0,
		}}))
	}
	// This is ncclCommInitRank with the id passed by address.
	err := n.bind("ncclCommInitRankScalable", n.frame.Out(0), uintptr(ranks), uintptr(rank), 1, n.frame.Pin(id[:]), config)()
	n.comm, n.rank = n.frame.Word(0), rank
	return err
}

// alloc returns memory that NCCL registers by itself when a graph captures a call. It lasts until the process ends.
func (n *nccl) alloc(bytes int) (shoal.Buffer, error) {
	if err := n.bind("ncclMemAlloc", n.frame.Out(0), uintptr(bytes))(); err != nil {
		return shoal.Buffer{}, err
	}
	return shoal.Device(n.frame.Word(0), shoal.Uint8, bytes), nil
}

// allocRegistered is alloc for calls that go straight between the buffers, eager ones too.
func (n *nccl) allocRegistered(bytes int) (shoal.Buffer, error) {
	memory, err := n.alloc(bytes)
	if err != nil {
		return memory, err
	}
	if err = n.bind("ncclCommRegister", n.comm, memory.Pointer(), uintptr(bytes), n.frame.Out(0))(); err == nil {
		n.deregistrations = append(n.deregistrations, n.bind("ncclCommDeregister", n.comm, n.frame.Word(0)))
	}
	return memory, err
}

// allocWindow is alloc for NCCL's symmetric kernels.
func (n *nccl) allocWindow(bytes int) (shoal.Buffer, error) {
	memory, err := n.alloc(call.RoundUp(bytes, windowAlignment))
	if err != nil {
		return memory, err
	}
	err = n.bind("ncclCommWindowRegister", n.comm, memory.Pointer(), uintptr(memory.Len()), n.frame.Out(0), windowSymmetric)()
	if err == nil && n.frame.Word(0) == 0 {
		err = errors.New("NCCL offers no symmetric windows here")
	}
	if err == nil {
		n.windows[memory.Pointer()] = n.frame.Word(0)
		n.deregistrations = append(n.deregistrations, n.bind("ncclCommWindowDeregister", n.comm, n.frame.Word(0)))
	}
	return memory.Sub(0, bytes), err
}

// deregister needs the peers' communicators, which unmap the memory. So every rank must do it before any closes.
func (n *nccl) deregister() error {
	if n == nil {
		return nil
	}
	return bench.Sequence(n.deregistrations...)()
}

func (n *nccl) close() error {
	if n == nil {
		return nil
	}
	defer n.frame.Release() // the runtime panics if it collects a frame that still pins memory
	if n.comm == 0 {
		return nil
	}
	return n.bind("ncclCommDestroy", n.comm)()
}

// Bind implements bench.Library.
func (n *nccl) Bind(_ context.Context, w bench.Workload, group []bench.Buffers) func() error {
	var calls []func() error
	for _, buffers := range group {
		calls = append(calls, n.callsOf(w, buffers)...)
	}
	return n.together(calls)
}

func (n *nccl) onStream(name string, arguments ...uintptr) func() error {
	return n.bind(name, append(arguments, n.comm, n.gpu.Stream)...)
}

func (n *nccl) callsOf(w bench.Workload, buffers bench.Buffers) []func() error {
	src, dst := buffers.Src.Pointer(), buffers.Dst.Pointer()
	if w.Collective == bench.SendRecv {
		to, from := w.Neighbours(n.rank)
		return n.sendAndReceive(w, src, to, dst, from)
	}
	arguments := []uintptr{src, dst, uintptr(w.Count), uintptr(w.Type)}
	if w.Collective.Reduces() {
		arguments = append(arguments, uintptr(w.Op))
	}
	if w.Collective.Rooted() {
		arguments = append(arguments, uintptr(w.Root))
	}
	return []func() error{n.onStream(ncclCollectives[w.Collective], arguments...)}
}

func (n *nccl) sendAndReceive(w bench.Workload, src uintptr, to int, dst uintptr, from int) []func() error {
	return []func() error{
		n.onStream("ncclSend", src, uintptr(w.Count), uintptr(w.Type), uintptr(to)),
		n.onStream("ncclRecv", dst, uintptr(w.Count), uintptr(w.Type), uintptr(from)),
	}
}

// sendsOf writes an all-to-all as PyTorch does.
func (n *nccl) sendsOf(w bench.Workload, buffers bench.Buffers) (calls []func() error) {
	for peer := range w.Ranks {
		offset := uintptr(peer * w.Count * w.Type.Size())
		calls = append(calls, n.sendAndReceive(w, buffers.Src.Pointer()+offset, peer, buffers.Dst.Pointer()+offset, peer)...)
	}
	return calls
}

// together makes a group of several calls.
func (n *nccl) together(calls []func() error) func() error {
	if len(calls) == 1 {
		return calls[0]
	}
	return bench.Sequence(n.bind("ncclGroupStart"), bench.Sequence(calls...), n.bind("ncclGroupEnd"))
}

// Wait implements bench.Library. If NCCL hangs, the referee's timeout ends the process.
func (n *nccl) Wait(context.Context) error { return n.gpu.Synchronize() }

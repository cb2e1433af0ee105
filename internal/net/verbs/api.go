package verbs

import (
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/dl"
)

// The constants of verbs.h.
const (
	portActive      = 4
	portNeedsGlobal = 1 << 0

	accessLocalWrite  = 1 << 0
	accessRemoteWrite = 1 << 1
	accessRemoteRead  = 1 << 2
	accessRelaxed     = 1 << 20

	reliableConnection = 2

	stateInit           = 1
	stateReadyToReceive = 2
	stateReadyToSend    = 3

	// The fields of qpAttributes that each change of state sets.
	fieldsInit           = 1<<0 | 1<<3 | 1<<4 | 1<<5
	fieldsReadyToReceive = 1<<0 | 1<<7 | 1<<8 | 1<<12 | 1<<15 | 1<<17 | 1<<20
	fieldsReadyToSend    = 1<<0 | 1<<9 | 1<<10 | 1<<11 | 1<<13 | 1<<16

	opWrite          = 0
	opWriteImmediate = 1
	opSend           = 2
	opRead           = 4
	signalled        = 1 << 1

	statusLocalProtection = 4
	statusFlushed         = 5
	statusRemoteAccess    = 10
	statusRemoteOperation = 11
	statusRetriesExceeded = 12

	eventCQError     = 0
	eventQPFatal     = 1
	eventQPRequest   = 2
	eventQPAccess    = 3
	eventDeviceFatal = 8
	eventPortActive  = 9
	eventPortDown    = 10
)

// The structs of verbs.h. Those that the library allocates are declared only as far as they are read.
type (
	verbsContext struct {
		_                  [12]uintptr
		pollCQ, notifyCQ   uintptr
		_                  [12]uintptr
		postSend, postRecv uintptr
		_                  [5]uintptr
		_, asyncFD         int32
	}
	completionChannel struct {
		_  uintptr
		fd int32
	}
	queuePair struct {
		_         [3]uintptr
		cq        uintptr
		_         [2]uintptr
		_, number uint32
	}
	memoryRegion struct {
		_                      [4]uintptr
		_, localKey, remoteKey uint32
	}
	portAttributes struct {
		state, _, activeMTU uint32
		_                   [22]byte
		lid                 uint16
		_                   [11]byte
		flags               uint8
		_                   [80]byte // later versions have more
	}
	qpInitAttributes struct {
		_, sendCQ, recvCQ, _                       uintptr
		sends, receives, sendPieces, receivePieces uint32
		_, kind, _                                 uint32
	}
	addressAttributes struct {
		gid                                 [16]byte
		_                                   uint32
		gidIndex, hopLimit, trafficClass, _ uint8
		lid                                 uint16
		serviceLevel, _, _, global, port, _ uint8
	}
	qpAttributes struct {
		state, _, mtu, _, _                   uint32
		receivePSN, sendPSN, peerQP, access   uint32
		_                                     [5]uint32
		address, _                            addressAttributes
		keyIndex, _                           uint16
		_, _, reads, peerReads, notReadyTimer uint8
		port, timeout, retries, notReadyTries uint8
		_                                     [11]byte
	}
	// piece is an ibv_sge.
	piece struct {
		address    uintptr
		bytes, key uint32
	}
	sendRequest struct {
		id                              uint64
		next, pieces                    uintptr
		count, opcode, flags, immediate uint32
		remoteAddress                   uintptr
		remoteKey                       uint32
		_                               [76]byte
	}
	receiveRequest struct {
		id           uint64
		next, pieces uintptr
		count        uint32
	}
	completion struct {
		id                                   uint64
		status, _, vendorError, _, immediate uint32
		_                                    [20]byte
	}
	// extensions is an ibv_ece. Its fields are exported because ends send it to each other.
	extensions struct{ Vendor, Options, Mask uint32 }
	asyncEvent struct {
		subject uintptr // a queue pair or a completion queue, or in its low half a port's number
		kind, _ uint32
	}
)

// at returns the library's struct at an address.
func at[T any](address uintptr) *T { return (*T)(dl.Pointer(address)) }

// addressOf is for memory outside the Go heap.
func addressOf[T any](value *T) uintptr { return uintptr(unsafe.Pointer(value)) }

func bytesOf[T any](value *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(value)), unsafe.Sizeof(*value))
}

// api is the library, which a process loads once.
var api struct {
	listDevices, freeDevices, deviceName, openDevice, closeDevice, queryPort, forkInit dl.Func
	allocPD, freePD, register, deregister, createQP, modifyQP, destroyQP               dl.Func
	createChannel, destroyChannel, createCQ, destroyCQ, getCQEvent, ackCQEvents        dl.Func
	getEvent, ackEvent, eventName, statusName, errno                                   dl.Func
	// Older libraries lack these, whose address is then zero.
	registerAt, registerDmaBuf, queryExtensions, setExtensions dl.Func
}

var load = sync.OnceValue(func() error {
	library, err := dl.Open("libibverbs.so.1")
	if err == nil {
		err = library.Bind(map[string]*dl.Func{
			"ibv_get_device_list": &api.listDevices, "ibv_free_device_list": &api.freeDevices, "ibv_get_device_name": &api.deviceName,
			"ibv_open_device": &api.openDevice, "ibv_close_device": &api.closeDevice, "ibv_query_port": &api.queryPort,
			"ibv_fork_init": &api.forkInit, "ibv_alloc_pd": &api.allocPD, "ibv_dealloc_pd": &api.freePD,
			"ibv_reg_mr": &api.register, "ibv_dereg_mr": &api.deregister,
			"ibv_create_qp": &api.createQP, "ibv_modify_qp": &api.modifyQP, "ibv_destroy_qp": &api.destroyQP,
			"ibv_create_comp_channel": &api.createChannel, "ibv_destroy_comp_channel": &api.destroyChannel,
			"ibv_create_cq": &api.createCQ, "ibv_destroy_cq": &api.destroyCQ,
			"ibv_get_cq_event": &api.getCQEvent, "ibv_ack_cq_events": &api.ackCQEvents,
			"ibv_get_async_event": &api.getEvent, "ibv_ack_async_event": &api.ackEvent,
			"ibv_event_type_str": &api.eventName, "ibv_wc_status_str": &api.statusName, "__errno_location": &api.errno,
		})
	}
	if err != nil {
		return fmt.Errorf("cannot load libibverbs: %w; install rdma-core, or libibverbs1 and ibverbs-providers", err)
	}
	api.registerAt, _ = library.Lookup("ibv_reg_mr_iova2")
	api.registerDmaBuf, _ = library.Lookup("ibv_reg_dmabuf_mr")
	api.queryExtensions, _ = library.Lookup("ibv_query_ece")
	api.setExtensions, _ = library.Lookup("ibv_set_ece")
	// Kernels before 5.12 take registered pages from a process that forks, unless this comes first. It fails only
	// after another library has registered memory, and nothing can be done about it then.
	_ = do(api.forkInit)
	return nil
})

// create calls a function that returns an object, or null with errno set.
func create(fn dl.Func, arguments ...uintptr) (uintptr, error) {
	runtime.LockOSThread() // errno is the thread's
	defer runtime.UnlockOSThread()
	frame := dl.NewFrame()
	defer frame.Release()
	errno := at[int32](frame.Call(api.errno))
	*errno = int32(unix.EIO) // some providers set none
	if object := frame.Call(fn, arguments...); object != 0 {
		return object, nil
	}
	return 0, unix.Errno(*errno)
}

// do calls a function that returns an error's number.
func do(fn dl.Func, arguments ...uintptr) error {
	frame := dl.NewFrame()
	defer frame.Release()
	return asError(frame.Call(fn, arguments...))
}

// asError converts an errno of either sign, since providers differ.
func asError(result uintptr) error {
	if code := int32(result); code != 0 {
		return unix.Errno(max(code, -code))
	}
	return nil
}

// text calls a function that returns a string.
func text(fn dl.Func, argument uintptr) string {
	frame := dl.NewFrame()
	defer frame.Release()
	return dl.String(frame.Call(fn, argument))
}

// destroy frees an object, unless it was never made.
func destroy(fn dl.Func, object uintptr) error {
	if object == 0 {
		return nil
	}
	if err := do(fn, object); err != nil {
		return fmt.Errorf("%s: %w", fn.Name, err)
	}
	return nil
}

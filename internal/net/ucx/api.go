package ucx

import (
	"fmt"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/dl"
)

// The constants of ucp.h.
const (
	fieldFeatures    = 1 << 0
	featureTag       = 1 << 0
	featureWakeup    = 1 << 4
	fieldMemoryTypes = 1 << 2
	memoryCUDA       = 1 << 1
	memoryROCm       = 1 << 3

	fieldThreadMode  = 1 << 0
	threadSerialized = 1

	fieldAddress      = 1 << 0
	fieldErrorMode    = 1 << 1
	fieldErrorHandler = 1 << 2
	errorModePeer     = 1
	fieldTransports   = 1 << 3

	fieldFlags       = 1 << 4
	neverImmediately = 1 << 16
	closeByForce     = 1 << 0

	inProgress status = 1
	busy       status = -15
	lastError  status = -100

	// The version of the API that these declarations follow.
	apiMajor, apiMinor = 1, 10
)

// The structs of ucp.h start with a mask of the fields that count. Those not named here are padding.
type (
	unnamed [256]byte

	contextParams struct {
		mask, features uint64
		_              unnamed
	}
	contextAttributes struct {
		mask        uint64
		_           [2]uint64
		memoryTypes uint64
		_           unnamed
	}
	workerParams struct {
		mask       uint64
		threadMode uint32
		_          unnamed
	}
	endpointParams struct {
		mask              uint64
		address           uintptr
		errorMode         uint32
		handler, argument uintptr
		_                 unnamed
	}
	endpointAttributes struct {
		mask       uint64
		_          [32 + 2*128]byte
		entries    uintptr
		count      uint32
		entryBytes uintptr
		_          unnamed
	}
	transportEntry struct{ transport, device uintptr }
	requestParams  struct {
		mask, flags uint32
		_           unnamed
	}
	receiveInfo struct{ tag, bytes uint64 }
)

func bytesOf[T any](value *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(value)), unsafe.Sizeof(*value))
}

// status is a ucs_status_t.
type status int8

// failure returns the status in what a non-blocking call returned, which is otherwise a request or null.
func failure(result uintptr) status {
	if code := int64(result); code < 0 && code >= int64(lastError) {
		return status(code)
	}
	return 0
}

// api is the library, which a process loads once.
var api struct {
	mu     sync.Mutex
	loaded bool

	configRead, configModify, configRelease, init, query, cleanup, statusString  dl.Func
	workerCreate, workerDestroy, address, releaseAddress, eventFD, arm, progress dl.Func
	endpointCreate, endpointFlush, endpointClose                                 dl.Func
	send, sendSync, receive, receiveTest, requestStatus, cancel, free            dl.Func

	// endpointQuery has no address in an old library.
	endpointQuery dl.Func
	minor         int // of the version

	// onError is the C address of endpointFailed.
	onError uintptr
}

func load(name string) error {
	api.mu.Lock()
	defer api.mu.Unlock()
	if api.loaded {
		return nil
	}
	defer keepSignalHandlers()()
	var version dl.Func
	library, err := dl.Open(name)
	if err == nil {
		err = library.Bind(map[string]*dl.Func{
			"ucp_config_read": &api.configRead, "ucp_config_modify": &api.configModify, "ucp_config_release": &api.configRelease,
			"ucp_init_version": &api.init, "ucp_context_query": &api.query, "ucp_cleanup": &api.cleanup,
			"ucs_status_string": &api.statusString, "ucp_worker_create": &api.workerCreate, "ucp_worker_destroy": &api.workerDestroy,
			"ucp_worker_get_address": &api.address, "ucp_worker_release_address": &api.releaseAddress,
			"ucp_worker_get_efd": &api.eventFD, "ucp_worker_arm": &api.arm, "ucp_worker_progress": &api.progress,
			"ucp_ep_create": &api.endpointCreate, "ucp_ep_flush_nbx": &api.endpointFlush, "ucp_ep_close_nbx": &api.endpointClose,
			"ucp_tag_send_nbx": &api.send, "ucp_tag_send_sync_nbx": &api.sendSync, "ucp_tag_recv_nbx": &api.receive,
			"ucp_tag_recv_request_test": &api.receiveTest, "ucp_request_check_status": &api.requestStatus,
			"ucp_request_cancel": &api.cancel, "ucp_request_free": &api.free, "ucp_get_version": &version,
		})
	}
	if err != nil {
		return fmt.Errorf("cannot load UCX: %w; install UCX %d.%d or later, name its libucp in SHOAL_UCX, or set SHOAL_NET=tcp",
			err, apiMajor, apiMinor)
	}
	frame := dl.NewFrame()
	defer frame.Release()
	frame.Call(version, frame.Out(0), frame.Out(1), frame.Out(2))
	api.minor = int(frame.Word(1))
	api.endpointQuery, _ = library.Lookup("ucp_ep_query")
	api.loaded, api.onError = true, purego.NewCallback(endpointFailed)
	return nil
}

// keepSignalHandlers undoes what UCX does when it is loaded, since Go needs these signals for its panics.
func keepSignalHandlers() (restore func()) {
	const maskBytes = 8
	signals := [...]unix.Signal{unix.SIGSEGV, unix.SIGBUS, unix.SIGFPE, unix.SIGILL, unix.SIGHUP}
	saved := new([len(signals)][4]uintptr)
	for i, signal := range signals {
		_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(signal), 0, uintptr(unsafe.Pointer(&saved[i])), maskBytes, 0, 0)
	}
	return func() {
		for i, signal := range signals {
			_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(signal), uintptr(unsafe.Pointer(&saved[i])), 0, maskBytes, 0, 0)
		}
	}
}

// explain returns nil for success.
func (s status) explain(action string) error {
	if s == 0 {
		return nil
	}
	frame := dl.NewFrame()
	defer frame.Release()
	return fmt.Errorf("UCX cannot %s: %s", action, dl.String(frame.Call(api.statusString, uintptr(s))))
}

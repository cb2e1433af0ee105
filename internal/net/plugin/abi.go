package plugin

import (
	"fmt"
	"unsafe"

	"github.com/shoal/shoal/internal/dl"
)

const (
	oldest, newest = 8, 12

	// The versions that changed what Shoal uses.
	withForceFlush = 9 // and with limits on a message's length
	withProfiler   = 10
	withContext    = 11
	withLongerList = 12 // of fused adapters

	pointerHost, pointerDevice, pointerDmaBuf = 1, 2, 4

	// oldestMaxBytes is NCCL's limit for plugins that state none. It fits the int that some calls have for a length.
	oldestMaxBytes = 1 << 30
)

// functions is ncclNet_vN. A version before withContext ends sooner.
type functions struct {
	name                              uintptr
	init, devices, getProperties      uintptr
	listen, connect, accept           uintptr
	regMr, regMrDmaBuf, deregMr       uintptr
	isend, irecv, iflush, test        uintptr
	closeSend, closeRecv, closeListen uintptr
	_, irecvConsumed, _, finalize     uintptr // getDeviceMr and makeVDevice are of no use here
}

func readFunctions(address uintptr, version int) (f functions) {
	bytes := unsafe.Sizeof(f)
	if version < withContext {
		bytes = unsafe.Offsetof(f.irecvConsumed) + unsafe.Sizeof(f.irecvConsumed)
	}
	copy(unsafe.Slice((*byte)(unsafe.Pointer(&f)), bytes), unsafe.Slice((*byte)(dl.Pointer(address)), bytes))
	return f
}

func (f *functions) required(version int) []uintptr {
	all := []uintptr{
		f.init, f.devices, f.getProperties, f.listen, f.connect, f.accept, f.regMr, f.deregMr,
		f.isend, f.irecv, f.test, f.closeSend, f.closeRecv, f.closeListen,
	}
	if version >= withContext {
		all = append(all, f.finalize)
	}
	return all
}

// identity is how every ncclNetProperties_vN starts.
type identity struct {
	name, pciPath  uintptr
	_              uint64 // guid
	pointerSupport int32
	_              int32 // regIsGlobal
}

// link follows identity, and also follows forceFlush in the versions that have that.
type link struct {
	mbps, port int32
	latency    float32
	_, _       int32 // maxComms, maxRecvs
	deviceType int32
	_          int32 // its version
}

// laterProperties is ncclNetProperties_vN with a list of fused adapters, whose length differs between versions.
type laterProperties[List any] struct {
	identity
	forceFlush int32
	link
	_        int32
	_        List
	maxBytes uint64
}

// properties is what Shoal reads of any version's.
type properties struct {
	identity
	link
	forceFlush bool
	maxBytes   int
}

// propertiesMemory has room for any version's.
type propertiesMemory [32]uint64

func (m *propertiesMemory) decode(version int) properties {
	switch {
	case version >= withLongerList:
		return (*laterProperties[[8]int32])(unsafe.Pointer(m)).common()
	case version >= withForceFlush:
		return (*laterProperties[[4]int32])(unsafe.Pointer(m)).common()
	}
	p := (*struct {
		identity
		link
	})(unsafe.Pointer(m))
	return properties{identity: p.identity, link: p.link, maxBytes: oldestMaxBytes}
}

func (p *laterProperties[List]) common() properties {
	limit := oldestMaxBytes
	if p.maxBytes != 0 {
		limit = int(min(p.maxBytes, oldestMaxBytes))
	}
	return properties{identity: p.identity, link: p.link, forceFlush: p.forceFlush != 0, maxBytes: limit}
}

// result is ncclResult_t.
type result int32

const (
	success result = iota
	driverError
	systemError
	internalError
	invalidArgument
	invalidUsage
	remoteError
	inProgress
	timeout
)

func (r result) String() string {
	names := [...]string{
		"ncclSuccess", "ncclUnhandledCudaError", "ncclSystemError", "ncclInternalError", "ncclInvalidArgument",
		"ncclInvalidUsage", "ncclRemoteError", "ncclInProgress", "ncclTimeout",
	}
	if r < 0 || int(r) >= len(names) {
		return fmt.Sprint("result ", int32(r))
	}
	return names[r]
}

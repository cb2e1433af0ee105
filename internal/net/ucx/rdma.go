package ucx

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/net/verbs"
)

// UCX registers buffers as it goes. When that is refused it logs and tries again, for ever and inside one call, so
// the limit must be checked beforehand.
const (
	lockedByLinks  = 64 << 20
	lockedForAPort = 128 << 20
)

// locked is the most memory that the open transports of this process may register.
var locked atomic.Int64

func (t *Transport) reserveLocked() error {
	if t.ports == nil {
		return nil
	}
	t.locked = lockedByLinks + int64(len(t.ports))*lockedForAPort
	return t.ports[0].CheckLockLimit(uint64(locked.Add(t.locked)))
}

var withoutRDMA sync.Once

func (t *Transport) warnWithoutRDMA() {
	if t.ports == nil && t.Config.UCXTransports == "" {
		withoutRDMA.Do(func() {
			t.Config.Logger().Warn("UCX will not use RDMA: " + verbs.ErrNoAdapter.Error() + "; if that is meant, set SHOAL_UCX_TLS=tcp")
		})
	}
}

// route is a transport of an endpoint, and its device.
type route struct{ transport, device string }

// routes returns nil if this UCX is too old to say.
func (e *endpoint) routes() (all []route) {
	if api.endpointQuery.Address == 0 {
		return nil
	}
	t, entries := e.transport, new([64]transportEntry)
	attributes := &endpointAttributes{
		mask: fieldTransports, entries: t.frame.Pin(bytesOf(entries)), count: uint32(len(entries)), entryBytes: unsafe.Sizeof(entries[0]),
	}
	if t.call(api.endpointQuery, e.handle, t.frame.Pin(bytesOf(attributes))) != 0 {
		return nil
	}
	for _, entry := range entries[:attributes.count] {
		if r := (route{dl.String(entry.transport), dl.String(entry.device)}); r.device != "" && !slices.Contains(all, r) {
			all = append(all, r)
		}
	}
	return all
}

// checkRoutes fails unless one of an endpoint's routes is RDMA, where that is expected.
func (t *Transport) checkRoutes(peer int, routes []route) error {
	var names []string
	rdma, ports := false, verbs.Names(t.ports)
	for _, r := range routes {
		rdma, names = rdma || slices.Contains(ports, r.device), append(names, r.transport+"/"+r.device)
	}
	if names == nil {
		return nil
	}
	chosen := strings.Join(names, " ")
	t.Config.Logger().Info(fmt.Sprintf("NET/UCX: rank %d is reached over %s", peer, chosen), "subsystem", "NET")
	if rdma || ports == nil {
		return nil
	}
	return fmt.Errorf("UCX chose %s, and none of the RDMA ports %v; unset SHOAL_UCX_TLS, or check the ports with ucx_info -d", chosen, ports)
}

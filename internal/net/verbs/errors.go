package verbs

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/net/adapter"
)

const (
	checkPort   = "check the cable, the switch's port and, on InfiniBand, the subnet manager"
	checkDriver = "see the kernel's log for what the adapter's driver says"
	checkPath   = "the peer does not answer: a cable is cut, its port is down, or the fabric has no route between these adapters. " +
		"If they have never talked, check NCCL_IB_HCA and NCCL_IB_GID_INDEX, or set NCCL_NET=Socket for a network that carries no RDMA; " +
		"if it has no route between rails, set NCCL_NET_GDR_READ=0; if it is congested, raise NCCL_IB_TIMEOUT"
)

func (p Port) failure(cause error, advice string) error {
	return &adapter.Error{Adapter: adapter.Properties{Name: p.Adapter, Port: p.Number}, Cause: cause, Advice: advice}
}

// refused explains why the adapter would not make something.
func (p Port) refused(action string, err error) error {
	advice := checkDriver
	limit, limited := lockLimit()
	switch {
	case errors.Is(err, unix.EMFILE), errors.Is(err, unix.ENFILE):
		advice = "close unused communicators or raise ulimit -n"
	case limited && (errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EPERM) || errors.Is(err, unix.EAGAIN)):
		advice = raiseLockLimit(limit)
	}
	return p.failure(fmt.Errorf("cannot %s: %w", action, err), advice)
}

// explain describes a request that has failed.
func (c *conn) explain(done *completion) error {
	advice := checkDriver
	switch done.status {
	case statusRetriesExceeded:
		advice = checkPath
	case statusLocalProtection:
		advice = "the adapter cannot reach registered memory: for a GPU's, turn off PCIe ACS and the IOMMU, or set NCCL_NET_GDR_LEVEL=LOC"
	case statusRemoteAccess, statusRemoteOperation:
		advice = "the peer's adapter cannot reach its memory: see that rank's error, and its kernel's log"
	case statusFlushed:
		advice = "the adapter has stopped the queue pair: see the peer's error, or the kernel's log"
	}
	return c.broke(fmt.Sprintf("%s (status %d, vendor's error %#x)", text(api.statusName, uintptr(done.status)), done.status, done.vendorError), advice)
}

// broke returns the error of a failed connection, which names both ends. If the port is down, that replaces the advice.
func (c *conn) broke(cause, advice string) error {
	if now := c.port.refreshed(); !now.Active() {
		advice = "the port is " + now.State + ": " + checkPort
	}
	return c.port.failure(fmt.Errorf("%s between %v and the peer's %s at %v", cause, c.own, c.peer.Port, c.peer), advice)
}

package gpu

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
)

// mapping is one range of every rank's device memory, as this rank's kernels address them.
type mapping struct {
	call.Window
	own      *allocation // nil when the memory is the caller's
	borrowed []*allocation
	imported []driver.Ptr
}

// offer is how a rank describes its range to the others.
type offer struct {
	Base          driver.Ptr // of the allocation that holds it
	Offset, Bytes int
	Handle        []byte
}

// mapAll is collective. It takes over own, and passes a failure on to the other ranks.
func (e *Engine) mapAll(ctx context.Context, own *allocation, address driver.Ptr, bytes int, failure error) (*mapping, error) {
	m := &mapping{own: own}
	var mine offer
	if failure == nil {
		mine, failure = e.describe(own, address, bytes)
	}
	offers, err := agree.Exchange(ctx, e.group, mine, failure)
	if err == nil {
		err = agree.Succeeded(ctx, e.group, e.mapOffers(m, offers))
	}
	if err != nil {
		return nil, errors.Join(err, e.unmapPeers(m, false), m.dropOwn(false))
	}
	return m, nil
}

func (e *Engine) inProcess(peer bootstrap.Peer) bool {
	return peer.Process == e.group.Peers()[e.rank].Process
}

func (e *Engine) describe(own *allocation, address driver.Ptr, bytes int) (offer, error) {
	base, length, err := e.device.Allocation(address)
	if err != nil {
		return offer{}, err
	}
	mine := offer{Base: base, Offset: int(address - base), Bytes: bytes}
	if mine.Offset+bytes > length {
		return offer{}, fmt.Errorf("the buffer ends %d bytes past the end of its allocation; register one allocation "+
			"at a time", mine.Offset+bytes-length)
	}
	if slices.ContainsFunc(e.geometry.near, func(rank int) bool { return !e.inProcess(e.group.Peers()[rank]) }) {
		handle, err := e.device.Export(base)
		if err != nil {
			return offer{}, err
		}
		mine.Handle = handle[:]
		if own != nil {
			own.exported = true
		}
	}
	return mine, nil
}

func (e *Engine) mapOffers(m *mapping, offers []offer) error {
	for rank, theirs := range offers {
		base := theirs.Base
		switch {
		case !slices.Contains(e.geometry.near, rank):
			base, theirs = 0, offer{}
		case rank == e.rank:
		case e.inProcess(e.group.Peers()[rank]):
			if a := process.hold(base); a != nil {
				m.borrowed = append(m.borrowed, a)
			}
		default:
			var handle driver.IPCHandle
			copy(handle[:], theirs.Handle)
			var err error
			if base, err = e.device.Import(handle); err != nil {
				return fmt.Errorf("cannot map the GPU memory of rank %d: %w", rank, err)
			}
			m.imported = append(m.imported, base)
		}
		m.Bases, m.Bytes = append(m.Bases, base+uintptr(theirs.Offset)), append(m.Bytes, theirs.Bytes)
	}
	return nil
}

func (e *Engine) unmapPeers(m *mapping, quiet bool) (err error) {
	for _, base := range m.imported {
		err = errors.Join(err, e.device.Unimport(base))
	}
	for _, a := range m.borrowed {
		err = errors.Join(err, process.drop(a, quiet))
	}
	m.imported, m.borrowed = nil, nil
	return err
}

func (m *mapping) dropOwn(quiet bool) error {
	own := m.own
	if own == nil {
		return nil
	}
	m.own = nil
	return process.drop(own, quiet)
}

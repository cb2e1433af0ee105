package gpu

import (
	"context"
	"errors"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/memory"
)

// Alloc is collective, and returns zeros in a new window.
func (e *Engine) Alloc(ctx context.Context, bytes int) (address driver.Ptr, index int, err error) {
	own, failure := process.allocateFor(forWindow, e.device.Device, max(bytes, 1))
	if failure == nil {
		address = own.address
		failure = e.device.Zero(address, bytes, e.service)
	}
	index, err = e.openWindow(ctx, own, address, bytes, failure)
	return address, index, err
}

// Register is collective, and makes a window of the caller's memory.
func (e *Engine) Register(ctx context.Context, address driver.Ptr, bytes int) (index int, err error) {
	return e.openWindow(ctx, nil, address, bytes, nil)
}

func (e *Engine) openWindow(ctx context.Context, own *allocation, address driver.Ptr, bytes int, failure error) (int, error) {
	m, err := e.mapAll(ctx, own, address, bytes, failure)
	if err != nil {
		return 0, err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	index := e.windows.Add(&m.Window)
	e.mappings[index] = m
	row := memory.Bytes(m.Bases)
	if err := e.device.Upload(e.at(e.sections.windows+index*len(row)), row, e.service); err != nil {
		return 0, e.monitor.Fail(err)
	}
	return index, nil
}

// LeaveWindow makes this rank's later calls treat the window's memory as private.
func (e *Engine) LeaveWindow(index int) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.mappings[index].Bytes[e.rank] = 0
}

// CloseWindow is collective. Every rank's queued work must be complete.
func (e *Engine) CloseWindow(ctx context.Context, index int) error {
	e.mu.Lock()
	m := e.mappings[index]
	e.windows.Remove(index)
	e.mu.Unlock()
	// No memory is freed while a peer maps it, and no peer launches until it is.
	if err := agree.Succeeded(ctx, e.group, e.unmapPeers(m, true)); err != nil {
		return errors.Join(err, m.dropOwn(false))
	}
	return agree.Succeeded(ctx, e.group, m.dropOwn(true))
}

// AttendWindow is Alloc for a rank that has no GPU while others do.
func AttendWindow(ctx context.Context, group *bootstrap.Group, failure error) error {
	if _, err := agree.Exchange(ctx, group, offer{}, failure); err != nil {
		return err
	}
	return agree.Succeeded(ctx, group, nil)
}

// AttendClosing is CloseWindow for such a rank.
func AttendClosing(ctx context.Context, group *bootstrap.Group) error {
	if err := agree.Succeeded(ctx, group, nil); err != nil {
		return err
	}
	return agree.Succeeded(ctx, group, nil)
}

//go:build cgo

package main

import (
	"sync"
	"sync/atomic"

	"github.com/shoal/shoal/internal/health"
)

var lastHandle atomic.Uint64

// table gives Go values numbers that C may keep. Unlike cgo.Handle, it survives a stale one.
type table[T any] struct {
	missing health.Fault
	values  sync.Map
}

func (t *table[T]) add(value T) uint64 {
	handle := lastHandle.Add(1)
	t.values.Store(handle, value)
	return handle
}

func (t *table[T]) get(handle uint64) (T, error) { return t.found(t.values.Load(handle)) }

func (t *table[T]) take(handle uint64) (T, error) { return t.found(t.values.LoadAndDelete(handle)) }

func (t *table[T]) remove(handle uint64) { t.values.Delete(handle) }

func (t *table[T]) found(value any, ok bool) (zero T, err error) {
	if !ok {
		return zero, &t.missing
	}
	return value.(T), nil
}

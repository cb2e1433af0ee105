//go:build cgo

package main

import (
	"sync"
	"sync/atomic"

	"github.com/shoal/shoal/internal/fault"
)

var lastHandle atomic.Uint64

// table gives Go values numbers that C may keep. Unlike cgo.Handle, it survives a stale one.
type table[T any] struct {
	missing fault.Error
	values  sync.Map
	// newest spares most calls the map, whose hashing shows in a small one.
	newest [64]atomic.Pointer[entry[T]]
}

type entry[T any] struct {
	handle uint64
	value  T
}

func (t *table[T]) slot(handle uint64) *atomic.Pointer[entry[T]] {
	return &t.newest[handle%uint64(len(t.newest))]
}

func (t *table[T]) add(value T) uint64 {
	handle := lastHandle.Add(1)
	t.values.Store(handle, value)
	t.slot(handle).Store(&entry[T]{handle, value})
	return handle
}

func (t *table[T]) get(handle uint64) (T, error) {
	if e := t.slot(handle).Load(); e != nil && e.handle == handle {
		return e.value, nil
	}
	return t.found(t.values.Load(handle))
}

func (t *table[T]) take(handle uint64) (T, error) {
	if e := t.slot(handle).Load(); e != nil && e.handle == handle {
		t.slot(handle).CompareAndSwap(e, nil)
	}
	return t.found(t.values.LoadAndDelete(handle))
}

func (t *table[T]) remove(handle uint64) { _, _ = t.take(handle) }

func (t *table[T]) found(value any, ok bool) (zero T, err error) {
	if !ok {
		return zero, &t.missing
	}
	return value.(T), nil
}

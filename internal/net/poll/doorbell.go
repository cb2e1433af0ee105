package poll

import (
	"sync"
	"sync/atomic"
	"time"
)

// Doorbell lets goroutines sleep until there is news, without missing any. The zero value is ready.
type Doorbell struct {
	armed atomic.Bool

	mu    sync.Mutex
	rung  sync.Cond
	rings uint64
	// One timer serves all sleepers, and is set for the earliest.
	timer *time.Timer
	due   time.Time
}

// PrepareSleep makes the next Interrupt count, even if it comes before Sleep.
func (b *Doorbell) PrepareSleep() { b.armed.Store(true) }

// Sleep returns once Interrupt has followed PrepareSleep, and after the limit at the latest.
func (b *Doorbell) Sleep(limit time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.armed.Load() {
		return
	}
	if b.timer == nil {
		b.rung.L, b.timer = &b.mu, time.AfterFunc(limit, b.Interrupt)
	}
	if due := time.Now().Add(limit); b.due.IsZero() || due.Before(b.due) {
		b.due = due
		b.timer.Reset(limit)
	}
	for rings := b.rings; rings == b.rings; {
		b.rung.Wait()
	}
}

// Interrupt ends every Sleep.
func (b *Doorbell) Interrupt() {
	if !b.armed.Load() {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.armed.Store(false)
	b.rings++
	if !b.due.IsZero() {
		b.due = time.Time{}
		b.timer.Stop()
		b.rung.Broadcast()
	}
}

package proxy

import (
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/memory"
)

// No kernel runs at first, as when the driver holds up the launch.
func TestWritesWaitInMemoryWhileNothingIsDelivered(t *testing.T) {
	mapped, err := memory.MapPrivate(ringBytes + 1)
	must(t, err)
	defer func() { must(t, memory.Unmap(mapped)) }()
	d := &deliveries{
		rings: new(kernels.Rings), data: uintptr(unsafe.Pointer(&mapped[0])), arrived: make([]atomic.Uint64, 1), cells: map[[2]int]uint32{},
	}
	const writes = 3 * kernels.RingSlots
	for i := range writes {
		for mapped[ringBytes] = byte(i); !d.Write(uintptr(1000+i), d.data+ringBytes, 1); {
			time.Sleep(time.Millisecond)
		}
	}
	d.Signal(5, 7)
	for i := range uint64(writes) {
		slot := i % kernels.RingSlots
		if to, data := d.rings.Deliveries[slot].To, mapped[slot*kernels.RingSlotBytes]; to != 1000+i || data != byte(i) || d.arrived[0].Load() != 0 {
			t.Fatalf("delivery %d takes %d to %d, after %d signals", i, data, to, d.arrived[0].Load())
		}
		d.rings.Delivered.Add(1)
		d.Advance()
	}
	if d.arrived[0].Load() != 1 || d.spilledBytes != 0 || d.Stalled() {
		t.Errorf("%d signals have arrived, and %d bytes are left", d.arrived[0].Load(), d.spilledBytes)
	}
	if _, err := d.cellOf(5, 8); err == nil {
		t.Error("there is a second cell among one")
	}
}

package mem

import (
	"context"
	"testing"
	"time"
)

// openMapping is a window's mapping whose unmapping waits for the device. The channel is closed as it is unmapped.
func openMapping(t *testing.T) (*Mapping, <-chan struct{}) {
	heap := &Heap{held: map[*Block]int{}, closing: make(chan struct{})}
	unmapped := make(chan struct{})
	block := &Block{kind: mapped, holders: 1, unmapWaits: true, free: func() error { close(unmapped); return nil }}
	heap.keep(block, false)
	t.Cleanup(heap.unmapping.Wait)
	var r Registry
	r.mappings.all.Store(mappingKey{}, &Mapping{heap: heap, block: block})
	return r.MappingOf(0, 0), unmapped
}

func TestAnOpenWindowIsUnmappedOnlyByItsOwnRank(t *testing.T) {
	m, unmapped := openMapping(t)
	brief, cancel := context.WithTimeout(t.Context(), 10*quietPeriod)
	defer cancel()
	if err := m.withdraw(brief); err != nil || m.Use(false) {
		t.Fatalf("launches may use a window that was withdrawn: %v", err)
	}
	select {
	case <-unmapped:
		t.Fatal("the owner's withdrawal unmapped it, at a time that this rank's program did not choose")
	default:
	}
	m.Forget()
	select {
	case <-unmapped:
	case <-time.After(time.Minute):
		t.Fatal("closing the window did not unmap it")
	}
}

func TestClosingAWindowUnmapsItBeforeItsOwnerAsks(t *testing.T) {
	m, unmapped := openMapping(t)
	m.Forget()
	select {
	case <-unmapped:
	case <-time.After(time.Minute):
		t.Fatal("closing the window did not unmap it")
	}
	if err := m.withdraw(t.Context()); err != nil { // a second unmapping would panic
		t.Fatal(err)
	}
}

func TestACompanionIsUnmappedWithItsWindow(t *testing.T) {
	for _, ownerIsFirst := range []bool{true, false} {
		window, _ := openMapping(t)
		companion, unmapped := openMapping(t)
		withdraw := func() {
			brief, cancel := context.WithTimeout(context.Background(), 10*quietPeriod)
			defer cancel()
			_ = companion.withdraw(brief) // it fails only as the driver does
		}
		window.tie(companion, withdraw) // as the owner does when it is asked
		if ownerIsFirst {
			withdraw()
		}
		select {
		case <-unmapped:
			t.Fatal("it was unmapped while the window was open")
		default:
		}
		window.Forget()
		select {
		case <-unmapped:
		case <-time.After(time.Minute):
			t.Fatalf("closing the window did not unmap it; the owner was first: %v", ownerIsFirst)
		}
	}
}

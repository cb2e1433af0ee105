package comm

import (
	"context"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/fault"
)

// openGPUSignals is collective, on all ranks if any has a GPU.
func (r *Rank) openGPUSignals(context.Context) error { return nil }

// signalsInGPUMemory reports whether the GPUs of this rank and a peer count each other's signals themselves.
func (r *Rank) signalsInGPUMemory(int) bool { return false }

// mapOnGPUs is collective, on all ranks if any has a GPU. It sets the Bases of the peers that this rank's GPU can write.
func (r *Rank) mapOnGPUs(context.Context, *call.Window, call.Region) (unmap func(context.Context) error, err error) {
	return func(context.Context) error { return nil }, nil
}

// launchOneSided queues puts to mapped windows, and signals and waits that are counted in the GPUs' memory.
func (r *Rank) launchOneSided(context.Context, []call.OneSided, []uintptr) error {
	return fault.Invalidf("no window of this communicator is mapped")
}

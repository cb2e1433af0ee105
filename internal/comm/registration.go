package comm

import (
	"context"
	"time"

	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/mem"
)

// offerTime is how long a local registration waits for the peers' mappings. One that takes longer still takes effect.
const offerTime = 200 * time.Millisecond

// RegisterLocally lets peers map the caller's GPU memory. It needs no call on their part. Other processes map only
// virtual memory, unless the settings or anyKind allow more. That is safe if only Close will end the registration.
func (c *Comm) RegisterLocally(address uintptr, bytes int, anyKind bool) (*mem.Registration, error) {
	if err := c.Err(); err != nil {
		return nil, err
	}
	if c.parts.GPU == nil {
		return nil, fault.Invalidf("the communicator has no GPU, and host memory needs no registration")
	}
	register := c.parts.registry.RegisterIfVirtual
	if anyKind || c.parts.config.LegacyRegister {
		register = c.parts.registry.Register
	}
	registration, err := register(address, bytes)
	if err != nil {
		return nil, err
	}
	select {
	case <-registration.Offered():
	case <-time.After(offerTime):
	}
	return registration, nil
}

// Deregister undoes RegisterLocally. It waits a second at most for the calls that use the memory, because PyTorch
// deregisters before it aborts calls that hang. The caller may free the memory once they are complete.
func (c *Comm) Deregister(ctx context.Context, registration *mem.Registration) error {
	return c.parts.registry.Release(ctx, registration, c.parts.GPU.AwaitEvent)
}

func (r *Rank) deregister(ctx context.Context, registration *mem.Registration) error {
	return r.registry.Deregister(ctx, registration, r.GPU.AwaitEvent)
}

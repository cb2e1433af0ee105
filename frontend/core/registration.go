package main

// #include "core.h"
import "C"

import (
	"context"
	"fmt"
	"log/slog"
	"unsafe"

	"github.com/shoal/shoal/internal/comm"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/mem"
)

//export shoal_go_register_memory
func shoal_go_register_memory(handle C.shoal_comm, address unsafe.Pointer, bytes C.size_t, out *C.shoal_registration, e *C.shoal_error) C.int {
	return withComm(handle, e, func(c *communicator) error {
		registration, err := c.RegisterLocally(uintptr(address), int(min(bytes, comm.MaxBytes)), out == nil)
		if err == nil && out != nil {
			*out = C.shoal_registration(lastHandle.Add(1))
			c.registrations.Store(*out, registration)
		}
		return err
	})
}

//export shoal_go_deregister_memory
func shoal_go_deregister_memory(handle C.shoal_comm, registration C.shoal_registration, e *C.shoal_error) C.int {
	return withComm(handle, e, func(c *communicator) error {
		found, ok := c.registrations.LoadAndDelete(registration)
		if !ok {
			return fault.Invalidf("the memory is not registered with the communicator; pass what registering gave, once")
		}
		return aside(nil, func(ctx context.Context) error { return c.Deregister(ctx, found.(*mem.Registration)) })
	})
}

// logDirectCalls tells a program that cannot call Stats whether its registrations were of use.
func (c *communicator) logDirectCalls() {
	if c.gpus == nil || c.Err() != nil {
		return
	}
	logRegistration(func() string {
		return fmt.Sprintf("Rank %d of %d closes after %d direct calls between registered buffers", c.Rank(), c.Size(), c.Stats().DirectCalls)
	})
}

func logRegistration(text func() string) {
	cfg, err := config.Load()
	if err != nil {
		return
	}
	if log := cfg.Logger().With("subsystem", "REG"); log.Enabled(context.Background(), slog.LevelInfo) {
		log.Info(text())
	}
}

package gpu

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/engine/gpu/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
)

// An event after each launch costs a small call a quarter of its time. So while calls keep to one stream, each block
// signs off in host memory with its launch's ticket instead. Should another stream come, a kernel on that one waits
// for the tickets.

// minStreak leaves programs that keep changing streams with events.
const minStreak = 3

func (e *Engine) maySign(calls []call.Call, o *order) bool {
	return o == &e.eager && o.streak >= minStreak && e.turns == nil && e.geometry.blocks <= kernels.MaxSigners &&
		len(calls) == 1 && !calls[0].IsTransfer() && !calls[0].Compressed()
}

func (e *Engine) launchSigned(c *call.Call, o *order) error {
	e.lastTicket = max(e.lastTicket+1, 1)
	o.ticket = e.lastTicket
	err := e.launchCollective(c, o)
	if err != nil {
		o.ticket = 0 // nothing will sign
	}
	return err
}

// follow makes a stream wait for the latest launch.
func (e *Engine) follow(stream driver.Stream, o *order) error {
	if o.ticket == 0 {
		return e.device.Follow(stream, o.event)
	}
	args := &e.args.tickets
	*args = kernels.TicketArgs{Status: e.pinned.address, Blocks: uint32(o.blocks), Ticket: o.ticket}
	return e.device.Launch(e.device.kernels.AwaitTickets, 1, e.geometry.threads, argument(args), stream)
}

// finished reports whether every kernel that was launched outside a graph has ended. It needs the lock.
func (e *Engine) finished() (bool, error) {
	o := &e.eager
	if !o.used {
		return true, nil
	}
	done, err := e.device.Done(o.event) // which also tells of a device that has failed
	for block := 0; o.ticket != 0 && block < o.blocks; block++ {
		done = done && e.status.Tickets[block].Load() == uint64(o.ticket)
	}
	return done, err
}

package diagnostic

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/wire"
)

const (
	queryTime = time.Second
	// failureTime is how long a failure is served for ranks that never come.
	failureTime = 10 * time.Minute
	// startTime is how long a job that has started looks out for a surplus process.
	startTime = time.Minute
)

// ServeOpen describes an open rendezvous, and reports the clients that it keeps waiting. It takes over
// the listeners until stop is called.
func ServeOpen(listeners []net.Listener, own Info, joined func(rank int) bool, report func(error)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	wait := serve(ctx, listeners, own, func(client Info, reply *Info) {
		reply.Vacant = !joined(client.Rank)
		if f := own.judge(client, reply.Vacant); f.Err != nil && client.Overdue {
			report(f.Err)
		}
	})
	return func() {
		cancel()
		wait()
	}
}

// ServeFailure tells each rank that had not joined, once, why the rendezvous failed. It takes over the listeners
// until all know, the rendezvous is held anew, or failureTime has passed.
func ServeFailure(listeners []net.Listener, own Info, absent map[int]bool) {
	ctx, cancel := context.WithTimeout(context.Background(), failureTime)
	var mu sync.Mutex
	serve(ctx, listeners, own, func(client Info, reply *Info) {
		mu.Lock()
		defer mu.Unlock()
		if !own.sameJob(client) {
			return
		}
		reply.Vacant = absent[client.Rank]
		if client.Overdue {
			delete(absent, client.Rank)
		}
		if client.Holds || len(absent) == 0 {
			socket.CloseAll(listeners) // now, because a new holder may soon need the addresses
			cancel()
		}
	})
}

// ServeStarted tells a process which other has its rank. It takes over the listeners until ctx ends or startTime
// has passed.
func ServeStarted(ctx context.Context, listeners []net.Listener, own Info, holderOf func(rank int) (who, process string)) {
	ctx, cancel := context.WithTimeout(ctx, startTime)
	context.AfterFunc(ctx, cancel)
	serve(ctx, listeners, own, func(client Info, reply *Info) {
		reply.Holds = false
		if client.Size == own.Size && client.Rank >= 0 && client.Rank < own.Size {
			reply.Joined, reply.Rank = true, client.Rank
			reply.Who, reply.Process = holderOf(client.Rank)
		}
	})
}

// serve takes one client at a time, so that a crowd cannot use up the rendezvous's descriptors.
func serve(ctx context.Context, listeners []net.Listener, own Info, fill func(client Info, reply *Info)) (wait func()) {
	context.AfterFunc(ctx, func() { socket.CloseAll(listeners) })
	var serving sync.WaitGroup
	for _, listener := range listeners {
		serving.Go(func() {
			for ctx.Err() == nil {
				conn, err := listener.Accept()
				if err == nil {
					answer(ctx, conn, own, fill)
				} else if !errors.Is(err, net.ErrClosed) {
					time.Sleep(firstPause)
				}
			}
			_ = listener.Close()
		})
	}
	return serving.Wait
}

func answer(ctx context.Context, conn net.Conn, own Info, fill func(client Info, reply *Info)) {
	defer func() { _ = conn.Close() }()
	_ = conn.SetDeadline(time.Now().Add(queryTime))
	defer context.AfterFunc(ctx, func() { wire.StopReading(conn) })()
	var client Info
	if wire.ReadNote(conn, &client) == nil && client.Place == own.Place {
		fill(client, &own)
		_ = wire.WriteNote(conn, own)
	}
}

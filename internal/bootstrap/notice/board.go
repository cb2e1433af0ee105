package notice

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
	visitTime = time.Second
	// failureTime is how long a failure stays on a board for ranks that never come.
	failureTime = 10 * time.Minute
	// startTime is how long a job that has started looks out for a surplus process.
	startTime = time.Minute
)

// Post shows the notice of an open rendezvous, and reports the visitors that it keeps waiting. It takes over
// the listeners until remove is called.
func Post(listeners []net.Listener, own Notice, seated func(rank int) bool, report func(error)) (remove func()) {
	ctx, cancel := context.WithCancel(context.Background())
	wait := serve(ctx, listeners, own, func(visitor Notice, reply *Notice) {
		reply.Vacant = !seated(visitor.Rank)
		if f := own.judge(visitor, reply.Vacant); f.Err != nil && visitor.Overdue {
			report(f.Err)
		}
	})
	return func() {
		cancel()
		wait()
	}
}

// PostFailure tells each rank that had no seat, once, why the rendezvous failed. It takes over the listeners
// until all know, the rendezvous is held anew, or failureTime has passed.
func PostFailure(listeners []net.Listener, own Notice, absent map[int]bool) {
	ctx, cancel := context.WithTimeout(context.Background(), failureTime)
	var mu sync.Mutex
	serve(ctx, listeners, own, func(visitor Notice, reply *Notice) {
		mu.Lock()
		defer mu.Unlock()
		if !own.sameJob(visitor) {
			return
		}
		reply.Vacant = absent[visitor.Rank]
		if visitor.Overdue {
			delete(absent, visitor.Rank)
		}
		if visitor.Holds || len(absent) == 0 {
			socket.CloseAll(listeners) // now, because a new holder may soon need the addresses
			cancel()
		}
	})
}

// PostStart tells a process which other has its rank. It takes over the listeners until ctx ends or startTime
// has passed.
func PostStart(ctx context.Context, listeners []net.Listener, own Notice, holderOf func(rank int) (who, process string)) {
	ctx, cancel := context.WithTimeout(ctx, startTime)
	context.AfterFunc(ctx, cancel)
	serve(ctx, listeners, own, func(visitor Notice, reply *Notice) {
		reply.Holds = false
		if visitor.Size == own.Size && visitor.Rank >= 0 && visitor.Rank < own.Size {
			reply.Joined, reply.Rank = true, visitor.Rank
			reply.Who, reply.Process = holderOf(visitor.Rank)
		}
	})
}

// serve takes one visitor at a time, so that a crowd cannot use up the rendezvous's descriptors.
func serve(ctx context.Context, listeners []net.Listener, own Notice, fill func(visitor Notice, reply *Notice)) (wait func()) {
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

func answer(ctx context.Context, conn net.Conn, own Notice, fill func(visitor Notice, reply *Notice)) {
	defer func() { _ = conn.Close() }()
	_ = conn.SetDeadline(time.Now().Add(visitTime))
	defer context.AfterFunc(ctx, func() { wire.StopReading(conn) })()
	var visitor Notice
	if wire.ReadNote(conn, &visitor) == nil && visitor.Place == own.Place {
		fill(visitor, &own)
		_ = wire.WriteNote(conn, own)
	}
}

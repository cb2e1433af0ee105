package rails

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/net/adapter"
)

const (
	// A sender keeps depth messages under way for streamTime, and ends with an empty one.
	depth      = 8
	streamTime = 300 * time.Millisecond
)

// news is what one end says of a transfer after a step.
type news struct {
	Transfer int
	Handle   []byte  `json:",omitempty"`
	GBps     float64 `json:",omitempty"`
	Error    string  `json:",omitempty"`
	// Late says that the error is only a wait in vain, which the other end may explain.
	Late bool `json:",omitempty"`
}

// end is this rank's part in a transfer.
type end struct {
	news
	*station
	buffer
	sends, over bool
	adapter     int
	handle      adapter.Handle
	listener    adapter.Listener
	sender      adapter.Sender
	receiver    adapter.Receiver
	conn        adapter.Conn
	region      adapter.Region

	requests     [depth]adapter.Request
	posted, done int
	// began is when the first message was posted or had arrived. Closing says that the empty one is posted.
	began   time.Time
	closing bool
}

// round is collective, and makes its transfers at once.
func (s *station) round(ctx context.Context, adapters []Adapter, routes []Route) (_ []Transfer, err error) {
	transfers := make([]Transfer, len(routes))
	var ends []*end
	for i, route := range routes {
		transfers[i].Route = route
		for side, a := range [...]Adapter{adapters[route.From], adapters[route.To]} {
			if a.Rank != s.group.Rank() {
				continue
			}
			e := &end{news: news{Transfer: i}, station: s, sends: side == 0, adapter: indexOf(s.Adapters, a.Name)}
			if e.port = s.ports[e.adapter]; route.HostMemory {
				e.gpu = nil
			}
			ends = append(ends, e)
		}
	}
	// No end closes before all are done, because a plugin may then stop the adapter's other connections.
	defer func() {
		for _, e := range ends {
			err = errors.Join(err, e.release())
		}
	}()
	for _, step := range []struct {
		what    string
		advance func(*end) (done bool, err error)
	}{{"listening", (*end).listen}, {"connecting", (*end).connect}, {"moving data", (*end).move}} {
		ends := slices.DeleteFunc(slices.Clone(ends), func(e *end) bool { return transfers[e.Transfer].Error != "" })
		all, err := s.exchange(ctx, ends, s.drive(ctx, ends, step.what, step.advance))
		if err != nil {
			return nil, err
		}
		for _, late := range []bool{false, true} {
			for _, n := range all {
				if t := &transfers[n.Transfer]; n.Late == late {
					t.GBps, t.Error = max(t.GBps, n.GBps), cmp.Or(t.Error, n.Error)
				}
			}
		}
		for _, e := range ends {
			if i := slices.IndexFunc(all, func(n news) bool { return n.Transfer == e.Transfer && n.Handle != nil }); i >= 0 {
				copy(e.handle[:], all[i].Handle)
			}
		}
	}
	return transfers, nil
}

// drive advances the ends until each is done, has failed, or has run out of time.
func (s *station) drive(ctx context.Context, ends []*end, what string, advance func(*end) (bool, error)) (mine []news) {
	deadline := time.Now().Add(s.patience)
	for ends = slices.Clone(ends); len(ends) > 0 && ctx.Err() == nil; yield() {
		ends = slices.DeleteFunc(ends, func(e *end) bool {
			done, err := advance(e)
			if !done && err == nil && time.Now().After(deadline) {
				err = s.network.Check()
				e.Late, err = err == nil, cmp.Or(err, fmt.Errorf("%s took more than %v", what, s.patience))
			}
			if err != nil {
				e.Error = fmt.Sprintf("rank %d: %v", s.group.Rank(), err)
			}
			if done = done || err != nil; done {
				mine, e.Handle = append(mine, e.news), nil
			}
			return done
		})
	}
	return mine
}

// yield lets ranks that share a processor take turns.
func yield() { _, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// exchange keeps calling a receiver that is done, since a network may need that to acknowledge the last message.
func (s *station) exchange(ctx context.Context, ends []*end, mine []news) ([]news, error) {
	var all [][]news
	exchanged := make(chan error, 1)
	go func() {
		var err error
		all, err = agree.Exchange(ctx, s.group, mine, nil)
		exchanged <- err
	}()
	for {
		select {
		case err := <-exchanged:
			return slices.Concat(all...), cmp.Or(err, ctx.Err())
		case <-time.After(time.Millisecond):
		}
		for _, e := range ends {
			if e.over && e.done < e.posted {
				done, _, err := e.conn.Test(e.requests[e.done%depth])
				e.over = !done && err == nil
			}
		}
	}
}

// contents returns the data to send, which differs from slot to slot.
func (s *station) contents() []byte {
	data := make([]byte, depth*s.messageBytes)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data) // never fails
	return data
}

func (e *end) listen() (done bool, err error) {
	if e.sends {
		return true, e.fill(e.contents())
	}
	if err = e.fill(make([]byte, depth*e.messageBytes)); err == nil {
		e.listener, e.handle, err = e.network.Listen(e.adapter)
		e.Handle = e.handle[:]
	}
	return true, err
}

func (e *end) connect() (done bool, err error) {
	if e.sends {
		if e.sender, err = e.network.Connect(e.adapter, &e.handle); e.sender != nil {
			e.conn = e.sender
		}
	} else if e.receiver, err = e.listener.Accept(); e.receiver != nil {
		e.conn = e.receiver
	}
	if e.conn == nil {
		return false, err
	}
	e.region, err = e.register(e.conn, depth*e.messageBytes)
	return true, err
}

func (e *end) move() (done bool, err error) {
	if err := e.post(); err != nil || e.done == e.posted {
		return false, err
	}
	done, bytes, err := e.conn.Test(e.requests[e.done%depth])
	if !done {
		return false, err
	}
	e.done++
	switch {
	case e.sends:
		return e.closing && e.done == e.posted, nil
	case e.done == 1:
		e.began = time.Now()
	case bytes == 0:
		// Neither the first message nor the empty one was timed.
		e.GBps, e.over = float64((e.done-2)*e.messageBytes)/float64(time.Since(e.began)), true
		return true, e.expect(e.contents())
	}
	return false, nil
}

func (e *end) post() (err error) {
	if e.sends && e.began.IsZero() {
		e.began = time.Now()
	}
	for e.posted-e.done < depth && !e.closing {
		request, slot, bytes := &e.requests[e.posted%depth], e.address+uintptr(e.posted%depth*e.messageBytes), e.messageBytes
		if !e.sends {
			*request, err = e.receiver.Receive(e.region, slot, bytes)
		} else {
			if e.posted >= depth && time.Since(e.began) > streamTime {
				bytes = 0
			}
			*request, err = e.sender.Send(e.region, slot, bytes)
		}
		if *request == 0 {
			return err
		}
		e.posted, e.closing = e.posted+1, bytes == 0
	}
	return nil
}

// release leaves out the errors of closing: the transfer has been judged, and its other end may be gone.
func (e *end) release() error {
	if e.conn != nil {
		_ = e.conn.Close()
	}
	if e.listener != nil {
		_ = e.listener.Close()
	}
	return e.free()
}

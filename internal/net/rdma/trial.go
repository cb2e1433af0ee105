package rdma

import (
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"time"

	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net/adapter"
)

// TrialBytes is the length of a trial's message. It fills whole packets, which a switch with a small MTU would drop.
const TrialBytes = 8192

// Trial sends one message to each of some peers and receives one from others, on connections of its own. A failure is
// only reported, and breaks nothing else.
type Trial struct {
	t      *Transport
	mapped []byte
	// The transport's mu guards the legs.
	legs           []*leg
	stop, finished chan struct{}
}

// leg is one end of one message.
type leg struct {
	peer     int
	sends    bool
	address  uintptr
	ticket   ticket
	listener adapter.Listener
	conn     adapter.Conn
	post     func(adapter.Region, uintptr, int) (adapter.Request, error)
	region   adapter.Region
	request  adapter.Request
	done     bool
	err      error
}

// ticket is what a receiver tells its sender.
type ticket struct {
	Listens bool
	Handle  adapter.Handle
}

// Progress is how far a rank's part of a trial has come.
type Progress struct {
	// Received says that a message has arrived.
	Received bool `json:",omitzero"`
	// Awaited has the peer of each message that is under way, or that this rank has failed to move.
	Awaited []int `json:",omitzero"`
	// Error is the network's, for the first of those.
	Error string `json:",omitzero"`
}

// StartTrial returns when the peers are ready too, however long that takes. It comes before any queue is used, and the
// peers give the same tag of the group.
func (t *Transport) StartTrial(ctx context.Context, tag uint64, to, from []int) (_ *Trial, err error) {
	tr := &Trial{t: t, stop: make(chan struct{}), finished: make(chan struct{})}
	if tr.mapped, err = memory.MapPrivate(max(len(to)+len(from), 1) * TrialBytes); err != nil {
		return nil, err
	}
	for i, peer := range append(to[:len(to):len(to)], from...) {
		tr.legs = append(tr.legs, &leg{peer: peer, sends: i < len(to), address: addressOf(tr.mapped[i*TrialBytes:])})
	}
	t.Run(func() { tr.each(tr.listen) })
	if err := tr.meet(ctx, tag, tr.legs[:len(to)], tr.legs[len(to):]); err != nil {
		tr.free()
		return nil, fmt.Errorf("cannot arrange a trial of the network %s: %w", t.traits.Name, err)
	}
	go func() {
		defer close(tr.finished)
		t.Run(tr.drive)
	}()
	return tr, nil
}

func (tr *Trial) each(step func(*leg) error) {
	tr.t.mu.Lock()
	defer tr.t.mu.Unlock()
	for _, l := range tr.legs {
		if !l.done && l.err == nil {
			l.err = step(l)
		}
	}
}

func (tr *Trial) listen(l *leg) (err error) {
	if !l.sends {
		l.listener, l.ticket.Handle, err = tr.t.network.Listen(tr.t.traits.Index)
		l.ticket.Listens = err == nil
	}
	return err
}

// meet hands each sender its ticket, which it acknowledges. No step waits for a later one of another rank.
func (tr *Trial) meet(ctx context.Context, tag uint64, sends, receives []*leg) error {
	ctx, cancel := context.WithTimeout(ctx, tr.t.Config.Timeout)
	defer cancel() // which closes the streams
	var streams []net.Conn
	for _, l := range append(receives[:len(receives):len(receives)], sends...) {
		reach := tr.t.Group.Dial
		if l.sends {
			reach = tr.t.Group.Accept
		}
		stream, err := reach(ctx, l.peer, tag)
		if err != nil {
			return err
		}
		context.AfterFunc(ctx, func() { _ = stream.Close() })
		if streams = append(streams, stream); !l.sends {
			err = binary.Write(stream, binary.LittleEndian, &l.ticket)
		} else if err = binary.Read(stream, binary.LittleEndian, &l.ticket); err == nil {
			_, err = stream.Write([]byte{0})
		}
		if err != nil {
			return fmt.Errorf("rank %d does not answer: %w", l.peer, err)
		}
	}
	for i, l := range receives {
		if _, err := streams[i].Read(make([]byte, 1)); err != nil {
			return fmt.Errorf("rank %d does not answer: %w", l.peer, err)
		}
	}
	return nil
}

// drive goes on after the rank has stopped waiting, so that a peer that was held up can still finish.
func (tr *Trial) drive() {
	for nap := shortestNap; ; nap = min(nap+shortestNap, tickTime) {
		tr.each(tr.advance)
		select {
		case <-tr.stop:
			return
		case <-time.After(nap):
		}
	}
}

func (tr *Trial) advance(l *leg) (err error) {
	if l.conn == nil {
		if err := tr.connect(l); err != nil || l.conn == nil {
			return err
		}
		if l.region, err = l.conn.Register(adapter.Memory{Address: l.address, Bytes: TrialBytes}); err != nil {
			return err
		}
	}
	if l.request == 0 {
		if l.request, err = l.post(l.region, l.address, TrialBytes); err != nil || l.request == 0 {
			return err
		}
	}
	l.done, _, err = l.conn.Test(l.request)
	return err
}

func (tr *Trial) connect(l *leg) error {
	if !l.sends {
		receiver, err := l.listener.Accept()
		if err == nil && receiver != nil {
			l.conn, l.post = receiver, receiver.Receive
		}
		return err
	}
	if l.done = !l.ticket.Listens; l.done { // the receiver says why
		return nil
	}
	sender, err := tr.t.network.Connect(tr.t.traits.Index, &l.ticket.Handle)
	if err == nil && sender != nil {
		l.conn, l.post = sender, sender.Send
	}
	return err
}

// Wait returns when all messages are through, one has failed, or the rank has waited that long. Time in which the
// process did not run does not count.
func (tr *Trial) Wait(ctx context.Context, patience time.Duration) Progress {
	const longestGap = 50 * time.Millisecond
	for {
		began, p := time.Now(), tr.progress()
		if len(p.Awaited) == 0 || p.Error != "" || patience <= 0 || ctx.Err() != nil {
			return p
		}
		time.Sleep(tickTime)
		patience -= min(time.Since(began), longestGap)
	}
}

func (tr *Trial) progress() (p Progress) {
	tr.t.mu.Lock()
	defer tr.t.mu.Unlock()
	for _, l := range tr.legs {
		switch {
		case l.err != nil:
			return Progress{Awaited: []int{l.peer}, Error: tr.t.blame(l.err, checkFabric).Error()}
		case !l.done:
			p.Awaited = append(p.Awaited, l.peer)
		case !l.sends:
			p.Received = true
		}
	}
	return p
}

// Close ends the trial. Call it once the peers have their verdicts too.
func (tr *Trial) Close() {
	close(tr.stop)
	<-tr.finished
	tr.free()
}

// free ignores errors, since a peer may have closed its end first.
func (tr *Trial) free() {
	tr.t.Run(func() {
		tr.t.mu.Lock()
		defer tr.t.mu.Unlock()
		for _, l := range tr.legs {
			if l.conn != nil {
				_ = l.conn.Close()
			}
			if l.listener != nil {
				_ = l.listener.Close()
			}
		}
	})
	_ = memory.Unmap(tr.mapped)
}

package adaptertest

import (
	"bytes"
	"slices"
	"sync"
	"testing"
	"time"
	"unsafe"

	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net/adapter"
)

const (
	patience  = time.Minute
	anyLength = -1
)

// rig is two networks. Its methods end the test on an error, and close what they make when the test is over.
type rig struct {
	*testing.T
	from, to end
	mapped   [][]byte
	// broken says that the test has wronged a connection, so Check and Close may report that.
	broken bool
}

type end struct {
	network adapter.Network
	adapter int
}

type connection struct {
	sender         adapter.Sender
	receiver       adapter.Receiver
	closeReceiver  func() error
	source, target buffer
}

type buffer struct {
	bytes  []byte
	region adapter.Region
}

func (b buffer) at(offset int) uintptr {
	return uintptr(unsafe.Pointer(unsafe.SliceData(b.bytes))) + uintptr(offset)
}

func newRig(t *testing.T, subject Subject) *rig {
	r := &rig{T: t}
	t.Cleanup(func() {
		for _, mapped := range r.mapped {
			r.must(memory.Unmap(mapped))
		}
	})
	open := func(index int) end {
		network := subject.Open(t)
		r.finally(network.Close)
		if index >= len(network.Adapters()) {
			t.Fatalf("the test needs adapter %d, and there are only %v", index, network.Adapters())
		}
		return end{network, index}
	}
	r.from, r.to = open(subject.From), open(subject.To)
	return r
}

func (r *rig) must(err error) {
	if err != nil {
		r.Helper()
		r.Fatal(err)
	}
}

func (r *rig) finally(release func() error) {
	r.Cleanup(func() {
		if err := release(); err != nil && !r.broken {
			r.Error(err)
		}
	})
}

func pause() { time.Sleep(50 * time.Microsecond) }

func (r *rig) eventually(what string, condition func() bool) {
	for start, tries := time.Now(), 0; !condition(); tries++ {
		if time.Since(start) > patience {
			r.Fatal("timed out waiting until " + what)
		}
		if tries > 20 {
			pause()
		}
	}
}

// connect gives each end a buffer. The source has a pattern, and the target zeros.
func (r *rig) connect(from, to end, bytes int) *connection {
	listener, handle, err := to.network.Listen(to.adapter)
	r.must(err)
	c := new(connection)
	r.eventually("the connection is made", func() bool {
		if c.sender == nil {
			c.sender, err = from.network.Connect(from.adapter, &handle)
			r.must(err)
		}
		if c.receiver == nil {
			c.receiver, err = listener.Accept()
			r.must(err)
		}
		return c.sender != nil && c.receiver != nil
	})
	r.must(listener.Close())
	c.closeReceiver = sync.OnceValue(c.receiver.Close)
	r.finally(c.closeReceiver)
	r.finally(c.sender.Close)
	r.finally(from.network.Check)
	r.finally(to.network.Check)
	c.source, c.target = r.register(c.sender, bytes), r.register(c.receiver, bytes)
	fill(c.source.bytes, 0)
	return c
}

func (r *rig) register(conn adapter.Conn, bytes int) (b buffer) {
	var err error
	b.bytes, err = memory.MapPrivate(bytes)
	r.must(err)
	r.mapped = append(r.mapped, b.bytes)
	b.region, err = conn.Register(adapter.Memory{Address: b.at(0), Bytes: bytes})
	r.must(err)
	return b
}

func (r *rig) send(c *connection, offset, bytes int) (request adapter.Request) {
	r.eventually("a send is taken", func() bool {
		var err error
		request, err = c.sender.Send(c.source.region, c.source.at(offset), bytes)
		r.must(err)
		return request != 0
	})
	return request
}

func (r *rig) receive(c *connection, offset, bytes int) (request adapter.Request) {
	r.eventually("a receive is taken", func() bool {
		var err error
		request, err = c.receiver.Receive(c.target.region, c.target.at(offset), bytes)
		r.must(err)
		return request != 0
	})
	return request
}

// test clears a request that is complete, and takes a cleared one as such.
func (r *rig) test(conn adapter.Conn, request *adapter.Request, length int) bool {
	if *request == 0 {
		return true
	}
	done, got, err := conn.Test(*request)
	r.must(err)
	if !done {
		return false
	}
	if length != anyLength && got != length {
		r.Fatalf("Test gives %d bytes for a message of %d", got, length)
	}
	*request = 0
	return true
}

func (r *rig) complete(c *connection, send, receive adapter.Request, length int) {
	r.eventually("a message has arrived", func() bool {
		sent, received := r.test(c.sender, &send, length), r.test(c.receiver, &receive, length)
		return sent && received
	})
}

func (r *rig) move(c *connection, offset, length, room int) {
	receive := r.receive(c, offset, room)
	r.complete(c, r.send(c, offset, length), receive, length)
}

func (r *rig) expectSame(c *connection, offset, length int) {
	r.Helper()
	if !bytes.Equal(c.target.bytes[offset:][:length], c.source.bytes[offset:][:length]) {
		r.Fatalf("the %d bytes at offset %d differ from those that were sent", length, offset)
	}
}

// fill writes no zero, and nothing that repeats at a power of two.
func fill(bytes []byte, seed int) {
	for i := range bytes {
		bytes[i] = byte(1 + (i+7*seed)%251)
	}
}

func isZero(bytes []byte) bool {
	return !slices.ContainsFunc(bytes, func(b byte) bool { return b != 0 })
}

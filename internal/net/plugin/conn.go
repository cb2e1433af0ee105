package plugin

import (
	"errors"
	"fmt"
	"slices"

	"github.com/shoal/shoal/internal/net/adapter"
)

// Messages match in order, so one tag serves for all. No request has a profiler's handle.
const tag, unprofiled = 0, 0

// conn is either end of a connection.
type conn struct {
	object
	regions []uintptr
	// posted is a ring of the sends or receives under way. Flushes are not in it.
	posted      [adapter.MaxRequests]posting
	first, next uint
}

type posting struct {
	request adapter.Request
	bytes   int
}

func (c *conn) Register(m adapter.Memory) (adapter.Region, error) {
	n, kind := c.network, uintptr(pointerHost)
	if m.OnDevice {
		kind = pointerDevice
	}
	var r result
	name := "regMr"
	switch {
	case m.DmaBuf == nil:
		r = n.call(n.regMr, c.comm, m.Address, uintptr(m.Bytes), kind, n.frame.Out(0))
	case n.adapters[c.adapter].DmaBuf:
		name = "regMrDmaBuf"
		r = n.call(n.regMrDmaBuf, c.comm, m.Address, uintptr(m.Bytes), kind, uintptr(m.DmaBuf.Offset), uintptr(m.DmaBuf.FD), n.frame.Out(0))
	default:
		return 0, c.blame(errors.New("it takes no dma-buf"), adviceDeviceMemory)
	}
	if r != success {
		advice := adviceHostMemory
		if m.OnDevice {
			advice = adviceDeviceMemory
		}
		return 0, c.blame(fmt.Errorf("registering %d bytes: %w", m.Bytes, recentError(name, r)), advice)
	}
	c.regions = append(c.regions, n.frame.Word(0))
	return adapter.Region(n.frame.Word(0)), nil
}

func (c *conn) Deregister(region adapter.Region) error {
	if i := slices.Index(c.regions, uintptr(region)); i >= 0 { // a plugin may give equal handles
		c.regions = slices.Delete(c.regions, i, i+1)
	}
	return c.failure("deregMr", c.network.call(c.network.deregMr, c.comm, uintptr(region)))
}

// admits reports whether the connection has room for a request.
func (c *conn) admits(bytes int) (bool, error) {
	if limit := c.network.maxBytes[c.adapter]; bytes > limit {
		return false, c.blame(fmt.Errorf("a message has %d bytes, and the limit is %d", bytes, limit), adviceOtherNetwork)
	}
	return c.next-c.first < adapter.MaxRequests, nil
}

// note takes the outcome of isend or irecv, which have left their request in the frame's first word.
func (c *conn) note(name string, r result, bytes int) (adapter.Request, error) {
	request := adapter.Request(c.network.frame.Word(0))
	if r != success || request == 0 {
		return 0, c.failure(name, r)
	}
	c.posted[c.next%adapter.MaxRequests] = posting{request, bytes}
	c.next++
	return request, nil
}

// poll returns the posting of a request that is done, which is empty for a flush, and the length that the plugin gives.
func (c *conn) poll(request adapter.Request) (done bool, p posting, bytes int, err error) {
	n := c.network
	r := n.call(n.test, uintptr(request), n.frame.Out(0), n.frame.Out(1))
	if r != success || int32(n.frame.Word(0)) == 0 {
		return false, p, 0, c.failure("test", r)
	}
	if oldest := c.posted[c.first%adapter.MaxRequests]; c.first != c.next && oldest.request == request {
		p = oldest
		c.first++
	}
	return true, p, int(int32(n.frame.Word(1))), nil
}

// closeWith may abandon requests, which NCCL does only when it aborts. Shoal keeps receives posted, so it always does.
// aws-ofi-nccl then shuts the endpoint that all of the network's connections share, and later errors are no news.
func (c *conn) closeWith(name string, function uintptr) error {
	n := c.network
	n.abandoned = n.abandoned || c.first != c.next
	if err := c.release(name, function); !n.abandoned {
		return err
	}
	return nil
}

func (c *conn) release(name string, function uintptr) (err error) {
	for _, region := range c.regions {
		err = errors.Join(err, c.failure("deregMr", c.network.call(c.network.deregMr, c.comm, region)))
	}
	c.regions = nil
	return errors.Join(err, c.close(name, function))
}

type sender struct{ conn }

func (s *sender) Send(region adapter.Region, address uintptr, bytes int) (adapter.Request, error) {
	if admitted, err := s.admits(bytes); !admitted {
		return 0, err
	}
	n := s.network
	if n.version < withProfiler {
		return s.note("isend", n.call(n.isend, s.comm, address, uintptr(bytes), tag, uintptr(region), n.frame.Out(0)), bytes)
	}
	return s.note("isend", n.call(n.isend, s.comm, address, uintptr(bytes), tag, uintptr(region), unprofiled, n.frame.Out(0)), bytes)
}

// Test returns the length that was posted, since plugins need not report the length of a send.
func (s *sender) Test(request adapter.Request) (done bool, bytes int, err error) {
	done, p, _, err := s.poll(request)
	return done, p.bytes, err
}

func (s *sender) Close() error { return s.closeWith("closeSend", s.network.closeSend) }

type receiver struct{ conn }

// Receive passes arrays of one. An int and a size_t start alike, as every supported machine is little-endian.
func (r *receiver) Receive(region adapter.Region, address uintptr, bytes int) (adapter.Request, error) {
	if admitted, err := r.admits(bytes); !admitted {
		return 0, err
	}
	n, f := r.network, r.network.frame
	data, sizes, tags, regions := f.In(1, address), f.In(2, uintptr(bytes)), f.In(3, tag), f.In(4, uintptr(region))
	// The request starts as null: a 1 there would let the plugin skip the completion.
	if n.version < withProfiler {
		return r.note("irecv", n.call(n.irecv, r.comm, 1, data, sizes, tags, regions, f.Out(0)), bytes)
	}
	return r.note("irecv", n.call(n.irecv, r.comm, 1, data, sizes, tags, regions, f.In(5, unprofiled), f.Out(0)), bytes)
}

func (r *receiver) Test(request adapter.Request) (done bool, bytes int, err error) {
	done, p, bytes, err := r.poll(request)
	switch n := r.network; {
	case p.request == 0:
		return done, 0, err
	case bytes < 0 || bytes > p.bytes:
		return false, 0, r.blame(fmt.Errorf("it reports %d bytes for a receive of %d", bytes, p.bytes), adviceOtherNetwork)
	case n.irecvConsumed != 0: // the data is in Shoal's memory, so the plugin need keep nothing
		err = r.failure("irecvConsumed", n.call(n.irecvConsumed, r.comm, 1, uintptr(request)))
	}
	return err == nil, bytes, err
}

func (r *receiver) Flush(region adapter.Region, address uintptr, bytes int) (adapter.Request, error) {
	n, f := r.network, r.network.frame
	if bytes == 0 || n.iflush == 0 {
		return 0, nil
	}
	outcome := n.call(n.iflush, r.comm, 1, f.In(1, address), f.In(2, uintptr(bytes)), f.In(3, uintptr(region)), f.Out(0))
	if outcome != success {
		return 0, r.failure("iflush", outcome)
	}
	return adapter.Request(f.Word(0)), nil
}

func (r *receiver) Close() error { return r.closeWith("closeRecv", r.network.closeRecv) }

package emulator

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/shoal/shoal/internal/device/driver"
)

// node is captured work. Its tickets count the capture's nodes from one; zero is the graph's start.
type node struct {
	work     work
	argument []byte
	after    [2]ticket
}

type capture struct {
	id      uint64
	streams []*stream // the first began it
	nodes   []node
	ended   bool
	spoiled error
}

type graph struct {
	nodes      []node
	tickets    []ticket // of the latest replay: the start, then the nodes
	lastReplay ticket
}

// spoil refuses a call and, as CUDA does, makes the whole capture fail.
func (c *capture) spoil(reason string) error {
	err := fmt.Errorf("not allowed in a graph capture: %s", reason)
	c.spoiled = cmp.Or(c.spoiled, err)
	return err
}

func (c *capture) join(s *stream) error {
	switch {
	case c.ended:
		return errors.New("a stream followed an event of a capture that has ended")
	case s == s.device.defaultStream:
		return c.spoil("the default stream was captured")
	}
	s.capture, s.capturedTail = c, 0
	c.streams = append(c.streams, s)
	return nil
}

func (c *capture) add(s *stream, w work, argument []byte, also ticket) error {
	if c.spoiled != nil {
		return c.spoiled
	}
	c.nodes = append(c.nodes, node{work: w, argument: bytes.Clone(argument), after: [2]ticket{s.capturedTail, also}})
	s.capturedTail = ticket(len(c.nodes))
	return nil
}

func (c *capture) end() error {
	c.ended = true
	for _, s := range c.streams {
		s.capture = nil
	}
	joined := make([]bool, len(c.nodes)+1)
	joined[c.streams[0].capturedTail] = true
	for i, n := range slices.Backward(c.nodes) {
		if joined[i+1] {
			joined[n.after[0]], joined[n.after[1]] = true, true
		} else if !n.work.isMarker() {
			return c.spoil("a forked stream's work was not joined to the stream that began the capture")
		}
	}
	return c.spoiled
}

func (d *device) CaptureID(handle driver.Stream) (id uint64, err error) {
	err = d.onStream(handle, func(s *stream) error {
		if s.capture == nil {
			return nil
		}
		id = s.capture.id
		return s.capture.spoiled
	})
	return id, err
}

func (d *device) Capture(origin driver.Stream, queue func() error) (handle driver.Graph, err error) {
	c := new(capture)
	err = d.onStream(origin, func(s *stream) error {
		if s.capture != nil {
			return errors.New("the stream is being captured already")
		}
		c.id = uint64(d.emulator.newHandle())
		return c.join(s)
	})
	if err != nil {
		return 0, err
	}
	queueErr := queue()
	err = d.emulator.locked(func() error {
		if err := cmp.Or(queueErr, c.end()); err != nil {
			return err
		}
		handle = driver.Graph(c.id)
		d.graphs[handle] = &graph{nodes: c.nodes}
		return nil
	})
	return handle, err
}

func (d *device) Replay(handle driver.Graph, on driver.Stream) error {
	return d.onStream(on, func(s *stream) error {
		g := d.graphs[handle]
		switch {
		case g == nil:
			return d.unknownGraph(handle)
		case s.capture != nil:
			return s.capture.spoil("a graph was replayed")
		}
		// Replays of one graph never overlap.
		if err := s.enqueue(work{}, nil, g.lastReplay); err != nil {
			return err
		}
		m := d.emulator.machine
		g.tickets = append(g.tickets[:0], s.tail)
		for _, n := range g.nodes {
			d.after = append(d.after[:0], g.tickets[n.after[0]], g.tickets[n.after[1]])
			g.tickets = append(g.tickets, m.submit(n.work, n.argument, d.after))
		}
		s.tail = m.submit(work{}, nil, g.tickets)
		g.lastReplay = s.tail
		return nil
	})
}

func (d *device) DestroyGraph(handle driver.Graph) error {
	return d.emulator.locked(func() error {
		if d.graphs[handle] == nil {
			return d.unknownGraph(handle)
		}
		delete(d.graphs, handle)
		return nil
	})
}

func (d *device) unknownGraph(handle driver.Graph) error {
	return fmt.Errorf("%#x is no graph of device %d", handle, d.ordinal)
}

package emulator

import (
	"errors"
	"fmt"

	"github.com/shoal/shoal/internal/device/driver"
)

type stream struct {
	device      *device
	independent bool
	destroyed   bool
	tail        ticket
	// While the stream is captured, its work goes to capture, after capturedTail.
	capture      *capture
	capturedTail ticket
}

// event holds its latest record: a ticket of the machine, or of the capture if that is set.
type event struct {
	device  *device
	timed   bool
	record  ticket
	capture *capture
}

func (d *device) onStream(handle driver.Stream, call func(*stream) error) error {
	return d.emulator.locked(func() error {
		if handle == 0 {
			return call(d.defaultStream)
		}
		s := d.emulator.streams[handle]
		if s == nil || s.device != d {
			return fmt.Errorf("%#x is no stream of device %d", handle, d.ordinal)
		}
		return call(s)
	})
}

// enqueue puts work after the stream's earlier work, and after one more ticket.
func (s *stream) enqueue(w work, argument []byte, also ticket) error {
	d := s.device
	w.device = uintptr(d.ordinal)
	if s.capture != nil {
		return s.capture.add(s, w, argument, also)
	}
	d.after = append(d.after[:0], s.tail, also)
	switch {
	case s == d.defaultStream:
		for other := range d.streams {
			if other.independent {
				continue
			}
			if other.capture != nil {
				return other.capture.spoil("the default stream was used while a stream ordered with it was captured")
			}
			d.after = append(d.after, other.tail)
		}
	case !s.independent:
		d.after = append(d.after, d.defaultStream.tail)
	}
	s.tail = d.emulator.machine.submit(w, argument, d.after)
	return nil
}

func (s *stream) drain() error {
	if s.capture != nil {
		return s.capture.spoil("the host waited for a captured stream")
	}
	if err := s.enqueue(work{}, nil, 0); err != nil {
		return err
	}
	return s.device.emulator.await(s.tail)
}

func (d *device) drain() error {
	d.after = d.after[:0]
	for s := range d.streams {
		d.after = append(d.after, s.tail)
	}
	return d.emulator.await(d.emulator.machine.submit(work{}, nil, d.after))
}

func (d *device) NewStream(independent bool) (handle driver.Stream, err error) {
	err = d.emulator.locked(func() error {
		s := &stream{device: d, independent: independent}
		handle = d.emulator.newHandle()
		d.emulator.streams[handle], d.streams[s] = s, struct{}{}
		return nil
	})
	return handle, err
}

func (d *device) DestroyStream(handle driver.Stream) error {
	return d.onStream(handle, func(s *stream) error {
		switch {
		case s == d.defaultStream:
			return errors.New("the default stream cannot be destroyed")
		case s.capture != nil:
			return s.capture.spoil("a captured stream was destroyed")
		}
		s.destroyed = true
		delete(d.emulator.streams, handle)
		for other := range d.streams {
			if other.destroyed && d.emulator.machine.done(other.tail) {
				delete(d.streams, other)
			}
		}
		return nil
	})
}

func (d *device) Synchronize(handle driver.Stream) error { return d.onStream(handle, (*stream).drain) }

func (d *device) NewEvent(timed bool) (handle driver.Event, err error) {
	err = d.emulator.locked(func() error {
		handle = driver.Event(d.emulator.newHandle())
		d.emulator.events[handle] = &event{device: d, timed: timed}
		return nil
	})
	return handle, err
}

func (e *Emulator) event(handle driver.Event) (*event, error) {
	if found := e.events[handle]; found != nil {
		return found, nil
	}
	return nil, fmt.Errorf("%#x is no event", handle)
}

func (d *device) DestroyEvent(handle driver.Event) error {
	return d.emulator.locked(func() error {
		_, err := d.emulator.event(handle)
		delete(d.emulator.events, handle)
		return err
	})
}

func (d *device) Record(handle driver.Event, on driver.Stream) error {
	return d.onStream(on, func(s *stream) error {
		e, err := d.emulator.event(handle)
		if err != nil {
			return err
		}
		if e.device != d {
			return errors.New("an event cannot be recorded on another device's stream")
		}
		var marker work
		if e.timed && s.capture == nil {
			marker.timer = uintptr(handle)
		}
		if err := s.enqueue(marker, nil, 0); err != nil {
			return err
		}
		if e.record, e.capture = s.tail, s.capture; s.capture != nil {
			e.record = s.capturedTail
		}
		return nil
	})
}

func (d *device) Follow(follower driver.Stream, handle driver.Event) error {
	return d.onStream(follower, func(s *stream) error {
		e, err := d.emulator.event(handle)
		if err != nil {
			return err
		}
		if e.record != 0 && e.capture != s.capture {
			if s.capture != nil {
				return s.capture.spoil("a captured stream followed an event from outside its capture")
			}
			if err := e.capture.join(s); err != nil {
				return err
			}
		}
		return s.enqueue(work{}, nil, e.record)
	})
}

func (e *Emulator) reached(handle driver.Event) (bool, error) {
	found, err := e.event(handle)
	if err != nil {
		return false, err
	}
	if found.capture != nil {
		return false, found.capture.spoil("an event that was last recorded in a capture was queried")
	}
	return e.machine.done(found.record), nil
}

func (d *device) Done(handle driver.Event) (done bool, err error) {
	err = d.emulator.locked(func() (err error) {
		done, err = d.emulator.reached(handle)
		return err
	})
	return done, err
}

func (d *device) Microseconds(from, to driver.Event) (microseconds float64, err error) {
	e := d.emulator
	err = e.locked(func() error {
		for _, handle := range []driver.Event{from, to} {
			done, err := e.reached(handle)
			if err != nil {
				return err
			}
			if found := e.events[handle]; !done || !found.timed || found.record == 0 {
				return errors.New("only timed events that were recorded and reached have a time")
			}
		}
		microseconds = float64(e.machine.nanoseconds(uintptr(to))-e.machine.nanoseconds(uintptr(from))) / 1000
		return nil
	})
	return microseconds, err
}

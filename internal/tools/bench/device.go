package bench

import (
	"time"

	"github.com/shoal/shoal"
)

// Device is where a benchmark's buffers live and its calls are timed. Its buffers hold bytes.
type Device interface {
	// Alloc returns ordinary memory, of which no library knows.
	Alloc(bytes int) (shoal.Buffer, error)
	// Fill repeats the tile over the buffer.
	Fill(buffer shoal.Buffer, tile []byte) error
	// Read shows the whole buffer in order, in slices that start at multiples of unit bytes.
	Read(buffer shoal.Buffer, unit int, visit func(slice []byte)) error
	// Time returns the microseconds taken by what work starts and wait sees to its end.
	Time(work, wait func() error) (float64, error)
}

// Host is the Device of ordinary slices and the wall clock.
type Host struct{}

// Alloc implements Device.
func (Host) Alloc(bytes int) (shoal.Buffer, error) {
	aligned := make([]uint64, (bytes+7)/8)
	return shoal.Slice(aligned).As(shoal.Uint8).Sub(0, bytes), nil
}

// Fill implements Device.
func (Host) Fill(buffer shoal.Buffer, tile []byte) error {
	rest, err := shoal.Elements[byte](buffer)
	for len(rest) > 0 {
		rest = rest[copy(rest, tile):]
	}
	return err
}

// Read implements Device.
func (Host) Read(buffer shoal.Buffer, _ int, visit func([]byte)) error {
	all, err := shoal.Elements[byte](buffer)
	visit(all)
	return err
}

// Time implements Device.
func (Host) Time(work, wait func() error) (float64, error) {
	began := time.Now()
	err := work()
	if err == nil {
		err = wait()
	}
	return float64(time.Since(began)) / float64(time.Microsecond), err
}

// Command windows times a message that two ranks pass to and fro: as a put with a signal, and as a send. Start it with
// shoal run -n 2. The program in mpi/ does the same with MPI_Put.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"slices"
	"time"

	"github.com/spf13/pflag"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/device"
	"github.com/shoal/shoal/internal/device/driver"
)

var (
	sizes  = pflag.IntSlice("sizes", []int{8, 1 << 10, 64 << 10, 1 << 20, 16 << 20}, "lengths of the message, in bytes")
	rounds = pflag.Int("rounds", 9, "batches for each contender, of which the median counts")
	onGPU  = pflag.Bool("gpu", false, "use the first GPU's memory, and the default stream")
)

const (
	// A batch has about batchBytes in each direction, in at most mostTrips.
	batchBytes, mostTrips = 32 << 20, 500
	stamp                 = 0x5a
)

// contender passes on the message that it has received, so the data is never in the sender's cache beforehand.
type contender struct {
	name          string
	memory        shoal.Buffer
	send, receive func(message shoal.Buffer) error
}

type rank struct {
	*shoal.Comm
	ctx     context.Context
	gpu     driver.Device // nil on the host
	options []shoal.Option
}

func main() {
	pflag.Parse()
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() (err error) {
	if *rounds < 1 || len(*sizes) == 0 || slices.Min(*sizes) < 1 {
		return errors.New("give positive numbers in --rounds and --sizes")
	}
	r := &rank{ctx: context.Background()}
	var options []shoal.CommOption
	if *onGPU {
		d, err := device.OpenDriver()
		if err != nil {
			return err
		}
		if r.gpu, err = d.Open(0); err != nil {
			return err
		}
		options, r.options = append(options, shoal.OnGPU(0)), append(r.options, shoal.OnStream(0))
	}
	if r.Comm, err = shoal.Init(r.ctx, options...); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.Close()) }()
	if r.Size() != 2 {
		return errors.New("this needs two ranks: start it with shoal run -n 2")
	}
	all, err := r.contenders(slices.Max(*sizes))
	for i := 0; i < len(*sizes) && err == nil; i++ {
		err = r.compare(all, (*sizes)[i])
	}
	return err
}

func (r *rank) contenders(bytes int) ([]contender, error) {
	allocated, err := r.Alloc(r.ctx, shoal.Uint8, bytes)
	if err != nil {
		return nil, err
	}
	peer := 1 - r.Rank()
	all := []contender{{name: "send", memory: allocated}, {name: "put, Alloc", memory: allocated}}
	if r.gpu == nil {
		all[0].memory = shoal.Slice(make([]uint8, bytes))
		all = append(all, contender{name: "put, own memory", memory: shoal.Slice(make([]uint8, bytes))})
	}
	all[0].send = func(message shoal.Buffer) error { return r.Send(r.ctx, message, peer, r.options...) }
	all[0].receive = func(message shoal.Buffer) error { return r.Recv(r.ctx, message, peer, r.options...) }
	expected := []shoal.Expected{{Peer: peer, Count: 1}}
	for i := 1; i < len(all); i++ {
		window, err := r.OpenWindow(r.ctx, all[i].memory)
		if err != nil {
			return nil, err
		}
		all[i].send = func(message shoal.Buffer) error {
			return window.PutSignal(r.ctx, message, peer, 0, shoal.Signal{}, r.options...)
		}
		all[i].receive = func(shoal.Buffer) error { return r.WaitSignal(r.ctx, expected, r.options...) }
	}
	return all, nil
}

// compare lets the contenders take turns, after a round that does not count.
func (r *rank) compare(all []contender, bytes int) error {
	samples := make([][]float64, len(all))
	for range *rounds + 1 {
		for i, c := range all {
			microseconds, err := r.batch(c, c.memory.Sub(0, bytes))
			if err != nil {
				return err
			}
			samples[i] = append(samples[i], microseconds)
		}
	}
	if r.Rank() == 0 {
		fmt.Printf("%9d bytes", bytes)
		for i, c := range all {
			fmt.Printf(" | %s %9.2f us", c.name, slices.Sorted(slices.Values(samples[i][1:]))[*rounds/2])
		}
		fmt.Println()
	}
	return nil
}

// batch returns the time of one way. Only rank 0 starts with the data, and both must end with it.
func (r *rank) batch(c contender, message shoal.Buffer) (microseconds float64, err error) {
	data := slices.Repeat([]uint8{stamp * uint8(1-r.Rank())}, message.Len())
	if err := cmp.Or(r.exchange(message, data, true), r.Barrier(r.ctx)); err != nil {
		return 0, err
	}
	first, second := c.send, c.receive
	if r.Rank() == 1 {
		first, second = second, first
	}
	trips, start := min(max(batchBytes/message.Len(), 2), mostTrips), time.Now()
	for i := 0; i < trips && err == nil; i++ {
		err = cmp.Or(first(message), second(message))
	}
	if r.gpu != nil && err == nil {
		err = r.gpu.Synchronize(0)
	}
	elapsed := time.Since(start)
	if err = cmp.Or(err, r.exchange(message, data, false)); err == nil && slices.ContainsFunc(data, func(b uint8) bool { return b != stamp }) {
		err = fmt.Errorf("%s delivered wrong data", c.name)
	}
	return elapsed.Seconds() * 1e6 / float64(2*trips), cmp.Or(err, r.Barrier(r.ctx))
}

// exchange writes a message, or reads it.
func (r *rank) exchange(message shoal.Buffer, data []uint8, writes bool) error {
	if r.gpu != nil && writes {
		return r.gpu.Upload(message.Pointer(), data, 0)
	} else if r.gpu != nil {
		return r.gpu.Download(data, message.Pointer(), 0)
	}
	elements, err := shoal.Elements[uint8](message)
	if writes {
		copy(elements, data)
	} else {
		copy(data, elements)
	}
	return err
}

package bench

import (
	"context"
	"errors"
	"slices"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
)

// Buffers are the two arguments of one call, as bytes.
type Buffers struct{ Dst, Src shoal.Buffer }

// Library is one rank's communicator in Shoal or in a peer.
type Library interface {
	// Bind returns a function that starts the workload on each pair of buffers, as one group.
	Bind(ctx context.Context, w Workload, group []Buffers) func() error
	// Wait returns once all calls are complete.
	Wait(ctx context.Context) error
}

// Shoal is the Library of a Shoal communicator.
type Shoal struct {
	Comm    *shoal.Comm
	GPU     *GPU // nil on the host
	Options []shoal.Option
}

// Pin returns the options that ask for an algorithm and a protocol; none for those left open.
func Pin(algorithm plan.Algorithm, protocol plan.Protocol) (options []shoal.Option) {
	if algorithm != plan.AnyAlgorithm {
		options = append(options, shoal.WithAlgorithm(shoal.Algorithm(algorithm)))
	}
	if protocol != plan.AnyProtocol {
		options = append(options, shoal.WithProtocol(shoal.Protocol(protocol)))
	}
	return options
}

// Explained returns the library with calls that report how they run.
func (s Shoal) Explained(choice *shoal.Choice) Shoal {
	s.Options = append(slices.Clip(s.Options), shoal.Explain(choice))
	return s
}

// Wait implements Library.
func (s Shoal) Wait(ctx context.Context) error {
	if s.GPU == nil {
		return nil
	}
	return s.Comm.Wait(ctx, s.GPU.Stream)
}

// Bind implements Library.
func (s Shoal) Bind(ctx context.Context, w Workload, group []Buffers) func() error {
	options := slices.Clone(s.Options)
	if s.GPU != nil {
		options = append(options, shoal.OnStream(s.GPU.Stream))
	}
	if len(group) == 1 && w.Collective != SendRecv {
		return s.bindOne(ctx, w, group[0], options)
	}
	var together shoal.Group
	options = append(options, shoal.InGroup(&together))
	var steps []func() error
	for _, buffers := range group {
		steps = append(steps, s.bindOne(ctx, w, buffers, options))
	}
	return Sequence(append(steps, func() error { return together.Run(ctx) })...)
}

func (s Shoal) bindOne(ctx context.Context, w Workload, buffers Buffers, options []shoal.Option) func() error {
	comm, op, root := s.Comm, shoal.Op(w.Op), w.Root
	dst, src := buffers.Dst.As(shoal.Type(w.Type)), buffers.Src.As(shoal.Type(w.Type))
	switch w.Collective {
	case plan.AllReduce:
		return func() error { return comm.AllReduce(ctx, dst, src, op, options...) }
	case plan.AllGather:
		return func() error { return comm.AllGather(ctx, dst, src, options...) }
	case plan.ReduceScatter:
		return func() error { return comm.ReduceScatter(ctx, dst, src, op, options...) }
	case plan.Broadcast:
		return func() error { return comm.Broadcast(ctx, dst, src, root, options...) }
	case plan.Reduce:
		return func() error { return comm.Reduce(ctx, dst, src, op, root, options...) }
	case plan.AllToAll:
		return func() error { return comm.AllToAll(ctx, dst, src, options...) }
	case plan.Gather:
		return func() error { return comm.Gather(ctx, dst, src, root, options...) }
	case plan.Scatter:
		return func() error { return comm.Scatter(ctx, dst, src, root, options...) }
	default:
		to, from := w.Neighbours(comm.Rank())
		return func() error {
			return errors.Join(comm.Send(ctx, src, to, options...), comm.Recv(ctx, dst, from, options...))
		}
	}
}

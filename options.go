package shoal

import (
	"context"

	"github.com/shoal/shoal/internal/comm"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan"
)

// Option adjusts one call. The zero Option does nothing.
type Option struct {
	kind   optionKind
	number uintptr
	factor comm.Buffer
	target any
}

type optionKind uint8

const (
	streamOption optionKind = iota + 1
	algorithmOption
	protocolOption
	compressionOption
	factorOption
	targetOption
)

// OnStream puts a call on GPU buffers on a stream of the communicator's GPU; 0 is the default stream.
// The call returns once it is queued, and may be captured in a graph. A later failure is reported by
// [Comm.Wait], [Comm.Err] and the next call.
//
// Without it, a call on GPU buffers follows the default stream, unless another rank in this process
// has the same GPU, and returns when it is complete.
func OnStream(stream uintptr) Option { return Option{kind: streamOption, number: stream} }

// WithAlgorithm forces an algorithm, whatever the settings say. Every rank must pass the same. If the collective does not
// have that algorithm, the call uses DDAFlat.
func WithAlgorithm(a Algorithm) Option { return Option{kind: algorithmOption, number: uintptr(a)} }

// WithProtocol forces a protocol, whatever the settings say. Every rank must pass the same. Where LL128 is not safe, the
// call uses Simple.
func WithProtocol(p Protocol) Option { return Option{kind: protocolOption, number: uintptr(p)} }

// PreMultiply makes a Sum multiply this rank's elements by a factor first. The factor is a single element of the call's
// type. Every rank must pass one, and they may differ. A factor in host memory is read during the call, and one on the GPU
// when the kernel runs.
func PreMultiply(factor Buffer) Option { return Option{kind: factorOption, factor: factor.core} }

// Choice is how a collective runs.
type Choice struct {
	Algorithm Algorithm
	Protocol  Protocol
	// Compression names the call's format, or is zero if the call is exact.
	Compression Compression
	// Kernel names the GPU's kernel, such as "two-shot". It is empty for a call on host memory, as is a collective's Transports.
	Kernel string
	// Transports names what carries this rank's data: "fabric", "pcie", "shared-host" or "network", joined by "+".
	// For a put or a signal it is "shared-host", "cross-memory", "peer-memory" or "network".
	Transports string
	// Network names this rank's network and adapter, such as "IB mlx5_0:1" or "Socket", followed by " GDRDMA" under
	// GPUDirect. It is empty if no peer is across a network.
	Network string
}

// Explain makes a call store its Choice.
func Explain(choice *Choice) Option { return Option{kind: targetOption, target: choice} }

// InGroup makes a call check its arguments and join a group, which runs it later under its own context.
func InGroup(group *Group) Option { return Option{kind: targetOption, target: group} }

// Async makes a call return once it has started. Leave its buffers alone, and its context alive, until
// the handle has been waited for.
func Async(handle *Handle) Option { return Option{kind: targetOption, target: handle} }

// targets is where a call's options want its results.
type targets struct {
	choice *Choice
	group  *Group
}

func gather(options []Option, out *comm.Options) (to targets, err error) {
	missing := false
	for i := range options {
		switch o := &options[i]; o.kind {
		case streamOption:
			out.Stream, out.HasStream = o.number, true
		case algorithmOption:
			out.Algorithm = plan.Algorithm(o.number)
		case protocolOption:
			out.Protocol = plan.Protocol(o.number)
		case compressionOption:
			out.Compression = config.CompressionMode(o.number)
		case factorOption:
			out.Factor, out.HasFactor = o.factor, true
		case targetOption:
			switch target := o.target.(type) {
			case *Choice:
				to.choice, out.Explain, missing = target, true, missing || target == nil
			case *Group:
				to.group, out.Group, missing = target, target.inner(), missing || target == nil
			case *Handle:
				out.Handle, missing = target.inner(), missing || target == nil
			}
		}
	}
	if missing {
		err = fault.Invalidf("Explain, InGroup or Async was given nil; pass the address of a variable")
	}
	return to, err
}

// doWith is do for a call that has options.
func (c *Comm) doWith(ctx context.Context, r *comm.Request, options []Option) error {
	return c.doUnder(ctx, r, options, new(comm.Options))
}

// doUnder adds the caller's options to those that the method itself has set.
func (c *Comm) doUnder(ctx context.Context, r *comm.Request, options []Option, o *comm.Options) error {
	to, err := gather(options, o)
	if err == nil {
		err = c.inner().Do(ctx, r, o)
	}
	return to.report(ctx, o, err)
}

// report stores a call's choice and returns its error, which its group keeps too.
func (to targets) report(ctx context.Context, o *comm.Options, err error) error {
	if chosen := o.Choice; chosen != (comm.Choice{}) {
		*to.choice = Choice{
			Algorithm(chosen.Algorithm), Protocol(chosen.Protocol), Compression(chosen.Compression), chosen.Kernel, chosen.Transports,
			chosen.Network,
		}
	}
	if err = publicUnder(ctx, err); to.group != nil && to.group.err == nil {
		to.group.err = err
	}
	return err
}

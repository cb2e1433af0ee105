package shoal

import (
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// Option adjusts one call. The zero Option does nothing.
type Option struct {
	kind   optionKind
	number uintptr
	factor Buffer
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

// WithAlgorithm overrides selection and the settings. Every rank must pass the same. An algorithm that
// the collective lacks gives way to DDAFlat.
func WithAlgorithm(a Algorithm) Option { return Option{kind: algorithmOption, number: uintptr(a)} }

// WithProtocol overrides selection and the settings. Every rank must pass the same. Where LL128 is not
// safe it gives way to Simple.
func WithProtocol(p Protocol) Option { return Option{kind: protocolOption, number: uintptr(p)} }

// PreMultiply makes a Sum multiply this rank's elements by a factor first. Every rank must pass one,
// though not the same: a single element of the call's type. One in host memory is read during the call,
// and one on the GPU when the kernel runs.
func PreMultiply(factor Buffer) Option { return Option{kind: factorOption, factor: factor} }

// Choice is how a collective runs.
type Choice struct {
	Algorithm Algorithm
	Protocol  Protocol
	// Compression is CompressFP8 or CompressInt8, or zero if the call is exact.
	Compression Compression
}

// Explain makes a call store its Choice.
func Explain(choice *Choice) Option { return Option{kind: targetOption, target: choice} }

// InGroup makes a call check its arguments and join a group, which runs it later under its own context.
func InGroup(group *Group) Option { return Option{kind: targetOption, target: group} }

// Async makes a call return once it has started. Leave its buffers alone, and its context alive, until
// the handle has been waited for.
func Async(handle *Handle) Option { return Option{kind: targetOption, target: handle} }

// settings is a call's options, gathered.
type settings struct {
	given       bool
	stream      uintptr
	hasStream   bool
	algorithm   uintptr
	protocol    uintptr
	compression Compression
	factor      Buffer
	hasFactor   bool
	choice      *Choice
	group       *Group
	handle      *Handle
	// missing says that one of the three pointers was given as nil.
	missing bool
}

func (s *settings) gather(options []Option) {
	s.given = true
	for i := range options {
		switch o := &options[i]; o.kind {
		case streamOption:
			s.stream, s.hasStream = o.number, true
		case algorithmOption:
			s.algorithm = o.number
		case protocolOption:
			s.protocol = o.number
		case compressionOption:
			s.compression = Compression(o.number)
		case factorOption:
			s.factor, s.hasFactor = o.factor, true
		case targetOption:
			switch target := o.target.(type) {
			case *Choice:
				s.choice, s.missing = target, s.missing || target == nil
			case *Group:
				s.group, s.missing = target, s.missing || target == nil
			case *Handle:
				s.handle, s.missing = target, s.missing || target == nil
			}
		}
	}
}

// apply checks the options against a call whose buffers are known to be good.
func (s *settings) apply(c *call.Call, onDevice bool) error {
	switch {
	case s.missing:
		return invalidf("Explain, InGroup or Async was given nil; pass the address of a variable")
	case s.group != nil && s.handle != nil:
		return invalidf("a call cannot be both InGroup and Async; pass the handle to the group's Start")
	case s.hasStream && !onDevice:
		return invalidf("OnStream is for buffers on a GPU; use Async for host memory")
	case s.algorithm >= uintptr(plan.NumAlgorithms) || s.protocol >= uintptr(plan.NumProtocols):
		return invalidf("unknown %v or %v; use this package's constants", Algorithm(s.algorithm), Protocol(s.protocol))
	}
	if err := s.compression.check(); err != nil {
		return err
	}
	if !c.IsTransfer() {
		c.Algorithm, c.Protocol = plan.Algorithm(s.algorithm), plan.Protocol(s.protocol)
	}
	if !s.hasFactor {
		return nil
	}
	switch factor := &s.factor; {
	case !c.Collective.Reduces() || c.Op != reduce.Sum:
		return invalidf("PreMultiply applies to reductions with Sum only")
	case factor.count != 1 || factor.kind != Type(c.Type):
		return invalidf("the factor is %d x %v; pass one %v", factor.count, factor.kind, c.Type)
	case factor.onDevice && !onDevice:
		return invalidf("the factor is on a GPU, but the buffers are not; put it in host memory")
	case factor.onDevice:
		c.DeviceScalar = factor.device
	default:
		copy(unsafe.Slice((*byte)(unsafe.Pointer(&c.Scalar)), 8), unsafe.Slice((*byte)(factor.host), factor.bytes()))
	}
	c.Form |= call.PreMultiplied
	return nil
}

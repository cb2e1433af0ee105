package comm

import (
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// Options adjusts one call. The zero value changes nothing.
type Options struct {
	Stream      uintptr
	HasStream   bool
	Algorithm   plan.Algorithm
	Protocol    plan.Protocol
	Compression config.CompressionMode
	CTAPolicy   CTAPolicy
	// Factor multiplies this rank's elements before a sum.
	Factor    Buffer
	HasFactor bool
	Epilogue  Epilogue
	// Group takes the call, to run it later. Handle takes it once it has started.
	Group  *Group
	Handle *Handle

	// Explain asks for Choice, which stays zero if the call is rejected.
	Explain bool
	Choice  Choice
}

// Choice is what selection made of a call.
type Choice struct {
	Algorithm plan.Algorithm
	Protocol  plan.Protocol
	// Compression is zero if the call is exact.
	Compression config.CompressionMode
	// These are empty for a call on the host.
	Kernel, Transports string
	// Network is empty unless some peer is across one.
	Network string
}

func (r *Rank) choiceOf(c *call.Call, onDevice bool) Choice {
	choice := Choice{Algorithm: c.Algorithm, Protocol: c.Protocol}
	if onDevice {
		choice.Kernel, choice.Transports = c.Kernel.String(), r.GPU.TransportsOf(c).String()
		if c.Epilogue != 0 && !r.GPU.FusesEpilogue(c) {
			choice.Kernel += "+epilogue"
		}
		if r.Connections.Proxy != nil {
			choice.Network = r.Connections.Proxy.Label()
		}
	} else if r.links.network != nil {
		choice.Network = r.links.network.String()
	}
	if c.Compressed() {
		choice.Compression = config.CompressionAs(c.Format())
	}
	return choice
}

// apply checks the options against a call whose buffers are known to be good.
func (o *Options) apply(c *call.Call, onDevice bool) error {
	switch {
	case o.Group != nil && o.Handle != nil:
		return fault.Invalidf("a call cannot be both InGroup and Async; pass the handle to the group's Start")
	case o.HasStream && !onDevice:
		return fault.Invalidf("OnStream is for buffers on a GPU; use Async for host memory")
	case o.Algorithm >= plan.NumAlgorithms || o.Protocol >= plan.NumProtocols:
		return fault.Invalidf("unknown %v or %v; use this package's constants", o.Algorithm, o.Protocol)
	}
	if err := checkCompression(o.Compression); err != nil {
		return err
	}
	if !c.IsTransfer() {
		c.Algorithm, c.Protocol = o.Algorithm, o.Protocol
	}
	if !o.HasFactor {
		return nil
	}
	switch factor := &o.Factor; {
	case !c.Collective.Reduces() || c.Op != reduce.Sum:
		return fault.Invalidf("PreMultiply applies to reductions with Sum only")
	case factor.Count != 1 || factor.Type != c.Type:
		return fault.Invalidf("the factor is %d x %v; pass one %v", factor.Count, factor.Type, c.Type)
	case factor.OnDevice && !onDevice:
		return fault.Invalidf("the factor is on a GPU, but the buffers are not; put it in host memory")
	case factor.OnDevice:
		c.DeviceScalar = factor.Device
	default:
		copy(unsafe.Slice((*byte)(unsafe.Pointer(&c.Scalar)), 8), unsafe.Slice((*byte)(factor.Host), factor.bytes()))
	}
	c.Form |= call.PreMultiplied
	return nil
}

func checkCompression(mode config.CompressionMode) error {
	if mode >= config.NumCompressionModes {
		return fault.Invalidf("unknown %v; use this package's constants", mode)
	}
	return nil
}

package shoal

import (
	"context"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/comm"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// ExpertConfig states the shapes of a mixture of experts. Every rank passes the same.
type ExpertConfig struct {
	// Experts counts those of all ranks, and is a multiple of their number. Rank r holds the r-th equal share.
	Experts int
	// TopK is how many experts a token names.
	TopK int
	// A token is Hidden elements of Type, which is BFloat16, Float16 or Float32. It fills a multiple of 16 bytes.
	Hidden int
	Type   Type
	// MaxTokens is the most tokens that a rank gives one call.
	MaxTokens int
	// MaxRows is the most rows that a rank's experts get from one call. Zero means the worst case, in which every token
	// names as many different experts of that rank as it can.
	MaxRows int
	// OnHost keeps the buffers in host memory although the communicator has a GPU.
	OnHost bool
}

// Experts sends tokens to the ranks that hold their experts, and brings the experts' outputs back. One serves every
// layer that has its shapes. Its calls are collectives, and take the options [OnStream], [Async] and [Explain]; the first
// two need a GPU. All their buffers are on the GPU if the communicator has one.
//
// An expert out of range, or more tokens or rows than there is room for, fails the communicator on every rank.
type Experts struct{ core *comm.Experts }

// Dispatched is the buffers that a dispatch fills.
type Dispatched struct {
	// Rows gets a copy of a token for each of this rank's experts that it names. They are in the order of the experts,
	// then of the tokens' ranks, then of the tokens. The rest of the buffer is left as it is. Its type is that of the
	// tokens, or else Float8E4M3 or Float8E4M3FNUZ.
	Rows Buffer
	// Scales is for rows of 8-bit floats: one Float32 for every 128 elements, by which their values are multiplied.
	Scales Buffer
	// Counts gets an Int32 for each of this rank's experts: how many of the rows are that expert's.
	Counts Buffer
	// Routing has [Experts.RoutingLen] elements of type Int32, and gets what a combine needs to find the way back.
	// Dispatches with different buffers for it may be outstanding together.
	Routing Buffer
}

// NewExperts prepares dispatch and combine. Every rank calls it. Its memory is held until Close, of it or of the
// communicator.
func (c *Comm) NewExperts(ctx context.Context, config ExpertConfig) (*Experts, error) {
	stated := call.ExpertConfig{
		Experts: config.Experts, TopK: config.TopK, Hidden: config.Hidden, Type: reduce.Type(config.Type),
		MaxTokens: config.MaxTokens, MaxRows: config.MaxRows,
	}
	core, err := c.inner().NewExperts(ctx, stated, c.inner().HasGPU() && !config.OnHost)
	if err != nil {
		return nil, publicUnder(ctx, err)
	}
	return &Experts{core}, nil
}

// MaxRows returns the most rows that a dispatch can give this rank.
func (x *Experts) MaxRows() int { return x.core.Set().MaxRows }

// RoutingLen returns the length of [Dispatched.Routing].
func (x *Experts) RoutingLen() int { return x.core.Set().RoutingLength }

// Dispatch sends each token to the experts that ids names for it: TopK elements of type Int32 or Int64, of which -1
// names none. A token crosses to a rank once, however many of its experts are there. Ranks may have different numbers
// of tokens, or none. On a GPU ids is read when the kernel runs, so each replay of a graph has its own routing.
func (x *Experts) Dispatch(ctx context.Context, dst Dispatched, tokens, ids Buffer, options ...Option) error {
	return x.do(ctx, &comm.ExpertRequest{
		Collective: plan.Dispatch, Tokens: tokens.core, IDs: ids.core,
		Rows: dst.Rows.core, Scales: dst.Scales.core, Counts: dst.Counts.core, Routing: dst.Routing.core,
	}, options)
}

// Combine returns the experts' outputs, which are in the places of the rows of a dispatch, to their tokens in dst. It
// multiplies each by its Float32 in weights, which is laid out as ids was, and adds them in that order, in float32.
// With the zero Buffer for weights it only adds, which is the gradient of Dispatch.
func (x *Experts) Combine(ctx context.Context, dst, outputs, weights, routing Buffer, options ...Option) error {
	return x.do(ctx, &comm.ExpertRequest{
		Collective: plan.Combine, Tokens: dst.core, Rows: outputs.core, Weights: weights.core, Routing: routing.core,
	}, options)
}

// CombineGradient takes the gradient of a Combine's dst, and its other arguments. It gives the gradients of the outputs
// and of the weights.
func (x *Experts) CombineGradient(ctx context.Context, ofOutputs, ofWeights, ofDst, outputs, weights, routing Buffer, options ...Option) error {
	return x.do(ctx, &comm.ExpertRequest{
		Collective: plan.CombineGradient, Rows: ofOutputs.core, WeightGradients: ofWeights.core, Tokens: ofDst.core,
		Outputs: outputs.core, Weights: weights.core, Routing: routing.core,
	}, options)
}

// Close frees the memory, after waiting for earlier calls. Every rank calls it. Graphs with its calls must not be
// running, or be replayed again.
func (x *Experts) Close(ctx context.Context) error { return publicUnder(ctx, x.inner().Close(ctx)) }

func (x *Experts) inner() *comm.Experts {
	if x == nil {
		return nil
	}
	return x.core
}

func (x *Experts) do(ctx context.Context, r *comm.ExpertRequest, options []Option) error {
	var o comm.Options
	to, err := gather(options, &o)
	if err == nil {
		err = x.inner().Do(ctx, r, &o)
	}
	return to.report(ctx, &o, err)
}

package shoal

import (
	"context"

	"github.com/shoal/shoal/internal/comm"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// RMSNorm describes what [Comm.AllReduceRMSNorm] does with its sums. All buffers are in the same kind of memory as the
// source, and all but the scales have its type.
type RMSNorm struct {
	// Residual is added to the sums, unless it is the zero Buffer. It must hold the same values on every rank.
	Residual Buffer
	// NewResidual takes the sums, the residual included.
	NewResidual Buffer
	// Weight has one element for each of a row's, and so gives the length of the rows.
	Weight  Buffer
	Epsilon float32
	// OffsetWeight multiplies by 1 + Weight, as Gemma's models do.
	OffsetWeight bool

	// For a destination of Float8E4M3 or Float8E4M3FNUZ, the normalised elements are divided by a scale. Either pass it in
	// Scale, as one Float32 that is read when the call runs, or have the call work out one for every Group elements and
	// write them to Scales.
	Scale, Scales Buffer
	// Group is a power of two from 8 to 128, or zero for one scale in each row.
	Group int
}

// AllReduceRMSNorm sums every rank's src, adds a residual, and writes the RMSNorm of each row to dst. On the GPUs of one
// host that is one kernel. The type is Float32, Float16 or BFloat16. Either of dst and NewResidual may be src or Residual.
//
// The terms are added in rank order, the residual last, and rounded once. A row's results have the same bits on every
// rank, on the host and on a GPU, and in a batch of any size.
func (c *Comm) AllReduceRMSNorm(ctx context.Context, dst, src Buffer, norm RMSNorm, options ...Option) error {
	r := comm.Request{Collective: plan.AllReduce, Dst: norm.NewResidual.core, Src: src.core}
	return c.doUnder(ctx, &r, options, &comm.Options{Epilogue: comm.Epilogue{
		Kind: comm.WithRMSNorm, OffsetWeight: norm.OffsetWeight, Epsilon: norm.Epsilon, Group: norm.Group,
		Addend: norm.Residual.core, Weight: norm.Weight.core, Out: dst.core, Scale: norm.Scale.core, Scales: norm.Scales.core,
	}})
}

// AllReduceWithBias is AllReduce, after which each rank combines the result with its own bias by the same operation;
// Avg adds it. The bias is as long as dst, and must not overlap it.
func (c *Comm) AllReduceWithBias(ctx context.Context, dst, src, bias Buffer, op Op, options ...Option) error {
	r := comm.Request{Collective: plan.AllReduce, Dst: dst.core, Src: src.core, Op: reduce.Op(op)}
	return c.doUnder(ctx, &r, options, &comm.Options{Epilogue: comm.Epilogue{Kind: comm.WithBias, Addend: bias.core}})
}

package comm

import (
	"math"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// EpilogueKind says what follows an all-reduce's sums.
type EpilogueKind uint8

// The kinds. Zero is none.
const (
	WithBias EpilogueKind = iota + 1
	WithRMSNorm
)

// Epilogue is as the user gave it, not yet checked. The request's destination takes the sums.
type Epilogue struct {
	Kind         EpilogueKind
	OffsetWeight bool
	Epsilon      float32
	// Group is the elements that share one of Scales, or zero for a whole row.
	Group int
	// Addend is the bias, or the residual if there is one. Out of 8-bit floats needs either Scale or Scales.
	Addend, Weight, Out, Scale, Scales Buffer
}

// checkSums gives the request's destination the name that it has under RMSNorm, before the request itself is checked.
func (e *Epilogue) checkSums(r *Request) (err error) {
	if e.Kind == WithRMSNorm && r.Src.Made && isElement(r.Src.Type) {
		_, err = r.Dst.expect("new residual", r.Src.Traits, r.Src.Count)
	}
	return err
}

// apply checks the epilogue against a call whose own buffers are known to be good.
func (e *Epilogue) apply(c *call.Call, onDevice bool) (err error) {
	want := Traits{c.Type, onDevice, true}
	switch {
	case c.Collective != plan.AllReduce:
		return fault.Invalidf("%v has no epilogue; use an all-reduce", c.Collective)
	case e.Kind == WithRMSNorm:
		return e.applyNorm(c, want)
	}
	if c.Addend, err = e.Addend.expect("bias", want, c.Count); err == nil && overlap(&c.Addend, &c.Dst) {
		err = fault.Invalidf("the bias overlaps the destination, which is written first; keep them apart")
	}
	c.Epilogue = call.Bias
	return err
}

// expect returns the region of a buffer that has the traits and the length.
func (b *Buffer) expect(name string, want Traits, count int) (call.Region, error) {
	switch err := b.check(name); {
	case err != nil:
		return call.Region{}, err
	case !b.Made:
		return call.Region{}, fault.Invalidf("the %s is missing; pass %d x %v", name, count, want.Type)
	case b.Type != want.Type || b.Count != count:
		return call.Region{}, fault.Invalidf("the %s is %d x %v; pass %d x %v", name, b.Count, b.Type, count, want.Type)
	case b.OnDevice != want.OnDevice:
		return call.Region{}, fault.Invalidf("of the %s and the source, one is on a GPU and the other in host memory; put both in the same", name)
	}
	return b.region(), nil
}

func (e *Epilogue) applyNorm(c *call.Call, want Traits) (err error) {
	n := reduce.Norm{Type: c.Type, Out: c.Type, OffsetWeight: e.OffsetWeight, Epsilon: e.Epsilon, Hidden: e.Weight.Count}
	switch {
	case !c.IsFloatSum() || c.Op != reduce.Sum:
		return fault.Invalidf("RMSNorm takes float32, float16 or bfloat16 and no factor, but the source holds %v or has one; change that", c.Type)
	case n.Hidden < 1 || n.Hidden > call.MaxHidden:
		return fault.Invalidf("the weight has %d elements; pass one for each element of a row, from 1 to %d", n.Hidden, call.MaxHidden)
	case c.Count%n.Hidden != 0:
		return fault.Invalidf("the source's %d elements are no whole number of rows as long as the weight, %d", c.Count, n.Hidden)
	case c.Count > call.MaxNormalised:
		return fault.Invalidf("RMSNorm takes fewer than 2^32 elements in a call, not %d; make several calls", c.Count)
	case !(n.Epsilon >= 0 && n.Epsilon <= math.MaxFloat32):
		return fault.Invalidf("epsilon is %v; pass a finite number that is not negative, such as 1e-6", n.Epsilon)
	}
	if c.Weight, err = e.Weight.expect("weight", want, n.Hidden); err != nil {
		return err
	}
	if e.Addend.Made {
		if c.Addend, err = e.Addend.expect("residual", want, c.Count); err != nil {
			return err
		}
	}
	if err := e.applyScaling(c, &n, want.OnDevice); err != nil {
		return err
	}
	if c.Out, err = e.Out.expect("normalised result", Traits{n.Out, want.OnDevice, true}, c.Count); err != nil {
		return err
	}
	c.Epilogue = call.Normalising(&n, e.Addend.Made)
	return checkNormOverlaps(c, &n)
}

func (e *Epilogue) applyScaling(c *call.Call, n *reduce.Norm, onDevice bool) (err error) {
	quantises := e.Out.Type == reduce.Float8E4M3 || e.Out.Type == reduce.Float8E4M3FNUZ
	want := Traits{reduce.Float32, onDevice, true}
	switch {
	case !quantises && (e.Scale.Made || e.Scales.Made):
		return fault.Invalidf("scales are for a result of %v or %v; pass one of those, or no scales", reduce.Float8E4M3, reduce.Float8E4M3FNUZ)
	case e.Group != 0 && !e.Scales.Made:
		return fault.Invalidf("a group of %d has no scales to write; pass room for them, or no group", e.Group)
	case !quantises:
		return nil
	case e.Scale.Made == e.Scales.Made:
		return fault.Invalidf("a result of %v needs either a given scale, or room for those that are worked out; pass one of the two", e.Out.Type)
	case e.Scale.Made:
		n.Out, n.Scaling = e.Out.Type, reduce.GivenScale
		c.Scales, err = e.Scale.expect("scale", want, 1)
	case n.Epsilon == 0:
		return fault.Invalidf("with an epsilon of 0, a row of zeros would have no scale; pass a small positive one")
	case e.Group == 0 || e.Group == n.Hidden:
		n.Out, n.Scaling = e.Out.Type, reduce.RowScale
	case e.Group < call.MinGroup || e.Group > call.MaxGroup || e.Group&(e.Group-1) != 0 || n.Hidden%e.Group != 0:
		return fault.Invalidf("a group of %d cannot share a scale in rows of %d; use whole rows, or a power of two from %d to %d that divides them",
			e.Group, n.Hidden, call.MinGroup, call.MaxGroup)
	default:
		n.Out, n.Scaling, n.Group = e.Out.Type, reduce.GroupScale, e.Group
	}
	if e.Scales.Made {
		c.Scales, err = e.Scales.expect("room for the scales", want, c.Count/n.Hidden*n.RowScales())
	}
	if err == nil && onDevice && c.Scales.Device%4 != 0 {
		err = fault.Invalidf("the address of the scales is no multiple of 4; align them")
	}
	return err
}

// checkNormOverlaps lets a result replace the source or the residual exactly, since each element is read before it is written.
func checkNormOverlaps(c *call.Call, n *reduce.Norm) error {
	const replaceable, written = 2, 3
	all := [...]*call.Region{&c.Src, &c.Addend, &c.Weight, &c.Dst, &c.Out, &c.Scales}
	names := [...]string{"source", "residual", "weight", "new residual", "normalised result", "scales"}
	for i := written; i < len(all); i++ {
		for j, other := range all[:i] {
			switch region := all[i]; {
			case !overlap(region, other):
			case region == &c.Scales && n.Scaling == reduce.GivenScale && j < written:
			case region != &c.Scales && j < replaceable && *region == *other:
			default:
				return fault.Invalidf("the %s and the %s overlap; keep them apart, though either result may be the very source or residual",
					names[i], names[j])
			}
		}
	}
	return nil
}

package call

import (
	"slices"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/quant"
	"github.com/shoal/shoal/internal/reduce"
)

const compressedForms = AsFP8 | AsInt8 | asInt4

var formOf = [quant.NumFormats]Form{quant.FP8: AsFP8, quant.Int8: AsInt8, quant.Int6: AsFP8 | AsInt8, quant.Int4: asInt4}

// Compressible reports whether the call has a compressed form.
func (s *Shape) Compressible() bool {
	switch s.Collective {
	case plan.AllReduce, plan.ReduceScatter, plan.AllGather, plan.AllToAll:
		return s.Form == 0 && s.Epilogue == 0 && quant.AppliesTo(s.Type) && (s.Op == reduce.Sum || s.Op == reduce.Avg)
	}
	return false
}

// Compress gives the call its compressed form. That needs no Route: it sends as the direct algorithms do.
func (s *Shape) Compress(format quant.Format) {
	s.Form, s.Algorithm, s.Protocol = formOf[format], plan.DDAFlat, plan.Simple
	if s.Collective == plan.AllReduce {
		s.Algorithm = plan.DDATree
	}
}

// CompressedAlignment is the bytes of a whole number of blocks, in any type that can be compressed.
const CompressedAlignment = 4 * quant.BlockLength

// CompressBetweenHosts compresses only what crosses the network, in an all-reduce, a reduce-scatter or an all-gather.
// The call runs the rail algorithm's plan, on a Route that is Compressed. A move with such wires decodes its sources,
// adds them in order in float32, and encodes the result once. Its other targets get what that decodes to.
func (s *Shape) CompressBetweenHosts(format quant.Format) {
	s.Form, s.Algorithm, s.Protocol = formOf[format], plan.Rail, plan.Simple
}

// CompressedBetweenHosts tells such a call from one that is compressed between all ranks.
func (s *Shape) CompressedBetweenHosts() bool { return s.Compressed() && s.Algorithm == plan.Rail }

// Compressed reports whether the call's messages are in a Format.
func (s *Shape) Compressed() bool { return s.Form&compressedForms != 0 }

// Format returns the format of a compressed call.
func (s *Shape) Format() quant.Format {
	return quant.Format(max(0, slices.Index(formOf[:], s.Form&compressedForms)))
}

// Share returns how many elements of a compressed call go between two ranks, and how many its larger buffer has.
// An all-reduce's shares are whole blocks, so the last ones may be short or empty.
func (s *Shape) Share(ranks int) (share, total int) {
	if s.Collective == plan.AllReduce {
		return RoundUp(CeilDiv(s.Count, ranks), quant.BlockLength), s.Count
	}
	return s.Count, s.Count * ranks
}

// SliceLength returns how many elements a compressed message of at most that many bytes carries, in any format.
func SliceLength(messageBytes int) int {
	return messageBytes / quant.MostBlockBytes * quant.BlockLength
}

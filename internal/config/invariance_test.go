package config

import (
	"testing"

	"github.com/shoal/shoal/internal/plan"
)

func TestAPinToTheTreeKeepsItsEndAndLiftsItsMeans(t *testing.T) {
	for _, c := range []struct {
		environ               []string
		invariant             bool
		algorithms, protocols string
		blocks                int
	}{
		{[]string{"NCCL_ALGO=ring,tree;allreduce:tree", "NCCL_PROTO=Simple", "NCCL_MAX_NCHANNELS=1"}, true, "auto", "ll,simple", 0},
		{[]string{"NCCL_ALGO=allreduce:tree", "NCCL_MIN_NCHANNELS=8", "NCCL_MAX_NCHANNELS=8", "NCCL_MAX_CTAS=20"}, true, "auto", "auto", 20},
		{[]string{"NCCL_ALGO=Tree;allgather:ring", "NCCL_MAX_NCHANNELS=8", "SHOAL_PROTO=simple"}, true, "auto;allgather:ring", "simple", 8},
		{[]string{"SHOAL_ALGO=tree", "NCCL_MAX_NCHANNELS=1"}, false, "tree", "auto", 1},
		{[]string{"NCCL_ALGO=tree", "SHOAL_BATCH_INVARIANT=0"}, false, "tree", "auto", 0},
		{[]string{"NCCL_ALGO=ring,tree"}, false, "ring,tree", "auto", 0},
	} {
		got := Examine(c.environ).Config
		if got.Invariant != c.invariant || got.Algorithms.String() != c.algorithms || got.Protocols.String() != c.protocols || got.MaxBlocks != c.blocks {
			t.Errorf("%v gives %v, %v, %v and %d blocks", c.environ, got.Invariant, got.Algorithms, got.Protocols, got.MaxBlocks)
		}
	}
	pinned := Examine([]string{"NCCL_ALGO=tree", "SHOAL_LOW_PRECISION=fp8"}).Config
	if pinned.CompressionOf(plan.AllReduce, 1<<30) != CompressOff || pinned.CompressionOf(plan.AllGather, 1<<30) != CompressFP8 {
		t.Error("under a pin, the settings must compress everything but the all-reduce")
	}
}

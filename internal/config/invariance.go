package config

import (
	"fmt"
	"strings"

	"github.com/shoal/shoal/internal/plan"
)

// readPin gives NCCL's variables the meaning that they have for vLLM and SGLang. Those pin the all-reduce to the tree, to
// one protocol and to a fixed number of channels, because only then does NCCL add in the same order at every size. Shoal's
// fastest kernels do that anyway, so it turns on batch invariance and lifts those restrictions.
func (c *Config) readPin(from sources) {
	if _, given := c.given["SHOAL_ALGO"]; !given || c.Strict("SHOAL_ALGO", "SHOAL_BATCH_INVARIANT") || !pinsTree(c.Algorithms) {
		return
	}
	c.Invariant = true
	lifted := func(name, meaning string) {
		c.remark(Applied, c.given[name], fmt.Sprintf("%v %s", c.given[name], meaning), "")
	}
	lifted("SHOAL_ALGO", "makes the sums of an all-reduce independent of its size, as SHOAL_BATCH_INVARIANT=1 does")
	for collective := range plan.NumCollectives {
		if c.Algorithms.Allows(collective, plan.Tree) {
			c.Algorithms.denied[collective] = 0
		}
	}
	// A program may also name simple because it distrusts ll128, which therefore stays out.
	if c.Protocols.Restricts(plan.AllReduce) && !c.Strict("SHOAL_PROTO") {
		lifted("SHOAL_PROTO", "also allows ll, which gives the same bits")
		for collective := range c.Protocols.denied {
			c.Protocols.denied[collective] &^= 1 << plan.LL
		}
	}
	channels := c.given["SHOAL_MAX_BLOCKS"]
	least, _ := from.find(withTwin("NCCL_MIN_NCHANNELS")...)
	if strings.HasSuffix(channels.Name, "_NCHANNELS") && (c.MaxBlocks == 1 || least.Value == channels.Value) {
		lifted("SHOAL_MAX_BLOCKS", "is not needed for the same bits, and limits no blocks")
		ctas, _ := c.firstThatCounts(from, withTwin("NCCL_MAX_CTAS"))
		c.MaxBlocks = atoi(ctas.meant)
	}
}

func pinsTree(a Allowed[plan.Algorithm]) bool {
	return a.denied[plan.AllReduce] == everyChoice[plan.Algorithm]()&^(1<<plan.Tree)
}

package config

import (
	"errors"
	"strconv"

	"github.com/shoal/shoal/internal/plan"
)

// DDA holds RCCL's limits on the direct algorithms. Each is the bytes of a call's longer buffer, or NoLimit.
type DDA struct {
	Enable bool
	// Threshold is for every collective in ByCollective.
	Threshold    int
	ByCollective [plan.NumCollectives]int
	// Flat is where an all-reduce changes from dda-flat to dda-tree.
	Flat int
}

// NoLimit leaves the choice to the cost model.
const NoLimit = -1

var byteLimit = kind[int]{"bytes", func(text string) (int, error) {
	n, err := strconv.ParseInt(text, 0, 64)
	if err != nil || n < NoLimit {
		return 0, errors.New(writeBytes)
	}
	return int(n), nil
}}

const writeBytes = "write a whole number of bytes, or -1 for no limit"

var readByteLimit = number(writeBytes, func(n int64) (int64, bool) { return n, n >= 0 }).orUnset("-1")

func ddaLimit(stem, help string, place func(d *DDA) *int) setting {
	return setting{
		name: "SHOAL_DDA_" + stem, aliases: []string{"RCCL_DDA_" + stem}, initial: strconv.Itoa(NoLimit), shared: true,
		field: bind(byteLimit, func(c *Config) *int { return place(&c.DDA) }), help: help,
	}
}

func ddaLimitOf(c plan.Collective, stem, name string) setting {
	return ddaLimit(stem+"_MAX_BYTES", "That limit for "+name+" alone.", func(d *DDA) *int { return &d.ByCollective[c] })
}

var ddaSettings = []setting{
	{
		name: "SHOAL_DDA_ENABLE", aliases: []string{"RCCL_DDA_ENABLE"}, initial: "1", shared: true,
		field: bind(boolean, func(c *Config) *bool { return &c.DDA.Enable }),
		help:  "Whether all-reduce, all-gather and reduce-scatter may take [the direct algorithms on AMD GPUs](amd.md#rccls-limits).",
	},
	ddaLimit("THRESHOLD", "The largest call that may take the direct algorithms on AMD GPUs. `-1` sets no limit.", func(d *DDA) *int { return &d.Threshold }),
	ddaLimitOf(plan.AllReduce, "ALL_REDUCE_TREE", "all-reduce"),
	ddaLimitOf(plan.AllGather, "ALL_GATHER", "all-gather"),
	ddaLimitOf(plan.ReduceScatter, "REDUCE_SCATTER", "reduce-scatter"),
	ddaLimit("ALL_REDUCE_FLAT_MAX_BYTES", "A direct all-reduce on AMD GPUs takes `dda-flat` up to this length, and `dda-tree` beyond.",
		func(d *DDA) *int { return &d.Flat }),
}

// Allows reports whether the limits leave an algorithm to a call whose longer buffer has so many bytes.
func (d *DDA) Allows(c plan.Collective, a plan.Algorithm, bytes int) bool {
	if a != plan.DDAFlat && a != plan.DDATree || c != plan.AllReduce && c != plan.AllGather && c != plan.ReduceScatter {
		return true
	}
	within := func(limit int) bool { return limit == NoLimit || bytes <= limit }
	switch {
	case !d.Enable || !within(d.Threshold):
		return false
	case c != plan.AllReduce || d.Flat == NoLimit:
		return within(d.ByCollective[c])
	case a == plan.DDAFlat:
		return within(d.Flat)
	}
	return !within(d.Flat) && within(d.ByCollective[c])
}

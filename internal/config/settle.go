package config

import (
	"cmp"
	"fmt"
	"log/slog"
	"slices"
)

// The names of the Values that describe what a rank has loaded.
const (
	LoadedRules  = "the rule file (NCCL_TUNER_CONFIG_FILE)"
	LoadedPlugin = "the tuner plugin (NCCL_TUNER_PLUGIN)"
	LoadedMSCCL  = "the MSCCL files (MSCCL_ALGO_DIR, MSCCL_XML_FILES)"
)

// compromise says which value all ranks adopt if theirs differ. It applies only to aliases, since NCCL never compares those.
type compromise struct {
	// pick takes every rank's text. It is nil if the difference does not matter.
	pick func(texts []string) string
	// sets is the setting that takes the pick, if that is not the Value itself.
	sets string
	// also are other settings that go into the Value.
	also []string
}

var compromises = map[string]compromise{
	"SHOAL_P2P_DISABLE":     {pick: always("1"), also: []string{"SHOAL_P2P_LEVEL"}},
	"SHOAL_NET":             {pick: commonNetwork, also: []string{"SHOAL_IB_DISABLE"}},
	"SHOAL_ALGO":            {pick: firstRestriction},
	"SHOAL_BATCH_INVARIANT": {pick: always("1")},
	"SHOAL_PROTO":           {pick: firstRestriction},
	"SHOAL_MAX_BLOCKS":      {pick: lowestLimit},
	"SHOAL_MSCCL_ENABLE":    {pick: always("0")},
	"SHOAL_ZERO_CTA":        {pick: always("0")},
	// What the files hold is compared too.
	"SHOAL_MSCCL_DIR": {}, "SHOAL_MSCCL_FILES": {},

	"SHOAL_LOW_PRECISION_ENABLE":               {pick: always("0")},
	"SHOAL_LOW_PRECISION_ENABLE_ALLREDUCE":     {pick: always("0")},
	"SHOAL_LOW_PRECISION_ENABLE_ALLGATHER":     {pick: always("0")},
	"SHOAL_LOW_PRECISION_ENABLE_REDUCESCATTER": {pick: always("0")},
	"SHOAL_LOW_PRECISION_ENABLE_ALLTOALL":      {pick: always("0")},

	"SHOAL_DDA_ENABLE":                    {pick: always("0")},
	"SHOAL_DDA_THRESHOLD":                 {pick: always("-1")},
	"SHOAL_DDA_ALL_REDUCE_FLAT_MAX_BYTES": {pick: always("-1")},
	"SHOAL_DDA_ALL_REDUCE_TREE_MAX_BYTES": {pick: always("-1")},
	"SHOAL_DDA_ALL_GATHER_MAX_BYTES":      {pick: always("-1")},
	"SHOAL_DDA_REDUCE_SCATTER_MAX_BYTES":  {pick: always("-1")},

	LoadedRules:  {pick: always(""), sets: "SHOAL_TUNER_CONFIG_FILE"},
	LoadedPlugin: {pick: always(""), sets: "SHOAL_TUNER_PLUGIN"},
	LoadedMSCCL:  {pick: always("0"), sets: "SHOAL_MSCCL_ENABLE", also: []string{"SHOAL_MSCCL_DIR", "SHOAL_MSCCL_FILES"}},
}

func always(text string) func([]string) string { return func([]string) string { return text } }

func commonNetwork(texts []string) string {
	if slices.Contains(texts, TCP) {
		return TCP
	}
	return AnyNetwork
}

// firstRestriction and lowestLimit are only given texts that differ, so some are not the default.
func firstRestriction(texts []string) string {
	return texts[slices.IndexFunc(texts, func(text string) bool { return text != "auto" })]
}

func lowestLimit(texts []string) string {
	limits := slices.DeleteFunc(texts, func(text string) bool { return text == "0" })
	return slices.MinFunc(limits, func(a, b string) int { return cmp.Compare(atoi(a), atoi(b)) })
}

// negotiable reports whether this rank would let the named Value be settled.
func (c *Config) negotiable(name string) bool {
	way, exists := compromises[name]
	return exists && !c.Strict(cmp.Or(way.sets, name)) && !c.Strict(way.also...)
}

// Settle takes what Shared returned on each rank, and returns settings on which all ranks agree, or the Disagreement
// that is left. It leaves c as it is. Rank 0 warns of each compromise.
func (c *Config) Settle(byRank [][]Value, rank int) (*Config, error) {
	if Disagreement(byRank) == nil {
		return c, nil
	}
	settled := *c
	var warnings []string
	for i, value := range byRank[0] {
		column, texts, negotiable := make([][]Value, len(byRank)), make([]string, len(byRank)), true
		for r, theirs := range byRank {
			if len(theirs) != len(byRank[0]) || theirs[i].Name != value.Name { // another release
				return nil, Disagreement(byRank)
			}
			column[r], texts[r], negotiable = theirs[i:i+1], theirs[i].Text, negotiable && theirs[i].Negotiable
		}
		difference, way := Disagreement(column), compromises[value.Name]
		if difference != nil && !negotiable {
			return nil, difference
		}
		if difference == nil || way.pick == nil {
			continue
		}
		outcome, err := settled.adopt(cmp.Or(way.sets, value.Name), way.pick(texts))
		if err != nil {
			return nil, err
		}
		warnings = append(warnings, fmt.Sprintf("all ranks go on %s, because %v", outcome, difference))
	}
	for _, warning := range warnings {
		if rank == 0 {
			c.logOnce(slog.LevelWarn, warning)
		}
	}
	return &settled, nil
}

// adopt gives a setting a new text, or none, and says so.
func (c *Config) adopt(name, text string) (outcome string, err error) {
	s := settingsBySpelling()[name]
	if text == "" {
		s.field.clear(c)
		return "without " + s.aliases[0], nil
	}
	return fmt.Sprintf("as if %s=%s", name, text), s.field.set(c, name, text)
}

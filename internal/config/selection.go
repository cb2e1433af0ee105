package config

import "github.com/shoal/shoal/internal/plan"

// Selection holds the settings that decide how a call runs.
type Selection struct {
	Algorithms    Allowed[plan.Algorithm]
	Protocols     Allowed[plan.Protocol]
	Deterministic bool
	Invariant     bool
	TunerFile     string
	TunerPlugin   string
	MSCCLEnable   bool
	MSCCLDir      string
	MSCCLFiles    []string
	DDA           DDA
}

var selectionSettings = []setting{
	{
		name: "SHOAL_ALGO", aliases: []string{"NCCL_ALGO"}, unset: "all", shared: true,
		field: bind(algorithms, func(c *Config) *Allowed[plan.Algorithm] { return &c.Algorithms }),
		help:  "The algorithms that may be chosen.",
	},
	{
		name: "SHOAL_PROTO", aliases: []string{"NCCL_PROTO"}, unset: "all", shared: true,
		field: bind(protocols, func(c *Config) *Allowed[plan.Protocol] { return &c.Protocols }),
		help:  "The protocols that may be chosen.",
	},
	{
		name: "SHOAL_DETERMINISTIC", initial: "0", shared: true,
		field: bind(boolean, func(c *Config) *bool { return &c.Deterministic }),
		help:  "Use only algorithms that add in rank order, or on more than 65 GPUs in another fixed order, so that the same inputs always give the same bits.",
	},
	{
		name: "SHOAL_BATCH_INVARIANT", unset: "`1` if `NCCL_ALGO` pins the all-reduce to `tree`", shared: true,
		field: bind(boolean, func(c *Config) *bool { return &c.Invariant }),
		help:  "Make an all-reduce's bits [independent of its size](api.md#batch-invariance), and of an element's position.",
	},
	{
		name: "SHOAL_TUNER_CONFIG_FILE", aliases: []string{"NCCL_TUNER_CONFIG_FILE"},
		field: bind(path, func(c *Config) *string { return &c.TunerFile }),
		help:  "A file of [rules](tuning.md) that choose algorithms and protocols. All ranks need the same rules.",
	},
	{
		name: "SHOAL_TUNER_PLUGIN", aliases: []string{"NCCL_TUNER_PLUGIN"}, initial: "none",
		field: bind(anyText, func(c *Config) *string { return &c.TunerPlugin }),
		help:  "A [tuner plugin](tuning.md#other-peoples-plugins): a path, or `NAME` for `libnccl-tuner-NAME.so`. All ranks need the same plugin.",
	},
	{
		name: "SHOAL_MSCCL_ENABLE", aliases: []string{"RCCL_MSCCL_ENABLE", "NCCL_MSCCL_ENABLE"},
		initial: "1", shared: true,
		field: bind(boolean, func(c *Config) *bool { return &c.MSCCLEnable }),
		help:  "Whether [MSCCL files](algorithms.md), which describe custom algorithms, are used.",
	},
	{
		name: "SHOAL_MSCCL_DIR", aliases: []string{"MSCCL_ALGO_DIR", "RCCL_MSCCL_ALGO_DIR"}, shared: true,
		field: bind(path, func(c *Config) *string { return &c.MSCCLDir }),
		help:  "A directory of MSCCL XML files.",
	},
	{
		name: "SHOAL_MSCCL_FILES", aliases: []string{"MSCCL_XML_FILES"}, shared: true,
		field: bind(paths, func(c *Config) *[]string { return &c.MSCCLFiles }),
		help:  "A list of MSCCL XML files.",
	},
}

package config

// Tracing holds the settings of traces.
type Tracing struct {
	TraceCalls int
}

var tracingSettings = []setting{
	{
		name: "SHOAL_TRACE_CALLS", unset: "the last 64",
		field: bind(count, func(c *Config) *int { return &c.TraceCalls }),
		help:  "How many calls of each kind a rank keeps for [traces](monitoring.md#traces), at 48 bytes each.",
	},
}

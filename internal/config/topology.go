package config

// Topology holds the settings that describe the machine.
type Topology struct {
	TopoFile, TopoDumpFile string
	TopoDumpRank           int
}

const noRank = -1

var optionalRank = kind[int]{"number", func(text string) (int, error) {
	if text == "-1" {
		return noRank, nil
	}
	return count.parse(text)
}}

var topologySettings = []setting{
	{
		name: "SHOAL_TOPO_FILE", aliases: []string{"NCCL_TOPO_FILE"},
		field: bind(path, func(c *Config) *string { return &c.TopoFile }),
		help:  "A [topology file](topology.md#files) of NCCL or RCCL, which corrects and completes what Shoal discovers.",
	},
	{
		name: "SHOAL_TOPO_DUMP_FILE", aliases: []string{"NCCL_TOPO_DUMP_FILE"},
		field: bind(path, func(c *Config) *string { return &c.TopoDumpFile }),
		help:  "Where a new communicator writes the topology of one rank's machine.",
	},
	{
		name: "SHOAL_TOPO_DUMP_FILE_RANK", aliases: []string{"NCCL_TOPO_DUMP_FILE_RANK"}, initial: "0",
		field: bind(optionalRank, func(c *Config) *int { return &c.TopoDumpRank }),
		help:  "The rank that writes that file. `-1` means none.",
	},
}

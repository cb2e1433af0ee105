package config

import (
	"slices"
	"strings"
)

//go:generate go run ./gendocs ../../docs/settings.md

// setting declares one setting. To add one, add a field and an entry to its topic's file, then run go generate.
type setting struct {
	name    string
	aliases []string // tried in order when name is unset
	field   field
	initial string // the default, as a user would write it
	unset   string // describes a default that cannot be written as a value
	shared  bool   // all ranks must agree on it
	help    string // Markdown

	lowestAlias bool // each alias is a limit of its own, so the lowest counts
}

// topics are the tables of the manual.
var topics = []struct {
	heading  string
	settings []setting
}{
	{"Timeouts", waitingSettings},
	{"Joining and transports", generalSettings},
	{"Networks", slices.Concat(networkSettings, netPluginSettings)},
	{"InfiniBand and RoCE", infiniBandSettings},
	{"Algorithms and reproducibility", slices.Concat(selectionSettings, ddaSettings)},
	{"GPUs", deviceSettings},
	{"Compression", compressionSettings},
	{"Topology", topologySettings},
	{"Logs and traces", slices.Concat(logSettings, tracingSettings)},
}

var settings = func() (all []setting) {
	for _, topic := range topics {
		all = append(all, topic.settings...)
	}
	return all
}()

// spellings returns the setting's variables in the order of precedence.
func (s setting) spellings() []string {
	names := append([]string{s.name}, s.aliases...)
	for _, alias := range s.aliases {
		for _, name := range withTwin(alias) {
			if !slices.Contains(names, name) {
				names = append(names, name)
			}
		}
	}
	return names
}

// withTwin adds the RCCL_ spelling that every NCCL_ alias has.
func withTwin(alias string) []string {
	if stem, ok := strings.CutPrefix(alias, "NCCL_"); ok {
		return []string{alias, "RCCL_" + stem}
	}
	return []string{alias}
}

var generalSettings = []setting{
	{
		name: "SHOAL_SIMD", unset: "best available",
		field: bind(oneOf("avx512", "avx2", "neon", "portable"), func(c *Config) *string { return &c.SIMD }),
		help:  "The widest vector instructions that reductions in host memory may use. All give the same bits. It is read once, and only from the environment.",
	},
	{
		name: "SHOAL_HOSTID", aliases: []string{"NCCL_HOSTID"}, unset: "the kernel's boot id",
		field: bind(anyText, func(c *Config) *string { return &c.HostID }),
		help:  "The host's identity. Ranks with different values behave as if on different hosts.",
	},
	{
		name: "SHOAL_SOCKET_IFNAME", aliases: []string{"NCCL_SOCKET_IFNAME"}, unset: "one that peers can reach",
		field: bind(interfaceList, func(c *Config) *string { return &c.SocketIfname }),
		help:  "The network interfaces for TCP between ranks.",
	},
	{
		name: "SHOAL_SOCKET_FAMILY", aliases: []string{"NCCL_SOCKET_FAMILY"}, unset: "both",
		field: bind(oneOf(IPv4, IPv6), func(c *Config) *string { return &c.SocketFamily }),
		help:  "Use only IPv4 or only IPv6.",
	},
	{
		name: "SHOAL_COMM_ID", aliases: []string{"NCCL_COMM_ID"}, unset: "from the launcher",
		field: bind(hostAndPort, func(c *Config) *string { return &c.CommID }),
		help:  "Where the ranks first meet: an address of rank 0's host, and a port for it to listen on.",
	},
	{
		name: "SHOAL_SECRET", unset: "the key in `~/.shoal.key`",
		field: bind(anyText, func(c *Config) *string { return &c.Secret }),
		help:  "What a process must know to [join the job](hosts.md#keys-and-secrets). Where hosts share no home directory, give every rank the same long random value.",
	},
	{
		name: "SHOAL_P2P_DISABLE", aliases: []string{"NCCL_P2P_DISABLE"}, initial: "0", shared: true,
		field: bind(boolean, func(c *Config) *bool { return &c.P2PDisable }),
		help:  "Do not map other ranks' GPU memory. The GPUs of a host then talk through shared host memory.",
	},
	{
		name: "SHOAL_P2P_LEVEL", aliases: []string{"NCCL_P2P_LEVEL"}, unset: "as NCCL chooses",
		field: bind(p2pLevel, func(c *Config) *string { return &c.P2PLevel }),
		help:  "The [farthest that two GPUs may be](topology.md#transports) and still use peer memory. `LOC` means `SHOAL_P2P_DISABLE=1`.",
	},
	{
		name: "SHOAL_SHM_DISABLE", aliases: []string{"NCCL_SHM_DISABLE"}, initial: "0",
		field: bind(boolean, func(c *Config) *bool { return &c.SHMDisable }),
		help:  "Share no host memory with other ranks. GPUs that can reach each other's memory still do.",
	},
	{
		name: "SHOAL_UCX", initial: "libucp.so.0",
		field: bind(path, func(c *Config) *string { return &c.UCX }),
		help:  "The path of the UCX library. A process keeps the one that its first communicator loaded.",
	},
	{
		name: "SHOAL_UCX_DEVICE_MEMORY", initial: "0",
		field: bind(boolean, func(c *Config) *bool { return &c.UCXDeviceMemory }),
		help:  "Give UCX buffers in GPU memory where it supports that, instead of copying through host memory. Read about [the risk](hosts.md#gpus).",
	},
	{
		name: confFileSetting, aliases: []string{"NCCL_CONF_FILE"}, unset: "`~/.nccl.conf` and `~/.rccl.conf`",
		field: bind(path, func(c *Config) *string { return &c.ConfFile }),
		help:  "The user's [conf file](#conf-files).",
	},
}

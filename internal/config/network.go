package config

import (
	"errors"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
)

// The values of Config.Net. Any other is the name of a plugin's network, after namedNetwork.
const (
	// AnyNetwork is the first of a plugin, verbs and TCP that starts on every rank.
	AnyNetwork = "auto"
	// These are used, or the communicator fails.
	Plugin = "plugin"
	Verbs  = "verbs"
	UCX    = "ucx"
	TCP    = "tcp"
	// VerbsIfAble is verbs, or TCP if that cannot start.
	VerbsIfAble = "ib"

	namedNetwork = "plugin:"
)

// Networking is the settings of the way between hosts, apart from those of one network.
type Networking struct {
	Net             string
	IBDisable       bool
	GDRLevel        string // one of NCCL's names
	GDRRead, DmaBuf bool
	ForceFlush      bool
	PXNDisable      bool
	Streams         int
	SocketThreads   int // zero leaves the choice to Shoal
	SocketIdleTime  time.Duration
}

// NamesPlugin reports whether Net is the name of a plugin's network.
func (n *Networking) NamesPlugin() bool { return strings.HasPrefix(n.Net, namedNetwork) }

// DmaBufGiven reports whether the user chose DmaBuf.
func (c *Config) DmaBufGiven() bool {
	_, given := c.given["SHOAL_DMABUF_ENABLE"]
	return given
}

var networkSettings = []setting{
	{
		name: "SHOAL_NET", aliases: []string{"NCCL_NET"}, initial: AnyNetwork, shared: true,
		field: bind(networkName, func(c *Config) *string { return &c.Net }),
		help: "What carries data [between hosts](hosts.md#networks). `auto` is the first of `plugin`, `verbs` and `tcp` that starts on " +
			"every rank. NCCL's `Socket` means `tcp`. Its `IB`, and the name of a plugin's network, are preferences: if that network cannot start, Shoal warns and takes the next.",
	},
	{
		name: "SHOAL_IB_DISABLE", aliases: []string{"NCCL_IB_DISABLE"}, initial: "0",
		field: bind(boolean, func(c *Config) *bool { return &c.IBDisable }),
		help:  "Do not use InfiniBand or RoCE through verbs, unless `SHOAL_NET=verbs` asks for it.",
	},
	{
		name: "SHOAL_NET_GDR_LEVEL", aliases: []string{"NCCL_NET_GDR_LEVEL"}, initial: "P2C",
		field: bind(p2pLevel, func(c *Config) *string { return &c.GDRLevel }),
		help:  "The farthest that a GPU and its adapter may be for [GPUDirect](hosts.md#gpus). `LOC` turns that off, and `SYS` allows any distance.",
	},
	{
		name: "SHOAL_NET_GDR_READ", aliases: []string{"NCCL_NET_GDR_READ"}, initial: "1",
		field: bind(boolean, func(c *Config) *bool { return &c.GDRRead }),
		help:  "Use GPUDirect for sending as well as for receiving. With `0`, outgoing data passes through host memory.",
	},
	{
		name: "SHOAL_DMABUF_ENABLE", aliases: []string{"NCCL_DMABUF_ENABLE"}, initial: "1",
		field: bind(boolean, func(c *Config) *bool { return &c.DmaBuf }),
		help:  "For GPUDirect, prefer the kernel's dma-buf to a module such as `nvidia-peermem`. On AMD GPUs that happens [only if you set this yourself](hosts.md#gpus).",
	},
	{
		name: "SHOAL_NET_FORCE_FLUSH", aliases: []string{"NCCL_NET_FORCE_FLUSH"}, initial: "0",
		field: bind(boolean, func(c *Config) *bool { return &c.ForceFlush }),
		help:  "Flush what an adapter has written to a GPU even where [that is not known to be needed](hosts.md#gpus).",
	},
	{
		name: "SHOAL_PXN_DISABLE", aliases: []string{"NCCL_PXN_DISABLE"}, initial: "0",
		field: bind(boolean, func(c *Config) *bool { return &c.PXNDisable }),
		help:  "Always send through the rank's own adapter, and never [through the GPU on the receiver's rail](gpu-engine.md#changing-rails).",
	},
	{
		name: "SHOAL_SOCKET_NTHREADS", aliases: []string{"NCCL_SOCKET_NTHREADS"}, unset: "from the number of cores, up to 8",
		field: bind(count, func(c *Config) *int { return &c.SocketThreads }),
		help:  "The most threads that move a GPU's data [over TCP](hosts.md#tcp). More than 16 count as 16.",
	},
	{
		name: "SHOAL_NSOCKS_PERTHREAD", aliases: []string{"NCCL_NSOCKS_PERTHREAD"}, unset: "`1`",
		field: bind(count, func(c *Config) *int { return &c.Streams }),
		help:  "The [TCP streams](hosts.md#tcp) that each of a GPU's blocks has to a peer. More than 4 count as 4, and if the ranks differ, the lowest number applies.",
	},
	{
		name: "SHOAL_SOCKET_IDLE_TIME", initial: "10s",
		field: bind(duration, func(c *Config) *time.Duration { return &c.SocketIdleTime }),
		help:  "The time without data after which a process with many TCP connections [closes one](hosts.md#idle-connections) until it is needed again. `0` means never.",
	},
}

var networkName = kind[string]{"`auto`, `plugin`, `verbs`, `ucx`, `tcp`", func(text string) (string, error) {
	switch name := strings.ToLower(text); {
	case name == "socket":
		return TCP, nil
	case strings.HasPrefix(name, UCX):
		return UCX, nil
	case slices.Contains([]string{AnyNetwork, Plugin, Verbs, VerbsIfAble, TCP}, name), strings.HasPrefix(name, namedNetwork):
		return name, nil
	}
	return "", errors.New("write auto, plugin, verbs, ucx or tcp")
}}

// readNetwork takes a name that Shoal does not know for that of a plugin's network.
func readNetwork(text string) (meant, advice string) {
	if _, err := networkName.parse(text); err != nil {
		return namedNetwork + text, ""
	}
	return text, ""
}

var readSocketThreads = number(writeLimit, func(n int64) (int64, bool) { return n, n > 0 && n <= math.MaxInt32 }).orUnset("-2")

// optionalByte is "" for NCCL's -1, which leaves the choice to the library.
var optionalByte = kind[string]{"0 to 255", func(text string) (string, error) {
	if text == "-1" {
		return "", nil
	}
	n, err := strconv.ParseUint(text, 0, 8)
	if err != nil {
		return "", errors.New(writeByte)
	}
	return strconv.FormatUint(n, 10), nil
}}

const noP2P = "LOC"

var p2pLevels = []string{noP2P, "NVL", "NVB", "C2C", "XGMI", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS"}

// p2pLevel also takes the numbers of NCCL's early versions, which had no NVL.
var p2pLevel = kind[string]{"`LOC`, `NVL`, ...", func(text string) (string, error) {
	if n, err := count.parse(text); err == nil {
		return []string{noP2P, "PIX", "PXB", "PHB", "SYS"}[min(n, 4)], nil
	}
	return oneOf(p2pLevels...).parse(text)
}}

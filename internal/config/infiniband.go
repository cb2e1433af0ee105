package config

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"strconv"
)

// InfiniBand holds the settings of RDMA adapters, for RoCE too.
type InfiniBand struct {
	// These are "" if they are unset.
	IBHCA, IBGIDIndex, IBTrafficClass, IBOfferTrafficClass string

	IBAddressFamily string       // IPv4 or IPv6
	IBAddressRange  netip.Prefix // the zero value is any
	IBRoCEVersion   int

	IBServiceLevel, IBKeyIndex int
	IBTimeout, IBRetries       int
	IBQueuePairs               int
	IBRelaxedOrdering          bool
	IBAdaptiveRouting          bool // see AdaptiveRouting
	IBAdaptiveBytes            int
	IBExtensions               bool // ECE

	UCXTransports string // "" if it is unset
}

const mostQueuePairs = 128

var infiniBandSettings = []setting{
	{
		name: "SHOAL_IB_HCA", aliases: []string{"NCCL_IB_HCA"}, unset: "all that are active",
		field: bind(anyText, func(c *Config) *string { return &c.IBHCA }),
		help:  "The [RDMA ports](rdma.md) that may be used, as `[^][=]adapter[:port],...`.",
	},
	{
		name: "SHOAL_IB_GID_INDEX", aliases: []string{"NCCL_IB_GID_INDEX"}, unset: "chosen by the next three settings",
		field: bind(optionalByte, func(c *Config) *string { return &c.IBGIDIndex }),
		help:  "The [GID](rdma.md#addresses) that RoCE ports send from. InfiniBand ports ignore it.",
	},
	{
		name: "SHOAL_IB_ADDR_FAMILY", aliases: []string{"NCCL_IB_ADDR_FAMILY"}, initial: IPv4,
		field: bind(oneOf(IPv4, IPv6), func(c *Config) *string { return &c.IBAddressFamily }),
		help:  "The address family that the chosen GID must have.",
	},
	{
		name: "SHOAL_IB_ADDR_RANGE", aliases: []string{"NCCL_IB_ADDR_RANGE"}, unset: "any",
		field: bind(addressRange, func(c *Config) *netip.Prefix { return &c.IBAddressRange }),
		help:  "The subnet that the chosen GID must be in.",
	},
	{
		name: "SHOAL_IB_ROCE_VERSION_NUM", aliases: []string{"NCCL_IB_ROCE_VERSION_NUM"}, initial: "2",
		field: bind(between(1, 2), func(c *Config) *int { return &c.IBRoCEVersion }),
		help:  "The version of RoCE that the chosen GID must have.",
	},
	{
		name: "SHOAL_IB_TC", aliases: []string{"NCCL_IB_TC"}, unset: "`0`",
		field: bind(optionalByte, func(c *Config) *string { return &c.IBTrafficClass }),
		help:  "RoCE's traffic class: the whole TOS byte, which is four times the DSCP plus the ECN bits.",
	},
	{
		name: "SHOAL_IB_FIFO_TC", aliases: []string{"NCCL_IB_FIFO_TC"}, unset: "the same as `SHOAL_IB_TC`",
		field: bind(optionalByte, func(c *Config) *string { return &c.IBOfferTrafficClass }),
		help:  "RoCE's traffic class for the short messages with which a receiver asks for data.",
	},
	{
		name: "SHOAL_IB_SL", aliases: []string{"NCCL_IB_SL"}, initial: "0",
		field: bind(between(0, 15), func(c *Config) *int { return &c.IBServiceLevel }),
		help:  "InfiniBand's service level.",
	},
	{
		name: "SHOAL_IB_PKEY", aliases: []string{"NCCL_IB_PKEY"}, initial: "0",
		field: bind(between(0, math.MaxUint16), func(c *Config) *int { return &c.IBKeyIndex }),
		help:  "The partition key, as an index into the port's table.",
	},
	{
		name: "SHOAL_IB_TIMEOUT", aliases: []string{"NCCL_IB_TIMEOUT"}, initial: "20",
		field: bind(between(0, 31), func(c *Config) *int { return &c.IBTimeout }),
		help: "An adapter waits for an answer for 4.096 µs times 2 to this power. `0` means for ever. Unset, it is " +
			"[lowered to fit a short `SHOAL_TIMEOUT`](rdma.md#faults).",
	},
	{
		name: "SHOAL_IB_RETRY_CNT", aliases: []string{"NCCL_IB_RETRY_CNT"}, initial: "7",
		field: bind(between(0, 7), func(c *Config) *int { return &c.IBRetries }),
		help:  "How many times an adapter sends again after that timeout.",
	},
	{
		name: "SHOAL_IB_QPS_PER_CONNECTION", aliases: []string{"NCCL_IB_QPS_PER_CONNECTION"}, initial: "1",
		field: bind(between(1, mostQueuePairs), func(c *Config) *int { return &c.IBQueuePairs }),
		help:  "The number of queue pairs in a connection. Messages take them in turn, which spreads them over a routed fabric's paths. Both ends need the same number.",
	},
	{
		name: "SHOAL_IB_PCI_RELAXED_ORDERING", aliases: []string{"NCCL_IB_PCI_RELAXED_ORDERING"}, initial: "1",
		field: bind(boolean, func(c *Config) *bool { return &c.IBRelaxedOrdering }),
		help:  "Let PCIe reorder an adapter's accesses to data, where libibverbs and the adapter can.",
	},
	{
		name: "SHOAL_IB_ADAPTIVE_ROUTING", aliases: []string{"NCCL_IB_ADAPTIVE_ROUTING"}, unset: "`1` on InfiniBand, `0` on RoCE",
		field: bind(boolean, func(c *Config) *bool { return &c.IBAdaptiveRouting }),
		help:  "Send long messages in the form that switches may route packet by packet.",
	},
	{
		name: "SHOAL_IB_AR_THRESHOLD", aliases: []string{"NCCL_IB_AR_THRESHOLD"}, initial: "8192",
		field: bind(count, func(c *Config) *int { return &c.IBAdaptiveBytes }),
		help:  "The length in bytes above which a message counts as long for adaptive routing.",
	},
	{
		name: "SHOAL_IB_ECE_ENABLE", aliases: []string{"NCCL_IB_ECE_ENABLE"}, initial: "1",
		field: bind(boolean, func(c *Config) *bool { return &c.IBExtensions }),
		help:  "Let adapters agree on their vendor's extensions, such as selective repeat, when they connect.",
	},
	{
		name: "SHOAL_UCX_TLS", aliases: []string{"NCCL_UCX_TLS"}, unset: "UCX's RDMA transports",
		field: bind(anyText, func(c *Config) *string { return &c.UCXTransports }),
		help:  "The transports that [UCX](rdma.md#ucx) may use for Shoal, written as in `UCX_TLS`.",
	},
}

// AdaptiveRouting reports whether a port of that kind uses it.
func (c *Config) AdaptiveRouting(infiniBand bool) bool {
	if _, given := c.given["SHOAL_IB_ADAPTIVE_ROUTING"]; given {
		return c.IBAdaptiveRouting
	}
	return infiniBand
}

// SteersGID reports whether the settings ask for another GID than the usual one.
func (c *Config) SteersGID() bool {
	return c.IBGIDIndex != "" || c.IBAddressFamily != IPv4 || c.IBAddressRange.IsValid() || c.IBRoCEVersion != 2
}

// IBTimeoutGiven reports whether the user chose IBTimeout.
func (c *Config) IBTimeoutGiven() bool {
	_, given := c.given["SHOAL_IB_TIMEOUT"]
	return given
}

func writeBetween(least, most int) string {
	return fmt.Sprintf("write a whole number from %d to %d", least, most)
}

func between(least, most int) kind[int] {
	return kind[int]{strconv.Itoa(least) + " to " + strconv.Itoa(most), func(text string) (int, error) {
		n, err := count.parse(text)
		if err != nil || n < least || n > most {
			return 0, errors.New(writeBetween(least, most))
		}
		return n, nil
	}}
}

var addressRange = kind[netip.Prefix]{"`address/bits`", func(text string) (netip.Prefix, error) {
	prefix, err := netip.ParsePrefix(text)
	if err != nil {
		return prefix, errors.New("write a subnet, such as 10.0.0.0/8")
	}
	return prefix.Masked(), nil
}}

// clamped reads a number outside the range as the nearest inside it. Scripts often ask for more retries than adapters allow.
func clamped(least, most int) reading {
	return number(writeBetween(least, most), func(n int64) (int64, bool) { return min(max(n, int64(least)), int64(most)), n >= 0 })
}

var (
	// The adapter is given the number's last bits.
	readServiceLevel = number(writeBetween(0, 15), func(n int64) (int64, bool) { return n & 15, n != -1 }).orUnset("-1")
	readRoCEVersion  = number(writeBetween(1, 2), func(n int64) (int64, bool) { return n, n == 1 || n == 2 })
	// NCCL's 2 means "if able", which is all that its 1 does too.
	readRelaxedOrdering = number("write 0, 1 or 2", func(n int64) (int64, bool) { return bit(n == 1 || n == 2), true }).orUnset("2")
)

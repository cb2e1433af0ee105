package config

import (
	"math"
	"slices"
	"strconv"
	"strings"
)

// reading turns an alias's text into what NCCL takes it to mean, written as the SHOAL_ name would take it. It returns
// "" if NCCL would go on as if the variable were unset. The advice is "" unless the text is odd.
type reading func(text string) (meant, advice string)

// readings has the reading of each alias, by its name without NCCL_ or RCCL_. An alias that has none takes any text. Where
// NCCL refuses a text, its reading returns one that the setting refuses too.
var readings = map[string]reading{
	"SOCKET_IFNAME": readInterfaces,
	"SOCKET_FAMILY": capitals(IPv4, IPv6),
	"COMM_ID":       readCommID,
	"P2P_DISABLE":   onlyOneIsOn,
	"P2P_LEVEL":     readP2PLevel,
	"SHM_DISABLE":   onlyOneIsOn,
	"NET":           readNetwork,
	"IB_DISABLE":    onlyZeroIsOff,
	"IB_HCA":        readAdapters,
	"IB_GID_INDEX":  readGIDIndex,
	"IB_TC":         readTrafficClass,
	"ALGO":          readChoices,
	"PROTO":         readChoices,
	"MSCCL_ENABLE":  onlyZeroIsOff,
	"MAX_CTAS":      readMaxCTAs,
	"MAX_NCHANNELS": readMaxChannels,
	"CTA_POLICY":    readCTAPolicy,

	"LEGACY_CUDA_REGISTER":                    onlyZeroIsOff,
	"NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK": readTorchSwitch,

	"NET_GDR_LEVEL":    readP2PLevel,
	"NET_FORCE_FLUSH":  onlyZeroIsOff,
	"NET_GDR_READ":     onlyZeroIsOff.orUnset("-2"),
	"DMABUF_ENABLE":    onlyZeroIsOff,
	"PXN_DISABLE":      onlyZeroIsOff,
	"NSOCKS_PERTHREAD": readSocketThreads,
	"SOCKET_NTHREADS":  readSocketThreads,

	"LOW_PRECISION_ENABLE":               onlyOneIsOn,
	"LOW_PRECISION_ENABLE_ALLREDUCE":     onlyOneIsOn,
	"LOW_PRECISION_ENABLE_ALLGATHER":     onlyOneIsOn,
	"LOW_PRECISION_ENABLE_REDUCESCATTER": onlyOneIsOn,
	"LOW_PRECISION_ENABLE_ALLTOALL":      onlyOneIsOn,

	"DDA_ENABLE":                    onlyZeroIsOff,
	"DDA_THRESHOLD":                 readByteLimit,
	"DDA_ALL_REDUCE_FLAT_MAX_BYTES": readByteLimit,
	"DDA_ALL_REDUCE_TREE_MAX_BYTES": readByteLimit,
	"DDA_ALL_GATHER_MAX_BYTES":      readByteLimit,
	"DDA_REDUCE_SCATTER_MAX_BYTES":  readByteLimit,

	"IB_ADDR_FAMILY":          capitals(IPv4, IPv6),
	"IB_ADDR_RANGE":           ignoredUnless(addressRange),
	"IB_ROCE_VERSION_NUM":     readRoCEVersion,
	"IB_FIFO_TC":              readTrafficClass,
	"IB_SL":                   readServiceLevel,
	"IB_PKEY":                 clamped(0, math.MaxUint16),
	"IB_TIMEOUT":              clamped(0, 31),
	"IB_RETRY_CNT":            clamped(0, 7),
	"IB_QPS_PER_CONNECTION":   clamped(1, mostQueuePairs),
	"IB_PCI_RELAXED_ORDERING": readRelaxedOrdering,
	"IB_ADAPTIVE_ROUTING":     onlyZeroIsOff.orUnset("-2"),
	"IB_AR_THRESHOLD":         clamped(0, math.MaxInt32).orUnset("-2"),
	"IB_ECE_ENABLE":           onlyZeroIsOff,

	"TOPO_DUMP_FILE_RANK": readDumpRank,
	"DEBUG":               ignoredUnless(logLevel),
	"DEBUG_SUBSYS":        readSubsystems,
	"COMM_BLOCKING":       readBlocking,
}

// number reads as NCCL reads its numeric parameters. The rule says what becomes of the number, and whether it counts.
func number(advice string, rule func(n int64) (meant int64, counts bool)) reading {
	return func(text string) (string, string) {
		n := strtoll(text)
		meant, counts := rule(n.value)
		switch {
		case n.overflow || !counts:
			return "", advice
		case n.plain && meant == n.value:
			return strconv.FormatInt(meant, 10), ""
		}
		return strconv.FormatInt(meant, 10), advice
	}
}

// orUnset lets one number, NCCL's default for the variable, stand for no value without a warning.
func (r reading) orUnset(unset string) reading {
	return func(text string) (string, string) {
		if text == unset {
			return "", ""
		}
		return r(text)
	}
}

func bit(on bool) int64 {
	if on {
		return 1
	}
	return 0
}

const (
	writeSwitch = "write 0 or 1"
	writeByte   = "write a whole number from 0 to 255"
	writeLimit  = "write a whole number of at least 1"
)

var (
	onlyOneIsOn   = number(writeSwitch, func(n int64) (int64, bool) { return bit(n == 1), true })
	onlyZeroIsOff = number(writeSwitch, func(n int64) (int64, bool) { return bit(n != 0), true })
	readBlocking  = number(writeSwitch, func(n int64) (int64, bool) { return n, n == 0 || n == 1 })

	readGIDIndex = number(writeByte, func(n int64) (int64, bool) { return n, n >= 0 && n <= math.MaxUint8 }).orUnset("-1")
	// The adapter is given the number's last byte.
	readTrafficClass = number(writeByte, func(n int64) (int64, bool) { return n & math.MaxUint8, n != -1 }).orUnset("-1")

	// NCCL keeps these two in 32 bits.
	readMaxCTAs     = number(writeLimit, func(n int64) (int64, bool) { return int64(int32(n)), int32(n) > 0 })
	readMaxChannels = number(writeLimit, func(n int64) (int64, bool) { return max(1, int64(int32(n))), n != -2 }).orUnset("-2")

	readDumpRank = number("write a rank, or -1 for none", func(n int64) (int64, bool) {
		if n < 0 || n > math.MaxInt32 {
			return noRank, true
		}
		return n, true
	})
)

// capitals is for the words that NCCL compares letter for letter.
func capitals(words ...string) reading {
	return func(text string) (string, string) {
		if slices.Contains(words, text) {
			return text, ""
		}
		return "", "write one of " + strings.Join(words, ", ") + ", in capitals"
	}
}

func ignoredUnless[T any](k kind[T]) reading {
	return func(text string) (string, string) {
		if _, err := k.parse(text); err != nil {
			return "", err.Error()
		}
		return text, ""
	}
}

// readTorchSwitch reads as PyTorch reads its own switches.
func readTorchSwitch(text string) (meant, advice string) {
	return strconv.FormatInt(bit(slices.Contains([]string{"1", "y", "yes", "t", "true"}, strings.ToLower(text))), 10), ""
}

func readP2PLevel(text string) (meant, advice string) {
	if text[0] < '0' || text[0] > '9' {
		return capitals(p2pLevels...)(text)
	}
	return number("write one of "+strings.Join(p2pLevels, ", "), func(n int64) (int64, bool) { return n, n <= math.MaxInt32 })(text)
}

// readCTAPolicy takes a digit, or names joined by bars. Only the zero policy means something here.
func readCTAPolicy(text string) (meant, advice string) {
	policies := []string{"DEFAULT", "EFFICIENCY", "ZERO"}
	names := strings.Split(strings.ToUpper(text), "|")
	if digit := int(text[0] - '0'); digit < len(policies) {
		names = policies[digit : digit+1]
	}
	for _, name := range names {
		if slices.Contains(policies, name) {
			meant = strconv.FormatInt(bit(slices.Contains(names, "ZERO")), 10)
		} else {
			advice = "write 0, 1 or 2, or some of " + strings.Join(policies, "|")
		}
	}
	return meant, advice
}

func readSubsystems(text string) (meant, advice string) {
	if text == "^" {
		return "ALL", "write ALL"
	}
	return ignoredUnless(subsystems)(text)
}

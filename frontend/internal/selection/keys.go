package selection

import (
	"fmt"
	"math/bits"
	"strconv"
	"strings"
)

// Call is an all-reduce that Shoal could carry: a built-in operation on an intracommunicator.
type Call struct {
	Count, Bytes, Ranks, Hosts int64
	InPlace                    bool
	Threaded                   bool // under MPI_THREAD_MULTIPLE
	Consecutive                bool // each host's ranks follow one another
}

type test func(Call) bool

func always(Call) bool { return true }
func never(Call) bool  { return false }

// MPICH makes a communicator the parent of others when some ranks share a host.
func isParent(c Call) bool { return c.Hosts < c.Ranks }
func isFlat(c Call) bool   { return !isParent(c) }

var plainTests = map[string]test{
	allReduceKey:                always,
	"comm_type=intra":           always,
	"comm_type=inter":           never,
	"comm_hierarchy=parent":     isParent,
	"comm_hierarchy=flat":       isFlat,
	"comm_hierarchy=node":       isFlat, // MPICH does not tell these three apart
	"comm_hierarchy=node_roots": isFlat,
	"comm_size=pow2":            func(c Call) bool { return c.Ranks&(c.Ranks-1) == 0 },
	"comm_size=node_comm_size":  func(c Call) bool { return c.Hosts == 1 },
	"count<pow2":                func(c Call) bool { return c.Count < 1<<(bits.Len64(uint64(c.Ranks))-1) },
}

var flags = map[string]test{
	"is_commutative":      always,
	"is_op_built_in":      always,
	"is_block_regular":    always,
	"is_sendbuf_inplace":  func(c Call) bool { return c.InPlace },
	"is_node_consecutive": func(c Call) bool { return c.Consecutive },
	"is_multi_threaded":   func(c Call) bool { return c.Threaded },
}

// An average may be a fraction.
var quantities = map[string]func(Call) float64{
	"count":          func(c Call) float64 { return float64(c.Count) },
	"avg_msg_size":   func(c Call) float64 { return float64(c.Bytes) },
	"total_msg_size": func(c Call) float64 { return float64(c.Bytes) * float64(c.Ranks) },
	"comm_size":      func(c Call) float64 { return float64(c.Ranks) },
	"comm_avg_ppn":   func(c Call) float64 { return float64(c.Ranks) / float64(c.Hosts) },
}

func isAny(key string) bool { return key == "any" || strings.HasSuffix(key, "=any") }

// A misspelt all-reduce is none, so that it is refused as an unknown key.
func isOtherCollective(key string) bool {
	name, found := strings.CutPrefix(key, "collective=")
	return found && !isAny(key) && !strings.EqualFold(strings.NewReplacer("_", "", "-", "").Replace(name), "allreduce")
}

func parseTest(key string) (test, error) {
	if isAny(key) {
		return always, nil
	}
	if holds, found := plainTests[key]; found {
		return holds, nil
	}
	if name, answer, _ := strings.Cut(key, "="); flags[name] != nil && (answer == "yes" || answer == "no") {
		flag, wanted := flags[name], answer == "yes"
		return func(c Call) bool { return flag(c) == wanted }, nil
	}
	name, bound, found := strings.Cut(key, "<")
	quantity := quantities[name]
	if !found || quantity == nil {
		return nil, fmt.Errorf("%q is unknown; write a test such as %s, comm_size<8, avg_msg_size<=1024 or any", key, allReduceKey)
	}
	digits, inclusive := strings.CutPrefix(bound, "=")
	number, err := strconv.ParseUint(digits, 10, 63)
	if err != nil {
		return nil, fmt.Errorf("%q needs a whole number, in digits alone and with no unit", key)
	}
	if inclusive {
		return func(c Call) bool { return quantity(c) <= float64(number) }, nil
	}
	return func(c Call) bool { return quantity(c) < float64(number) }, nil
}

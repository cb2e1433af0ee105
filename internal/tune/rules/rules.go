// Package rules reads and writes the rule files of NCCL's and RCCL's tuners.
package rules

import (
	"fmt"
	"math"
	"strings"

	"github.com/shoal/shoal/internal/plan"
)

const (
	// Any stands for every value of a rule's condition, and for the library's own number of channels.
	Any = -1
	// Unlimited is the MaxBytes of a rule without an upper end.
	Unlimited = math.MaxInt
)

// Device is the memory that a rule is for. The zero value is any.
type Device string

// The devices.
const (
	CPU Device = "cpu"
	GPU Device = "gpu"
)

// A Rule makes a choice for the calls that meet all its conditions. Both sizes are inclusive.
type Rule struct {
	Collective         plan.Collective
	MinBytes, MaxBytes int
	Choice
	Channels                          int
	Nodes, Ranks, PipeOps, Registered int
	Device                            Device
	Line                              int
}

// Serves reports whether the rule is for a communicator.
func (r *Rule) Serves(device Device, nodes, ranks int) bool {
	return (r.Device == "" || r.Device == device) && matches(r.Nodes, nodes) && matches(r.Ranks, ranks)
}

// Covers reports whether the rule is for a call of Shoal's. Such a call counts as alone in its group and as
// unregistered, because ranks may differ in both.
func (r *Rule) Covers(c plan.Collective, bytes int) bool {
	return r.Collective == c && r.MinBytes <= bytes && bytes <= r.MaxBytes && matches(r.PipeOps, 1) && matches(r.Registered, 0)
}

func matches(condition, value int) bool { return condition == Any || condition == value }

// String returns the rule as a line of a file.
func (r Rule) String() string {
	maxBytes := r.MaxBytes
	if maxBytes == Unlimited {
		maxBytes = Any
	}
	return fmt.Sprintf("%v,%d,%d,%v,%v,%d,%d,%d,%d,%d", r.Collective, r.MinBytes, maxBytes, r.Algorithm, r.Protocol,
		r.Channels, r.Nodes, r.Ranks, r.PipeOps, r.Registered)
}

// Format returns the text of a file that Parse reads back as the same rules.
func Format(rules []Rule) string {
	var text strings.Builder
	var device Device
	text.WriteString("# collective,minBytes,maxBytes,algorithm,protocol,channels,nodes,ranks,pipeOps,regBuff\n")
	for i, rule := range rules {
		if i == 0 || rule.Device != device {
			fmt.Fprintf(&text, "# shoal-rules %d", version)
			if device = rule.Device; device != "" {
				fmt.Fprintf(&text, " device=%s", device)
			}
			text.WriteString("\n")
		}
		fmt.Fprintln(&text, rule)
	}
	return text.String()
}

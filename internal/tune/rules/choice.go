package rules

import (
	"fmt"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/plan"
)

// Algorithm is one of Shoal's, with its number in package plan, or one that only NCCL has.
type Algorithm uint8

// A Choice leaves open what is zero.
type Choice struct {
	Algorithm Algorithm
	Protocol  plan.Protocol
}

func (c Choice) String() string { return fmt.Sprintf("%v/%v", c.Algorithm, c.Protocol) }

var foreignNames = []string{"collnet_direct", "collnet_chain", "nvls", "nvls_tree"}

// ParseAlgorithm reads a name, ignoring case, dashes and underscores.
func ParseAlgorithm(name string) (Algorithm, error) {
	if i := slices.IndexFunc(foreignNames, func(known string) bool { return bare(known) == bare(name) }); i >= 0 {
		return Algorithm(int(plan.NumAlgorithms) + i), nil
	}
	own, err := plan.ParseAlgorithm(name)
	if err != nil {
		return 0, fmt.Errorf("%w, %s", err, strings.Join(foreignNames, ", "))
	}
	return Algorithm(own), nil
}

var separators = strings.NewReplacer("-", "", "_", "", " ", "")

func bare(name string) string { return separators.Replace(strings.ToLower(name)) }

// InShoal reports whether Shoal has the algorithm.
func (a Algorithm) InShoal() bool { return a < Algorithm(plan.NumAlgorithms) }

func (a Algorithm) String() string {
	if a.InShoal() {
		return plan.Algorithm(a).String()
	}
	return foreignNames[a-Algorithm(plan.NumAlgorithms)]
}

// The dimensions of the table of costs that NCCL shows to a tuner.
const (
	NCCLAlgorithms = 7
	NCCLProtocols  = 3
)

// NCCLCollectives are those that a tuner is asked about, in the order of NCCL's numbers.
var NCCLCollectives = []plan.Collective{plan.Broadcast, plan.Reduce, plan.AllGather, plan.ReduceScatter, plan.AllReduce}

// ChoiceAt returns what an entry of NCCL's table of costs stands for.
func ChoiceAt(entry int) Choice {
	choice := Choice{Protocol: plan.LL + plan.Protocol(entry%NCCLProtocols)}
	switch row := entry / NCCLProtocols; row {
	case 0:
		choice.Algorithm = Algorithm(plan.Tree)
	case 1:
		choice.Algorithm = Algorithm(plan.Ring)
	case NCCLAlgorithms - 1:
		choice.Algorithm = Algorithm(plan.PAT)
	default:
		choice.Algorithm = Algorithm(int(plan.NumAlgorithms) + row - 2)
	}
	return choice
}

// Entries has a bit for each entry of NCCL's table that the choice admits; none for Shoal's own algorithms.
func (c Choice) Entries() (bits uint32) {
	for entry := range NCCLAlgorithms * NCCLProtocols {
		at := ChoiceAt(entry)
		if (c.Algorithm == 0 || c.Algorithm == at.Algorithm) && (c.Protocol == 0 || c.Protocol == at.Protocol) {
			bits |= 1 << entry
		}
	}
	return bits
}

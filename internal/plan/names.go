package plan

import (
	"fmt"
	"slices"
	"strings"
)

// Collective is a pattern of communication. Kernels and peers see these numbers: append only.
type Collective uint8

// The collectives. Barrier runs an all-reduce's plan on no data; Send and Recv need no plan.
const (
	AllReduce Collective = iota
	AllGather
	ReduceScatter
	Broadcast
	Reduce
	AllToAll
	Gather
	Scatter
	Barrier
	Send
	Recv
	NumCollectives
)

// The calls for experts, and the one-sided calls. They have no plan and no part in selection, so tables by collective
// leave them out.
const (
	Dispatch Collective = 25 + iota
	Combine
	CombineGradient
	Put
	PutSignal
	Signal
	WaitSignal
)

// Protocol is the way a receiver learns that a message has arrived.
type Protocol uint8

// The protocols. AnyProtocol leaves the choice open.
const (
	AnyProtocol Protocol = iota
	LL                   // a flag in every 8 bytes
	LL128                // a flag in every cache line
	Simple               // one flag after the whole message
	NumProtocols
)

var (
	collectiveNames = []string{
		"allreduce", "allgather", "reducescatter", "broadcast", "reduce", "alltoall",
		"gather", "scatter", "barrier", "send", "recv",
	}
	algorithmNames = listAlgorithms()
	protocolNames  = []string{"auto", "ll", "ll128", "simple"}
)

func (c Collective) String() string {
	if c >= Dispatch && c <= WaitSignal {
		return [...]string{"dispatch", "combine", "combinegradient", "put", "putsignal", "signal", "waitsignal"}[c-Dispatch]
	}
	return nameOf("collective", collectiveNames, c)
}

func (a Algorithm) String() string { return nameOf("algorithm", algorithmNames, a) }
func (p Protocol) String() string  { return nameOf("protocol", protocolNames, p) }

// ParseCollective reads a collective's name, ignoring case, dashes and underscores.
func ParseCollective(name string) (Collective, error) {
	return parse[Collective]("collective", collectiveNames, name)
}

// ParseAlgorithm reads an algorithm's name, ignoring case, dashes and underscores.
func ParseAlgorithm(name string) (Algorithm, error) {
	return parse[Algorithm]("algorithm", algorithmNames, name)
}

// ParseProtocol reads a protocol's name, ignoring case.
func ParseProtocol(name string) (Protocol, error) {
	return parse[Protocol]("protocol", protocolNames, name)
}

// Reduces reports whether the collective combines elements.
func (c Collective) Reduces() bool { return c == AllReduce || c == ReduceScatter || c == Reduce }

// Rooted reports whether the collective has a root.
func (c Collective) Rooted() bool {
	return c == Broadcast || c == Reduce || c == Gather || c == Scatter
}

// Parts returns how many parts the input and the output have among the given number of ranks.
func (c Collective) Parts(ranks int) (input, output int) {
	input, output = 1, 1
	if c == ReduceScatter || c == AllToAll || c == Scatter {
		input = ranks
	}
	if c == AllGather || c == AllToAll || c == Gather {
		output = ranks
	}
	return input, output
}

func nameOf[T ~uint8](kind string, names []string, value T) string {
	if int(value) < len(names) {
		return names[value]
	}
	return fmt.Sprintf("%s(%d)", kind, uint8(value))
}

var separators = strings.NewReplacer("-", "", "_", "")

func parse[T ~uint8](kind string, names []string, name string) (T, error) {
	wanted := separators.Replace(strings.ToLower(strings.TrimSpace(name)))
	i := slices.IndexFunc(names, func(known string) bool { return separators.Replace(known) == wanted })
	if i < 0 {
		return 0, fmt.Errorf("unknown %s %q: use one of %s", kind, name, strings.Join(names, ", "))
	}
	return T(i), nil
}

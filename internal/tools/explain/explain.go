// Package explain describes plans for people: their steps, and the bytes that they move.
package explain

import (
	"fmt"
	"math"
	"slices"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/msccl"
	"github.com/shoal/shoal/internal/plan/verify"
)

// MaxRanks bounds the built-in plans that are explained, since every rank's share is verified.
const MaxRanks = 512

// Summary describes a verified plan as a whole.
type Summary struct {
	Name       string `json:"name"`
	Collective string `json:"collective"`
	Ranks      int    `json:"ranks"`
	Root       *int   `json:"root,omitempty"`
	Channels   int    `json:"lanes"`
	Steps      int    `json:"steps"` // of the longest channel
	Slices     int    `json:"slices"`
	Scratch    int    `json:"scratch_chunks"`
	RankOrder  *bool  `json:"rank_order,omitempty"` // for collectives that reduce
	*Conditions
}

// Conditions says how an MSCCL file asks to be used.
type Conditions struct {
	Dialect  string `json:"dialect"`
	Protocol string `json:"protocol"`
	MinBytes int64  `json:"min_bytes"`
	MaxBytes *int64 `json:"max_bytes"` // inclusive; null for no limit
}

// Explanation is a plan's traffic on every rank, and its steps on one.
type Explanation struct {
	Summary
	Bytes      int       `json:"bytes"` // of the larger buffer
	ChunkBytes int       `json:"chunk_bytes"`
	Traffic    []Traffic `json:"traffic"`
	Rank       int       `json:"rank"`
	Program    []Step    `json:"program"`
}

// Traffic is what one rank exchanges with all others.
type Traffic struct {
	Rank     int `json:"rank"`
	Peers    int `json:"peers"`
	Sent     int `json:"sent_bytes"`
	Received int `json:"received_bytes"`
	// Remote is the part of Sent that leaves the rank's host, if hosts were given.
	Remote *int `json:"remote_bytes,omitempty"`
}

// Step is a step of the explained rank.
type Step struct {
	Channel int      `json:"lane"`
	Step    int      `json:"step"`
	Lag     int      `json:"lag"`
	Sent    int      `json:"sent_bytes"`
	Moves   []string `json:"moves"`
}

// View chooses the size of the larger buffer, and the rank whose steps are listed.
type View struct{ Bytes, Rank int }

// File explains the plan that an MSCCL file is lowered to.
func File(path string, view View) (*Explanation, error) {
	p, summary, err := open(path)
	if err != nil {
		return nil, err
	}
	return describe(p, summary, nil, view)
}

// BuiltIn explains a built-in plan.
func BuiltIn(spec plan.Spec, view View) (*Explanation, error) {
	if spec.Ranks > MaxRanks {
		return nil, fmt.Errorf("%d ranks are too many to explain: use at most %d", spec.Ranks, MaxRanks)
	}
	if spec.Algorithm == plan.Ring && spec.Ranks > 0 {
		// Each channel of a ring has about as many steps as there are pairs of ranks.
		if most := MaxRanks * MaxRanks / (spec.Ranks * spec.Ranks); most < plan.MaxChannels && spec.Channels > most {
			return nil, fmt.Errorf("%d channels are too many to explain on %d ranks: use at most %d", spec.Channels, spec.Ranks, most)
		}
	}
	p, err := plan.BuildAll(spec)
	if err != nil {
		return nil, err
	}
	summary, err := summarize(p)
	if err != nil {
		return nil, err
	}
	return describe(p, summary, spec.Hosts, view)
}

// Hosts returns each rank's host, for hosts of the given sizes that hold consecutive ranks.
func Hosts(sizes []int) ([]int, error) {
	var hosts []int
	for host, size := range sizes {
		if size < 1 || size > MaxRanks-len(hosts) {
			return nil, fmt.Errorf("give every host at least 1 rank, and at most %d in all", MaxRanks)
		}
		hosts = append(hosts, slices.Repeat([]int{host}, size)...)
	}
	return hosts, nil
}

func open(path string) (*plan.Plan, Summary, error) {
	a, err := msccl.Open(path)
	if err != nil {
		return nil, Summary{}, err
	}
	summary, err := summarize(a.Plan)
	summary.Conditions = &Conditions{Dialect: string(a.Dialect), Protocol: a.Protocol.String(), MinBytes: a.Sizes.Min}
	if a.Sizes.Max != math.MaxInt64 {
		summary.MaxBytes = &a.Sizes.Max
	}
	return a.Plan, summary, err
}

func summarize(p *plan.Plan) (Summary, error) {
	report, err := verify.Inspect(p)
	if err != nil {
		return Summary{}, err
	}
	first := p.Programs[0]
	s := Summary{
		Name: p.Name, Collective: p.Collective.String(), Ranks: len(p.Programs),
		Channels: len(first.Channels), Slices: first.ChunksPerPart, Scratch: first.Scratch,
	}
	if p.Collective.Rooted() {
		s.Root = &p.Root
	}
	if p.Collective.Reduces() {
		s.RankOrder = &report.RankOrder
	}
	for _, program := range p.Programs {
		for _, channel := range program.Channels {
			s.Steps = max(s.Steps, len(channel))
		}
	}
	return s, nil
}

func describe(p *plan.Plan, summary Summary, hosts []int, view View) (*Explanation, error) {
	ranks := len(p.Programs)
	if view.Rank < 0 || view.Rank >= ranks {
		return nil, fmt.Errorf("rank %d does not exist: use 0 to %d", view.Rank, ranks-1)
	}
	if most := math.MaxInt / (2 * MaxRanks); view.Bytes < 0 || view.Bytes > most {
		return nil, fmt.Errorf("cannot explain %d bytes: use 0 to %d", view.Bytes, most)
	}
	input, output := p.Collective.Parts(ranks)
	chunks := max(input, output) * summary.Slices
	bytesOf := func(count int) int { return count*(view.Bytes/chunks) + count*(view.Bytes%chunks)/chunks }

	e := &Explanation{Summary: summary, Bytes: view.Bytes, ChunkBytes: bytesOf(1), Rank: view.Rank, Program: []Step{}}
	for rank := range ranks {
		e.Traffic = append(e.Traffic, trafficOf(p, rank, hosts, bytesOf))
	}
	for index, channel := range p.Programs[view.Rank].Channels {
		for i, step := range channel {
			described, messages := Step{Channel: index, Step: i, Lag: step.Lag}, 0
			for _, move := range step.Moves {
				described.Moves = append(described.Moves, move.String())
				for _, target := range move.To {
					if target.Place == plan.Wire {
						messages++
					}
				}
			}
			described.Sent = bytesOf(messages)
			e.Program = append(e.Program, described)
		}
	}
	return e, nil
}

func trafficOf(p *plan.Plan, rank int, hosts []int, bytesOf func(chunks int) int) Traffic {
	var peers, sent, received, remote int
	to, from := p.Programs[rank].Traffic(len(p.Programs), nil)
	for peer := range to {
		sent, received = sent+to[peer], received+from[peer]
		if to[peer]+from[peer] > 0 {
			peers++
		}
		if hosts != nil && hosts[peer] != hosts[rank] {
			remote += to[peer]
		}
	}
	t := Traffic{Rank: rank, Peers: peers, Sent: bytesOf(sent), Received: bytesOf(received)}
	if hosts != nil {
		t.Remote = new(bytesOf(remote))
	}
	return t
}

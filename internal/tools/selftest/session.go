// Package selftest checks every path between a machine's GPUs, or between a job's hosts, for right results and for speed.
package selftest

import (
	"fmt"
	"slices"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/tools/bench"
	"github.com/shoal/shoal/internal/topo"
)

// Path is how ranks reach each other's memory.
type Path string

// The paths.
const (
	PeerAccess Path = "peer"        // ranks in one process
	IPC        Path = "ipc"         // a process for each
	SharedHost Path = "shared-host" // a process for each, with queues in host memory, as between GPUs without peer access
	Network    Path = "staged"      // a process for each, through the proxy and sockets, as between hosts
)

func (p Path) usesPeerMemory() bool { return p == PeerAccess || p == IPC }

// Session is one communicator. Each has processes of its own, so that a fault spoils no other.
type Session struct {
	Path  Path  `json:"path"`
	GPUs  []int `json:"gpus"`  // each rank's ordinal
	Bytes int   `json:"bytes"` // of the largest call
	// Full adds the other collectives and types to the all-reduces.
	Full bool `json:"full"`
}

func (s Session) String() string { return fmt.Sprintf("GPUs %v over the %s path", s.GPUs, s.Path) }

// The bounds of Session.Bytes.
const (
	LeastBytes   = 16 << 10
	DefaultBytes = 64 << 20
)

// mostGPUsInAllPairs keeps a machine of 64 partitions from needing 2,016 pairs.
const mostGPUsInAllPairs = 16

// Plan lists the sessions for the GPUs with these bus ids. Ranks share a lone GPU.
func Plan(busIDs []string, bytes int) (sessions []Session) {
	all := []int{0, 0}
	if len(busIDs) > 1 {
		all = nil
		for ordinal := range busIDs {
			all = append(all, ordinal)
		}
	}
	for _, path := range []Path{PeerAccess, IPC} {
		for _, pair := range pairs(busIDs) {
			sessions = append(sessions, Session{Path: path, GPUs: pair, Bytes: bytes})
		}
		sessions = append(sessions, Session{path, all, bytes, true})
	}
	// These paths are slow.
	return append(sessions, Session{SharedHost, all, min(bytes, 16<<20), true}, Session{Network, all, min(bytes, 4<<20), true})
}

// pairs leaves out a pair that is the whole machine. Among many partitions, the first of each package is paired
// with its siblings and with the other firsts, which covers every GPU and every link between packages.
func pairs(busIDs []string) (pairs [][]int) {
	if len(busIDs) <= 2 {
		return nil
	}
	first := func(i int) int {
		return slices.IndexFunc(busIDs, func(id string) bool { return topo.FunctionZero(id) == topo.FunctionZero(busIDs[i]) })
	}
	for a := range busIDs {
		for b := a + 1; b < len(busIDs); b++ {
			if len(busIDs) <= mostGPUsInAllPairs || first(a) == a && (first(b) == a || first(b) == b) {
				pairs = append(pairs, []int{a, b})
			}
		}
	}
	return pairs
}

// trial is one call to time and check.
type trial struct {
	bench.Workload
	algorithm  plan.Algorithm
	protocol   plan.Protocol
	role       string
	registered bool
}

// The roles of trials whose times the report shows.
const (
	latencyRole   = "latency"
	bandwidthRole = "bandwidth"
	exchangeRole  = "exchange"
)

func (s Session) trials() []trial {
	sized := func(c plan.Collective, t reduce.Type, bytes int) bench.Workload {
		return bench.Workload{Collective: c, Type: t, Op: reduce.Sum, Ranks: len(s.GPUs)}.Sized(bytes)
	}
	// A size that nothing divides leaves an unaligned end in every slice.
	odd := s.Bytes/64 + 4*1021
	trials := []trial{
		{Workload: sized(plan.AllReduce, reduce.Float32, 1<<10), role: latencyRole},
		{Workload: sized(plan.AllReduce, reduce.Float32, s.Bytes), role: bandwidthRole},
		{Workload: sized(bench.SendRecv, reduce.Float32, s.Bytes), role: exchangeRole},
	}
	for entry := range algo.All() {
		for protocol := plan.LL; protocol <= plan.Simple; protocol++ {
			if entry.Supports(plan.AllReduce) && (s.Path != Network || protocol == plan.Simple) {
				trials = append(trials, trial{Workload: sized(plan.AllReduce, reduce.Float32, odd), algorithm: entry.Plan, protocol: protocol})
			}
		}
	}
	if s.Full {
		for _, c := range []plan.Collective{plan.AllGather, plan.ReduceScatter, plan.Broadcast, plan.Reduce, plan.AllToAll, plan.Gather, plan.Scatter} {
			trials = append(trials, trial{Workload: sized(c, reduce.Float32, odd)})
		}
		for _, t := range []reduce.Type{reduce.BFloat16, reduce.Float16, reduce.Int64} {
			trials = append(trials, trial{Workload: sized(plan.AllReduce, t, odd)})
		}
	}
	// It comes last, because the buffers stay registered.
	return append(trials, trial{Workload: sized(plan.AllReduce, reduce.Float32, s.Bytes), registered: true})
}

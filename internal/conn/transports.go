package conn

import (
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
)

// maxFusedHost is the most ranks of a host whose operands, and a rail's, fit one round of the two-shot kernel.
const maxFusedHost = 32

// Transports is what joins each pair of ranks. It is the same on every rank, and in both directions. Only the pairs of
// a machine are listed, since the network joins all others.
type Transports struct {
	// Both are by rank. A row is by seat, which is a place in the rank's machine.
	machines [][]int
	rows     [][]algo.Transport
}

// machinesOf returns, for each rank, the ranks of its machine. A machine with more than kernels.MaxMembers counts as
// several.
func machinesOf(machineOf []int) [][]int {
	members := map[int][]int{}
	for rank, machine := range machineOf {
		members[machine] = append(members[machine], rank)
	}
	machines := make([][]int, len(machineOf))
	for _, all := range members {
		for ranks := range slices.Chunk(all, kernels.MaxMembers) {
			for _, rank := range ranks {
				machines[rank] = ranks
			}
		}
	}
	return machines
}

// NewTransports takes each rank's machine, by any numbering. It asks each rank of a pair on one machine for its view,
// and gives the pair the farther of the two.
func NewTransports(machineOf []int, view func(rank, peer int) algo.Transport) Transports {
	t := Transports{machines: machinesOf(machineOf), rows: make([][]algo.Transport, len(machineOf))}
	for rank, machine := range t.machines {
		t.rows[rank] = make([]algo.Transport, len(machine))
		for seat, peer := range machine {
			t.rows[rank][seat] = max(view(rank, peer), view(peer, rank))
		}
	}
	return t
}

// Machine lists the ranks of a rank's machine, by seat.
func (t Transports) Machine(rank int) []int { return t.machines[rank] }

// Between returns the transport of a pair.
func (t Transports) Between(rank, peer int) algo.Transport {
	if seat, near := slices.BinarySearch(t.machines[rank], peer); near {
		return t.rows[rank][seat]
	}
	return algo.Network
}

// Used says which transports join some pair of ranks.
func (t Transports) Used() (used TransportSet) {
	used[algo.Network] = len(t.machines[0]) < len(t.machines)
	for rank, row := range t.rows {
		for seat, transport := range row {
			used[transport] = used[transport] || t.machines[rank][seat] != rank
		}
	}
	return used
}

// Peers lists the other ranks of a rank's machine that one of the transports joins to it.
func (t Transports) Peers(rank int, among ...algo.Transport) (peers []int) {
	for seat, peer := range t.machines[rank] {
		if peer != rank && slices.Contains(among, t.rows[rank][seat]) {
			peers = append(peers, peer)
		}
	}
	return peers
}

// distant counts the ranks that only the network joins to a rank.
func (t Transports) distant(rank int) int {
	return len(t.machines) - len(t.machines[rank]) + len(t.Peers(rank, algo.Network))
}

// Domains numbers the sets of ranks in which no pair needs the network. It returns nil if there is one.
func (t Transports) Domains() []int {
	domains, count := make([]int, len(t.machines)), 0
	for rank, machine := range t.machines {
		earlier := machine[:slices.Index(machine, rank)]
		joins := func(member int) bool {
			return !slices.ContainsFunc(earlier, func(peer int) bool {
				return domains[peer] == domains[member] && t.Between(rank, peer) == algo.Network
			})
		}
		if i := slices.IndexFunc(earlier, joins); i >= 0 {
			domains[rank] = domains[earlier[i]]
		} else {
			domains[rank], count = count, count+1
		}
	}
	if count == 1 {
		return nil
	}
	return domains
}

// hostRanks returns the size of the domains, if the two-shot kernel can run across them, or else zero. They must be runs
// of equally many ranks that only the network joins, and in which kernels may read their peers' memory.
func (t Transports) hostRanks() int {
	size, used := len(t.machines)-t.distant(0), t.Used()
	if !used[algo.Network] || used[algo.PCIe] || used[algo.Fabric] == used[algo.SharedHost] || size > maxFusedHost {
		return 0
	}
	for rank := range t.machines {
		near := t.Peers(rank, algo.Fabric, algo.SharedHost)
		if len(near) != size-1 || slices.ContainsFunc(near, func(peer int) bool { return peer/size != rank/size }) {
			return 0
		}
	}
	return size
}

// TransportSet says of each transport whether it is in the set.
type TransportSet [algo.NumTransports]bool

var transportNames = [algo.NumTransports]string{
	algo.Fabric: "fabric", algo.PCIe: "pcie", algo.SharedHost: "shared-host", algo.Network: "network",
}

// descriptions names every set of transports, so that String allocates nothing.
var descriptions = func() (all [1 << algo.NumTransports]string) {
	for bits := range all {
		var names []string
		for transport, name := range transportNames {
			if bits>>transport&1 != 0 {
				names = append(names, name)
			}
		}
		all[bits] = strings.Join(names, "+")
	}
	return all
}()

func (set TransportSet) String() string {
	bits := 0
	for transport, used := range set {
		if used {
			bits |= 1 << transport
		}
	}
	return descriptions[bits]
}

package health

import "slices"

// MostAwaited is how many of the ranks that hold up another are listed for people to read.
const MostAwaited = 64

// WaitGraph says who holds up whom. Thousands of ranks may wait in one collective, so it works out only once who
// has not made it.
type WaitGraph struct {
	reports Reports
	lacking map[collective][]int
}

type collective struct {
	track  Track
	number uint64
}

// WaitGraph returns the graph of the reports' waits.
func (reports Reports) WaitGraph() WaitGraph { return WaitGraph{reports, map[collective][]int{}} }

// Awaited returns the lowest of the ranks that hold a rank up. For a collective these are all that have not made it,
// not just the neighbour whose message is due.
func (g WaitGraph) Awaited(rank, most int) (ranks []int) {
	for _, wait := range g.reports[rank].Waits {
		holding := g.holdingUp(rank, wait)
		ranks = append(ranks, holding[:min(len(holding), most)]...)
	}
	slices.Sort(ranks)
	ranks = slices.Compact(ranks)
	return ranks[:min(len(ranks), most)]
}

func (g WaitGraph) holdingUp(rank int, wait Wait) []int {
	if lacking := g.lackingIn(wait); len(lacking) > 0 {
		return lacking
	}
	if wait.Peer != rank || !wait.Track.collective() {
		return []int{wait.Peer}
	}
	return nil
}

// lackingIn returns the ranks that are not known to have made the collective, if the wait is in one.
func (g WaitGraph) lackingIn(wait Wait) []int {
	if !wait.Track.collective() {
		return nil
	}
	ranks, known := g.lacking[collective{wait.Track, wait.Number}]
	if !known {
		for rank, r := range g.reports {
			if r == nil || !r.made(wait.Track, wait.Number) {
				ranks = append(ranks, rank)
			}
		}
		g.lacking[collective{wait.Track, wait.Number}] = ranks
	}
	return ranks
}

// follow walks from some ranks to everyone that they depend on, and sorts them into those that wait for
// nobody, which are to blame, and those that are blocked themselves.
func (g WaitGraph) follow(start ...int) (idle, blocked []int) {
	seen, followed := make([]bool, len(g.reports)), map[collective]bool{}
	for queue := slices.Clone(start); len(queue) > 0; queue = queue[1:] {
		rank := queue[0]
		switch {
		case seen[rank]:
		case g.reports[rank] == nil || len(g.reports[rank].Waits) == 0:
			idle = append(idle, rank)
		default:
			blocked = append(blocked, rank)
			for _, wait := range g.reports[rank].Waits {
				if call := (collective{wait.Track, wait.Number}); !followed[call] {
					followed[call] = len(g.lackingIn(wait)) > 0
					queue = append(queue, g.holdingUp(rank, wait)...)
				}
			}
		}
		seen[rank] = true
	}
	slices.Sort(idle)
	slices.Sort(blocked)
	return idle, blocked
}

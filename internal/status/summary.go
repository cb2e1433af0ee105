package status

import (
	"cmp"
	"slices"
	"time"

	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/health"
)

// Summary is what shoal status prints.
type Summary struct {
	Jobs          []Job          `json:"jobs"`
	Communicators []Communicator `json:"communicators"`
	// Silent holds the processes that did not answer, and that no communicator accounts for.
	Silent []int `json:"silent_pids"`
}

// Communicator is the state of all its ranks, on any host.
type Communicator struct {
	Name string `json:"name"`
	// Group is the name that the program has given it, if any.
	Group string `json:"group"`
	Error string `json:"error,omitempty"`
	// Warning names the ranks that have kept others waiting for SHOAL_WARN_AFTER, while they do.
	Warning string `json:"warning,omitempty"`
	Ranks   []Rank `json:"ranks"`
	// DelayedCalls is how many of the recent collectives one rank came late to.
	DelayedCalls int `json:"delayed_calls"`
}

// Rank is the state of one rank.
type Rank struct {
	// Rank is the number in the communicator, as are those of WaitingFor. JobRank is the one in the whole job.
	Rank    int    `json:"rank"`
	JobRank int    `json:"job_rank"`
	Host    string `json:"host"`
	PID     int    `json:"pid"`
	State   string `json:"state"`
	// Call is the one that the rank is in, or else its last.
	Call          string  `json:"call"`
	WaitingFor    []int   `json:"waiting_for"`
	Collectives   uint64  `json:"collectives"`
	Transfers     uint64  `json:"transfers"`
	WaitedSeconds float64 `json:"waited_s"`
	health.Lateness
}

// Summarize works out who waits for whom, and who is late.
func (f Findings) Summarize() Summary {
	summary := Summary{Jobs: f.Jobs(), Communicators: []Communicator{}, Silent: append([]int{}, f.Silent...)}
	for _, survey := range f.Surveys {
		c := Communicator{Name: survey.Name, Group: survey.Label}
		var lateness []health.Lateness
		lateness, c.DelayedCalls = survey.Reports.Lateness()
		graph := survey.Reports.WaitGraph()
		for rank, r := range survey.Reports {
			who := survey.Ranks[rank]
			state := Rank{Rank: rank, JobRank: who.JobRank, Host: who.Host, PID: who.PID, State: "silent", WaitingFor: []int{}, Lateness: lateness[rank]}
			if r == nil {
				summary.Silent = slices.DeleteFunc(summary.Silent, func(pid int) bool { return pid == who.PID })
			} else if state.describe(r, graph); r.Fault != nil {
				c.Error = cmp.Or(c.Error, r.Fault.Error())
			} else {
				c.Warning = cmp.Or(c.Warning, r.Late)
			}
			state.Call = fault.Translate(state.Call, func(rank int) fault.Culprit { return mention(survey, rank) })
			c.Ranks = append(c.Ranks, state)
		}
		summary.Communicators = append(summary.Communicators, c)
	}
	return summary
}

func mention(survey health.Survey, rank int) fault.Culprit {
	if rank >= len(survey.Ranks) {
		return fault.Culprit{Rank: rank, JobRank: rank}
	}
	return fault.Culprit{Rank: rank, JobRank: survey.Ranks[rank].JobRank}
}

func (s *Rank) describe(r *health.Report, graph health.WaitGraph) {
	s.Collectives, s.Transfers = r.Counts()
	s.WaitedSeconds = r.Waited.Round(time.Millisecond).Seconds()
	s.State, s.Call = "running", r.Running()
	if s.Call == "" {
		s.State, s.Call = "between calls", r.LastCalls()
	}
	switch {
	case r.Closed:
		s.State = "closed"
	case r.Fault != nil:
		s.State = "failed"
	case len(r.Waits) > 0:
		s.State, s.WaitingFor = "waiting", append(s.WaitingFor, graph.Awaited(s.Rank, health.MostAwaited)...)
	}
}

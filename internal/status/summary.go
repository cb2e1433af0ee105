package status

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/shoal/shoal/internal/health"
)

// Summary is what shoal status prints.
type Summary struct {
	Communicators []Communicator `json:"communicators"`
	// Silent holds the processes that did not answer, and that no communicator accounts for.
	Silent []int `json:"silent_pids"`
}

// Communicator is the state of all its ranks, on any host.
type Communicator struct {
	Name  string `json:"name"`
	Error string `json:"error,omitempty"`
	// Warning names the ranks that have kept others waiting for SHOAL_WARN_AFTER, while they do.
	Warning string `json:"warning,omitempty"`
	Ranks   []Rank `json:"ranks"`
	// DelayedCalls is how many of the recent collectives one rank came late to.
	DelayedCalls int `json:"delayed_calls"`
}

// Rank is the state of one rank.
type Rank struct {
	Rank  int    `json:"rank"`
	Host  string `json:"host"`
	PID   int    `json:"pid"`
	State string `json:"state"`
	// Call is the one that the rank is in, or else its last.
	Call          string  `json:"call"`
	WaitingFor    []int   `json:"waiting_for"`
	Collectives   uint64  `json:"collectives"`
	Transfers     uint64  `json:"transfers"`
	WaitedSeconds float64 `json:"waited_s"`
	Lateness
}

// Summarize works out who waits for whom, and who is late.
func (f Findings) Summarize() Summary {
	summary := Summary{Communicators: []Communicator{}, Silent: append([]int{}, f.Silent...)}
	for _, survey := range f.Surveys {
		c := Communicator{Name: survey.Name}
		var lateness []Lateness
		lateness, c.DelayedCalls = measureLateness(survey.Reports)
		graph := survey.Reports.WaitGraph()
		for rank, r := range survey.Reports {
			who := survey.Ranks[rank]
			state := Rank{Rank: rank, Host: who.Host, PID: who.PID, State: "silent", WaitingFor: []int{}, Lateness: lateness[rank]}
			if r == nil {
				summary.Silent = slices.DeleteFunc(summary.Silent, func(pid int) bool { return pid == who.PID })
			} else if state.describe(r, graph); r.Fault != nil {
				c.Error = cmp.Or(c.Error, r.Fault.Error())
			} else {
				c.Warning = cmp.Or(c.Warning, r.Late)
			}
			c.Ranks = append(c.Ranks, state)
		}
		summary.Communicators = append(summary.Communicators, c)
	}
	return summary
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

func (s Summary) String() string {
	var parts []string
	for _, c := range s.Communicators {
		parts = append(parts, c.String())
	}
	for _, pid := range s.Silent {
		parts = append(parts, fmt.Sprintf("Process %d does not answer: it is frozen, or has another version of Shoal.", pid))
	}
	if len(parts) == 0 {
		return "No communicator of this user is open on this host. For a job in a container, run this in the container."
	}
	return strings.Join(parts, "\n\n")
}

func (c Communicator) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "Communicator %s, size %d\n", c.Name, len(c.Ranks))
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "RANK\tHOST\tPID\tSTATE\tWAITED\tCURRENT OR LAST CALL")
	for _, r := range c.Ranks {
		state := r.State
		if len(r.WaitingFor) > 0 {
			state += " for " + strings.Trim(fmt.Sprint(r.WaitingFor), "[]")
		}
		fmt.Fprintf(table, "%d\t%s\t%d\t%s\t%.1fs\t%s\n", r.Rank, r.Host, r.PID, state, r.WaitedSeconds, r.Call)
	}
	_ = table.Flush() // a Builder cannot fail
	for _, r := range c.Ranks {
		if r.Habitual {
			fmt.Fprintf(&text, "Rank %d is habitually late: it came last to %d of %d recent calls that were held up, by %v on average.\n",
				r.Rank, r.LateCalls, c.DelayedCalls, time.Duration(r.MeanDelayMicroseconds)*time.Microsecond)
		}
	}
	if c.Warning != "" {
		fmt.Fprintln(&text, "Late:", c.Warning)
	}
	if c.Error != "" {
		fmt.Fprintln(&text, "Failed:", c.Error)
	}
	return strings.TrimSuffix(text.String(), "\n")
}

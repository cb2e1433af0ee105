package status

import (
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"
)

// String has each job's communicators, and then its verdict.
func (s Summary) String() string {
	return s.text(func(job Job) (parts []string) {
		for _, c := range s.communicatorsOf(job) {
			parts = append(parts, c.String()+c.remarks(len(job.Communicators) == 1))
		}
		return append(parts, job.String())
	})
}

// Brief is for a screen: it has each job's verdict first, and only the communicators in which a culprit is missed.
func (s Summary) Brief() string {
	return s.text(func(job Job) []string {
		all := s.communicatorsOf(job)
		parts := []string{job.String()}
		for _, c := range all {
			if len(all) == 1 || c.involves(job.Culprits) {
				parts = append(parts, c.String())
			}
		}
		if hidden := len(all) + 1 - len(parts); hidden > 0 {
			parts = append(parts, fmt.Sprintf("Not shown: %d of the job's %d communicators on this host.", hidden, len(all)))
		}
		return parts
	})
}

func (s Summary) text(describe func(Job) []string) string {
	var parts []string
	for _, job := range s.Jobs {
		parts = append(parts, describe(job)...)
	}
	for _, pid := range s.Silent {
		parts = append(parts, fmt.Sprintf("Process %d does not answer: it is frozen, or has another version of Shoal.", pid))
	}
	if len(parts) == 0 {
		return "No communicator of this user is open on this host. For a job in a container, run this in the container."
	}
	return strings.Join(parts, "\n\n")
}

func (s Summary) communicatorsOf(job Job) []Communicator {
	return slices.DeleteFunc(slices.Clone(s.Communicators), func(c Communicator) bool { return !slices.Contains(job.Communicators, c.Name) })
}

func (c Communicator) involves(culprits []Culprit) bool {
	troubled := c.Error != "" || slices.ContainsFunc(c.Ranks, func(r Rank) bool { return len(r.WaitingFor) > 0 || r.Habitual })
	return troubled && slices.ContainsFunc(c.Ranks, func(r Rank) bool {
		return slices.ContainsFunc(culprits, func(culprit Culprit) bool { return culprit.JobRank == r.JobRank && culprit.PID == r.PID })
	})
}

// String is a table of the ranks, under their numbers in the job.
func (c Communicator) String() string {
	var text strings.Builder
	if c.Group == "" {
		fmt.Fprintf(&text, "Communicator %s, size %d\n", c.Name, len(c.Ranks))
	} else {
		fmt.Fprintf(&text, "Group %q (communicator %s), size %d\n", c.Group, c.Name, len(c.Ranks))
	}
	renumbered := slices.ContainsFunc(c.Ranks, func(r Rank) bool { return r.Rank != r.JobRank })
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	row := func(rank, member any, rest string) {
		if fmt.Fprint(table, rank, "\t"); renumbered {
			fmt.Fprint(table, member, "\t")
		}
		fmt.Fprintln(table, rest)
	}
	row("RANK", "MEMBER", "HOST\tPID\tSTATE\tWAITED\tCURRENT OR LAST CALL")
	for _, r := range c.Ranks {
		state := r.State
		for i, awaited := range r.WaitingFor {
			if i == 0 {
				state += " for"
			}
			state += fmt.Sprint(" ", c.Ranks[awaited].JobRank)
		}
		row(r.JobRank, r.Rank, fmt.Sprintf("%s\t%d\t%s\t%.1fs\t%s", r.Host, r.PID, state, r.WaitedSeconds, r.Call))
	}
	_ = table.Flush() // a Builder cannot fail
	return strings.TrimSuffix(text.String(), "\n")
}

// remarks leaves habits to the verdict unless the communicator is alone: a rank is often late only because it has been
// kept waiting in another.
func (c Communicator) remarks(alone bool) (text string) {
	for _, r := range c.Ranks {
		if r.Habitual && alone {
			text += fmt.Sprintf("\nRank %d %s.", r.JobRank, r.Habit(c.DelayedCalls))
		}
	}
	if c.Warning != "" {
		text += "\nLate: " + c.Warning
	}
	if c.Error != "" {
		text += "\nFailed: " + c.Error
	}
	return text
}

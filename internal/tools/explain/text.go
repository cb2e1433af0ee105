package explain

import (
	"fmt"
	"strings"
	"text/tabwriter"
)

func (s Summary) String() string {
	text := fmt.Sprintf("%s: %s on %s", s.Name, s.Collective, count(s.Ranks, "rank"))
	if s.Root != nil {
		text += fmt.Sprintf(", root %d", *s.Root)
	}
	if s.Conditions != nil {
		sizes := fmt.Sprintf("%d bytes or more", s.MinBytes)
		if s.MaxBytes != nil {
			sizes = fmt.Sprintf("%d to %d bytes", s.MinBytes, *s.MaxBytes)
		}
		text += fmt.Sprintf(", %s, %s (%s dialect)", s.Protocol, sizes, s.Dialect)
	}
	return text
}

func (v Verdicts) String() string {
	lines := make([]string, len(v.Files))
	for i, file := range v.Files {
		if file.OK {
			lines[i] = fmt.Sprintf("ok       %s: %s", file.File, file.Summary)
		} else {
			lines[i] = "refused  " + file.Error
		}
	}
	return strings.Join(lines, "\n")
}

func (e *Explanation) String() string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	line := func(format string, args ...any) { _, _ = fmt.Fprintf(table, format+"\n", args...) }

	line("%s", e.Summary)
	line("%s of up to %s; %s per part; %s per lane",
		count(e.Channels, "lane"), count(e.Steps, "step"), count(e.Slices, "slice"), count(e.Scratch, "scratch chunk"))
	if e.RankOrder != nil && *e.RankOrder {
		line("Sums add in rank order and round once.")
	} else if e.RankOrder != nil {
		line("All ranks get the same bits, but not those of one sum in rank order.")
	}

	line("\nBytes moved for a buffer of %d, in chunks of %d:", e.Bytes, e.ChunkBytes)
	header := "rank\tpeers\tsent\treceived"
	if e.Traffic[0].Remote != nil {
		header += "\tsent to other hosts"
	}
	line("%s", header)
	for _, t := range e.Traffic {
		row := fmt.Sprintf("%d\t%d\t%d\t%d", t.Rank, t.Peers, t.Sent, t.Received)
		if t.Remote != nil {
			row += fmt.Sprintf("\t%d", *t.Remote)
		}
		line("%s", row)
	}

	line("\nSteps of rank %d:", e.Rank)
	line("lane\tstep\tlag\tsent\tmoves")
	for _, s := range e.Program {
		line("%d\t%d\t%d\t%d\t%s", s.Channel, s.Step, s.Lag, s.Sent, strings.Join(s.Moves, "\n\t\t\t\t"))
	}
	_ = table.Flush() // a strings.Builder does not fail
	return strings.TrimSuffix(text.String(), "\n")
}

func count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}

// Package benchlog reads what benchmarks print: the logs of nccl-tests, rccl-tests and shoal bench,
// and tables with a column of latencies for each algorithm and protocol.
package benchlog

import (
	"strings"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/textfile"
)

// Unknown is the collective of a run that does not show which it timed.
const Unknown = plan.NumCollectives

// A Run is one sweep over sizes. What the file neither says nor implies is left zero.
type Run struct {
	Path         string
	Line         int // of the first row
	Collective   plan.Collective
	Ranks, Hosts int
	Device       string // such as "NVIDIA H100 80GB HBM3"
	Shoal        bool   // timed by shoal bench
	// Groups is how many communicators ran side by side, if several did. Ranks and Hosts are then those of one.
	Groups int
	// Restrictions lists the variables and options that it ran with and that cost speed, apart from those in the rows.
	Restrictions          []string
	SharesGPUs, Unchecked bool
	Rows                  []Row // in the file's order, without those of no bytes; never empty
}

// InHostMemory reports whether shoal bench made the run without a GPU. Its JSON and its table say that in different words.
func (r Run) InHostMemory() bool { return r.Shoal && (r.Device == "cpu" || r.Device == "host memory") }

// A Row is the timing of one size.
type Row struct {
	Line         int
	Bytes        int // the larger of a rank's input and output
	Type         string
	Microseconds float64 // out of place; in place if only that was timed
	InPlace      float64 // microseconds
	BusBW        float64 // GB/s, as printed beside Microseconds
	Wrong        int     // elements

	// In lower case, as the file spells them in the row, the column's name or NCCL_ALGO and NCCL_PROTO.
	Algorithm, Protocol string
}

// Read returns the runs in a file: at least one, or an error that gives the file and the line.
func Read(path string) ([]Run, error) {
	p := NewParser(path)
	if err := textfile.Stream(path, p.Take); err != nil {
		return nil, err
	}
	return p.Runs()
}

// Parse is Read for text that textfile has decoded.
func Parse(path, text string) ([]Run, error) {
	p := NewParser(path)
	for i, line := range strings.Split(text, "\n") {
		if err := p.Take(i+1, line); err != nil {
			return nil, err
		}
	}
	return p.Runs()
}

// collectiveIn finds a collective in text such as all_reduce_perf or logs/allgather-8.txt.
func collectiveIn(text string) plan.Collective {
	text = strings.NewReplacer("_", "", "-", "", " ", "", ".", "").Replace(strings.ToLower(text))
	for _, c := range []plan.Collective{ // a name comes before those that it contains
		plan.AllReduce, plan.AllGather, plan.ReduceScatter, plan.AllToAll, plan.Broadcast,
		plan.Reduce, plan.Gather, plan.Scatter, plan.Send,
	} {
		if strings.Contains(text, c.String()) {
			return c
		}
	}
	return Unknown
}

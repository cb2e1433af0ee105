package doctor

import (
	"errors"
	"fmt"
	"strings"

	"github.com/shoal/shoal/internal/textfile"
	"github.com/shoal/shoal/internal/tools/benchlog"
)

// maxTables bounds the pasted topologies of a file.
const maxTables = 10_000

// ExamineLogs reads a job's output, benchmark logs and pasted topologies; a file may be all three. The files count as
// one job's.
func ExamineLogs(paths []string, hardware Hardware) (*Report, error) {
	if err := hardware.check(); err != nil {
		return nil, err
	}
	r, j := newReport(), newJob()
	for _, path := range paths {
		if err := r.takeLog(path, j); err != nil {
			return nil, err
		}
	}
	r.checkJob(j)
	hardware.ports, hardware.portGbps = j.nics.mostPorts(), j.nics.fastestGbps
	for _, run := range j.runs {
		r.CheckBenchmark(run, hardware)
	}
	return r, nil
}

func (r *Report) takeLog(path string, j *job) error {
	timings, timed, before := benchlog.NewParser(path), false, j.messages+j.errors
	var pasted pastedTopology
	err := textfile.Stream(path, func(number int, line string) error {
		line = benchlog.WithoutColours(line)
		timed = timed || strings.Contains(strings.ToLower(line), "busbw")
		// Damage to the timings is reported below, because it does not spoil the messages.
		if err := timings.Take(number, line); errors.Is(err, benchlog.ErrTooManyRows) {
			return err
		}
		if pasted.take(r, path, number, line); pasted.seen > maxTables {
			return textfile.Errorf(path, number, "it has more than the limit of 10,000 topologies: split it")
		}
		return j.takeLine(path, number, line)
	})
	pasted.end(r)
	hasMessages := j.messages+j.errors > before || pasted.seen > pasted.cut
	if err == nil && pasted.cut > 0 && !hasMessages && !timed {
		last := r.Findings[len(r.Findings)-1]
		return fmt.Errorf("%s; %s", last.Cause, last.Fix)
	}
	if err != nil || hasMessages && !timed {
		return err
	}
	runs, err := timings.Runs()
	switch {
	case err != nil && len(runs) > 0: // as when the benchmark was killed inside a row
		r.Add(Note, "damaged-log", fmt.Sprintf("later timings were not read: %v", err), "mend or delete that line")
	case err != nil && hasMessages: // as when the benchmark hung before its first row
		r.state("No timings were read: %v", err)
	case err != nil && !timed:
		return fmt.Errorf("%w; or give the output of a job that ran with NCCL_DEBUG=INFO, of nvidia-smi topo -m or of rocm-smi --showtopo", err)
	case err != nil:
		return err
	}
	j.runs = append(j.runs, runs...)
	return nil
}

package doctor

import (
	"errors"
	"fmt"
	"strings"

	"github.com/shoal/shoal/internal/textfile"
	"github.com/shoal/shoal/internal/tools/benchlog"
)

// ExamineLogs reads NCCL_DEBUG logs and benchmark logs; a file may be both. The debug logs count as one job's.
func ExamineLogs(paths []string, hardware Hardware) (*Report, error) {
	if err := hardware.check(); err != nil {
		return nil, err
	}
	r, j := newReport(), newJob()
	for _, path := range paths {
		if err := r.takeLog(path, j, hardware); err != nil {
			return nil, err
		}
	}
	r.checkJob(j)
	return r, nil
}

func (r *Report) takeLog(path string, j *job, hardware Hardware) error {
	timings, timed, before := benchlog.NewParser(path), false, j.messages
	err := textfile.Stream(path, func(number int, line string) error {
		timed = timed || strings.Contains(strings.ToLower(line), "busbw")
		// Damage to the timings is reported below, because it does not spoil the messages.
		if err := timings.Take(number, line); errors.Is(err, benchlog.ErrTooManyRows) {
			return err
		}
		return j.takeLine(path, number, line)
	})
	hasMessages := j.messages > before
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
		return fmt.Errorf("%w; or give the output of a job that ran with NCCL_DEBUG=INFO", err)
	case err != nil:
		return err
	}
	for _, run := range runs {
		r.CheckBenchmark(run, hardware)
	}
	return nil
}

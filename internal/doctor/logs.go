package doctor

import (
	"fmt"
	"strings"

	"github.com/shoal/shoal/internal/benchlog"
	"github.com/shoal/shoal/internal/textfile"
)

// ExamineLogs reads NCCL_DEBUG logs and benchmark logs; a file may be both. The debug logs count as one job's.
func ExamineLogs(paths []string, hardware Hardware) (*Report, error) {
	if err := hardware.check(); err != nil {
		return nil, err
	}
	r := newReport()
	var messages []message
	for _, path := range paths {
		text, err := textfile.Read(path)
		if err != nil {
			return nil, err
		}
		found, err := r.takeLog(path, text, hardware)
		if err != nil {
			return nil, err
		}
		messages = append(messages, found...)
	}
	r.checkMessages(messages)
	return r, nil
}

func (r *Report) takeLog(path, text string, hardware Hardware) ([]message, error) {
	messages := splitMessages(path, text)
	timed := strings.Contains(strings.ToLower(text), "busbw")
	if messages != nil && !timed {
		return messages, nil
	}
	runs, err := benchlog.Parse(path, text)
	switch {
	case err != nil && len(runs) > 0: // as when the benchmark was killed inside a row
		r.Add(Note, "damaged-log", fmt.Sprintf("later timings were not read: %v", err), "mend or delete that line")
	case err != nil && messages != nil: // as when the benchmark hung before its first row
		r.state("No timings were read: %v", err)
	case err != nil && !timed:
		return nil, fmt.Errorf("%w; or give the output of a job that ran with NCCL_DEBUG=INFO", err)
	case err != nil:
		return nil, err
	}
	for _, run := range runs {
		r.CheckBenchmark(run, hardware)
	}
	return messages, nil
}

func (r *Report) checkMessages(messages []message) {
	if messages == nil {
		return
	}
	mendHosts(messages)
	hosts, informative := map[string]bool{}, false
	for _, m := range messages {
		if informative = informative || !m.warning; m.process.host != "" {
			hosts[m.process.host] = true
		}
	}
	r.state("%s from %s", counted(len(messages), "log message"), counted(len(hosts), "host"))
	if !informative {
		r.Add(Note, "log-level", "the log has only warnings, so channels, NICs and init were not checked", "run the job with NCCL_DEBUG=INFO")
	}
	r.checkInits(messages)
	r.checkChannels(messages)
	r.checkNICs(messages)
	r.quoteWarnings(messages)
}

// quoteWarnings shows the first few, because later ones mostly follow from them.
func (r *Report) quoteWarnings(messages []message) {
	const most = 5
	quoted := map[string]bool{}
	for _, m := range messages {
		if m.warning && !quoted[m.text] && len(quoted) < most {
			quoted[m.text] = true
			r.Add(Note, "warning", fmt.Sprintf("%s:%d: the library warned %.300q", m.path, m.line, m.text), "read the lines before it from the same process")
		}
	}
}

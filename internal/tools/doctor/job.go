package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/textfile"
	"github.com/shoal/shoal/internal/tools/benchlog"
)

const (
	// A message waits among this many others, or this much text, so that they can mend its host's name.
	windowMessages = 1 << 15
	windowBytes    = 8 << 20
	// maxTracked bounds what the checks remember, and so their memory.
	maxTracked = 100_000
	// maxWarnings is small, because later warnings mostly follow from the first.
	maxWarnings = 5
)

// job is what the debug logs have said so far. It grows with the job's size, but not with the logs' length.
type job struct {
	window      []message
	windowBytes int

	messages    int
	informative bool
	hosts       map[string]bool
	warnings    []message
	inits       *inits
	channels    channels
	nics        nics
	failures    failures
	// runs are judged last, since the messages tell of the hardware.
	runs []benchlog.Run
	// errors counts the lines of other output that hold a known one.
	errors int
}

func newJob() *job {
	return &job{
		hosts: map[string]bool{}, inits: newInits(),
		channels: channels{hostOnly: map[process]bool{}, ranks: map[int]bool{}},
		nics:     nics{ports: map[string][]string{}, gpus: map[string][]string{}},
		failures: failures{seen: map[int]*failure{}, hostAt: map[string]string{}},
	}
}

func (j *job) takeLine(path string, number int, line string) error {
	// PyTorch repeats the library's last error, whatever NCCL_DEBUG is.
	if !strings.Contains(line, "NCCL INFO ") && !strings.Contains(line, "NCCL WARN ") &&
		j.failures.take(message{path: path, line: number, text: strings.TrimSpace(line)}) {
		j.errors++
	}
	for m := range splitMessages(path, number, line) {
		j.messages++
		j.window, j.windowBytes = append(j.window, m), j.windowBytes+len(m.text)
		if len(j.window) >= windowMessages || j.windowBytes >= windowBytes {
			j.release((len(j.window) + 1) / 2)
		}
		if len(j.hosts)+j.inits.tracked()+len(j.channels.hostOnly)+len(j.channels.ranks)+j.nics.tracked+len(j.failures.hostAt) > maxTracked {
			return textfile.Errorf(path, number, "the logs name more than the limit of 100,000 hosts, devices, processes, communicators "+
				"and unfinished inits: give one job's logs, or those of fewer hosts")
		}
	}
	return nil
}

// release gives the oldest messages of the window to the checks.
func (j *job) release(count int) {
	mendHosts(j.window)
	for _, m := range j.window[:count] {
		j.windowBytes -= len(m.text)
		if j.informative = j.informative || !m.warning; m.process.host != "" {
			j.hosts[m.process.host] = true
		}
		if m.warning && !j.failures.take(m) && len(j.warnings) < maxWarnings && !slices.ContainsFunc(j.warnings, func(w message) bool { return w.text == m.text }) {
			j.warnings = append(j.warnings, m)
		}
		j.failures.learn(m)
		j.inits.take(m)
		j.channels.take(m)
		j.nics.take(m)
	}
	j.window = slices.Delete(j.window, 0, count)
}

func (r *Report) checkJob(j *job) {
	j.release(len(j.window))
	if r.checkFailures(&j.failures); j.messages == 0 {
		return
	}
	j.inits.ran = j.inits.ran || len(j.runs) > 0
	r.state("%s from %s", counted(j.messages, "log message"), counted(len(j.hosts), "host"))
	if !j.informative {
		r.Add(Note, "log-level", "the log has only warnings, so channels, NICs and init were not checked", "run the job with NCCL_DEBUG=INFO")
	}
	r.checkInits(j.inits)
	r.checkChannels(&j.channels)
	r.checkNICs(j.nics.ports, j.nics.gpus)
	for _, m := range j.warnings {
		r.Add(Note, "warning", fmt.Sprintf("%s:%d: the library warned %.300q", m.path, m.line, m.text), "read the lines before it from the same process")
	}
}

package status

import (
	"os"

	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/version"
)

// Process holds the counters of one process's ranks.
type Process struct {
	PID           int            `json:"pid"`
	Version       string         `json:"version"`
	Communicators []health.Usage `json:"communicators"`
	// Failures counts the communicators that have failed, by the kind of error.
	Failures map[string]uint64 `json:"failures"`
}

// OwnProcess returns the counters of this process.
func OwnProcess() Process {
	p := Process{PID: os.Getpid(), Version: version.Number, Communicators: []health.Usage{}, Failures: health.Failures()}
	for _, m := range health.Monitors() {
		p.Communicators = append(p.Communicators, m.Usage())
	}
	return p
}

// worthSurveying names the communicators that may have a verdict. A straggler shows alike to all ranks, so on a cluster
// only the host of the first looks for one.
func (p *Process) worthSurveying() (names []string) {
	for _, u := range p.Communicators {
		if u.Rank == 0 && u.InUse || u.StalledSeconds > 0 || u.Failure != "" {
			names = append(names, u.Communicator)
		}
	}
	return names
}

// OwnSurveys returns all the calls that the ranks of this process remember.
func OwnSurveys() (surveys []health.Survey) {
	for _, m := range health.Monitors() {
		surveys = append(surveys, m.OwnSurvey())
	}
	return surveys
}

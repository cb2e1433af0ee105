package status

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/health"
)

// Job is the communicators that share workers, with one verdict on them all.
type Job struct {
	// Communicators holds the names of those that have a rank on this host.
	Communicators []string `json:"communicators"`
	Version       string   `json:"shoal_version"`
	// State is one of healthy, slowed, abandoned, deadlocked, held_up and failed.
	State string `json:"state"`
	// Culprits are the ranks that the trouble starts with, on any host.
	Culprits []Culprit `json:"culprits"`
	// Verdict is one sentence, and Detail the evidence for it.
	Verdict string `json:"verdict"`
	Detail  string `json:"detail,omitempty"`
}

// Culprit is a rank that a verdict names.
type Culprit struct {
	JobRank int    `json:"job_rank"`
	Group   string `json:"group"`
	Host    string `json:"host"`
	PID     int    `json:"pid"`
}

var states = map[health.State]struct{ name, verdict string }{
	health.Healthy:    {"healthy", "nobody holds the job up"},
	health.Slowed:     {"slowed", "the job is slowed by %s"},
	health.Abandoned:  {"abandoned", "the job goes on, or is ending, after a communicator failed because of %s"},
	health.Deadlocked: {"deadlocked", "the job stands still, with no rank idle, in the calls of %s"},
	health.HeldUp:     {"held_up", "the job is held up by %s"},
	health.Failed:     {"failed", "the job has failed because of %s"},
}

// Jobs sorts the communicators into jobs, and judges each.
func (f Findings) Jobs() []Job {
	jobs := []Job{}
	for _, members := range f.connected() {
		job := Job{Version: members[0].Version}
		var verdicts []health.Verdict
		for _, survey := range members {
			job.Communicators, verdicts = append(job.Communicators, survey.Name), append(verdicts, f.Verdicts[survey.Name])
		}
		job.judge(verdicts)
		jobs = append(jobs, job)
	}
	return jobs
}

// connected returns the sets of surveys that workers link.
func (f Findings) connected() (sets [][]health.Survey) {
	byWorker, taken := map[string][]int{}, make([]bool, len(f.Surveys))
	for i, survey := range f.Surveys {
		for _, worker := range survey.Workers {
			byWorker[worker] = append(byWorker[worker], i)
		}
	}
	for first := range f.Surveys {
		var set []health.Survey
		for queue := []int{first}; len(queue) > 0; queue = queue[1:] {
			if i := queue[0]; !taken[i] {
				taken[i], set = true, append(set, f.Surveys[i])
				for _, worker := range f.Surveys[i].Workers {
					queue = append(queue, byWorker[worker]...)
					delete(byWorker, worker)
				}
			}
		}
		if set != nil {
			sets = append(sets, set)
		}
	}
	return sets
}

// judge takes the verdicts that explain most. Of those that name a rank, the shortest is the one closest to it.
func (j *Job) judge(verdicts []health.Verdict) {
	slices.SortStableFunc(verdicts, func(a, b health.Verdict) int {
		return cmp.Or(cmp.Compare(b.State, a.State), cmp.Compare(len(a.Detail), len(b.Detail)))
	})
	var ranks []fault.Culprit
	var details []string
	named := map[fault.Culprit]bool{}
	j.Culprits = []Culprit{}
	for _, v := range verdicts {
		if v.State != verdicts[0].State {
			break
		}
		known := len(ranks)
		for _, origin := range v.Origins {
			if rank := (fault.Culprit{Rank: origin.JobRank, JobRank: origin.JobRank, Host: origin.Host, PID: origin.PID}); !named[rank] {
				named[rank], ranks = true, append(ranks, rank)
				j.Culprits = append(j.Culprits, Culprit{origin.JobRank, origin.Group, origin.Host, origin.PID})
			}
		}
		if len(ranks) > known {
			details = append(details, v.Detail)
		}
	}
	state := states[verdicts[0].State]
	if j.State, j.Verdict, j.Detail = state.name, state.verdict, fault.JoinSome(details, "\n"); verdicts[0].State != health.Healthy {
		j.Verdict = fmt.Sprintf(state.verdict, fault.JoinSome(ranks, ", "))
	}
}

func (j Job) String() string {
	if j.Detail == "" {
		return fmt.Sprintf("Verdict: %s.", j.Verdict)
	}
	return fmt.Sprintf("Verdict: %s.\n%s", j.Verdict, j.Detail)
}

package launcher

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// Labels are the names that schedulers, launchers and the user have given a job, by variable. Processes whose
// labels differ belong to different jobs.
type Labels map[string]string

// ownLabel stands in for all others, so that one job can span several of a scheduler's.
const ownLabel = "SHOAL_JOB"

// jobVariables are the same in every process of a scheduler's job. RAY_JOB_ID is not: a driver lacks it.
var jobVariables = []string{
	"PBS_JOBID", "LSB_JOBID", "LSB_JOBINDEX", "FLUX_JOB_ID", "COBALT_JOBID", "OAR_JOB_ID", "PJM_JOBID",
	"TRAINING_JOB_NAME", "AZUREML_RUN_ID", "CLOUD_ML_JOB_ID",
}

// labels returns those of a job of that many ranks.
func (e *environment) labels(size int) Labels {
	if e.has(ownLabel) {
		return e.pick(ownLabel)
	}
	labels := e.pick("TORCHELASTIC_RUN_ID")
	if e.counts("LOCAL_WORLD_SIZE", size) { // each host counts its own restarts
		maps.Copy(labels, e.pick("TORCHELASTIC_RESTART_COUNT"))
	}
	if e.has("PMIX_NAMESPACE") && e.startedAll("OMPI_COMM_WORLD_SIZE", size) {
		// These are unique, and mpirun does not pass the scheduler's variables through ssh.
		maps.Copy(labels, e.pick(mpirunVariables...))
	} else {
		maps.Copy(labels, e.schedulerLabels(size))
	}
	return labels
}

func (e *environment) schedulerLabels(size int) Labels {
	labels := e.pick(jobVariables...)
	labels.add("SLURM_JOB_ID", slurmJob(e))
	// Under Hydra the step is that of its proxies, which some hosts may run without.
	if inSlurmStep(e) && !underHydra(e) && e.startedAll("SLURM_STEP_NUM_TASKS", size) {
		maps.Copy(labels, e.pick("SLURM_STEP_ID"))
	}
	if !e.has("OMPI_COMM_WORLD_SIZE") && !inSlurmStep(e) { // otherwise it names a launch that is judged above
		maps.Copy(labels, e.pick("PMIX_NAMESPACE"))
	}
	if e.has("SGE_ROOT") || e.has("SGE_TASK_ID") { // anything might set JOB_ID
		maps.Copy(labels, e.pick("JOB_ID", "SGE_TASK_ID"))
	}
	job, _, _ := strings.Cut(e.get("AWS_BATCH_JOB_ID"), "#") // the rest numbers the host
	labels.add("AWS_BATCH_JOB_ID", job)
	return labels
}

// slurmJob gives all components of a heterogeneous job the number of the first.
func slurmJob(e *environment) string {
	return cmp.Or(e.get("SLURM_JOB_ID_HET_GROUP_0"), e.get("SLURM_JOB_ID"), e.get("SLURM_JOBID"))
}

// startedAll reports whether a launch, whose tasks the variable counts, has a task for each rank or for each
// torchrun. If not, the job may consist of several launches, whose names differ.
func (e *environment) startedAll(tasks string, size int) bool {
	return e.counts(tasks, size) || e.has(tasks) && e.get(tasks) == e.get("GROUP_WORLD_SIZE") && e.counts("WORLD_SIZE", size)
}

func (e *environment) counts(variable string, n int) bool { return e.get(variable) == strconv.Itoa(n) }

func (e *environment) pick(variables ...string) Labels {
	labels := Labels{}
	for _, variable := range variables {
		labels.add(variable, e.get(variable))
	}
	return labels
}

func (l Labels) add(variable, value string) {
	if value != "" {
		l[variable] = value
	}
}

// String lists the labels in a fixed order, so equal labels, and only those, give the same text.
func (l Labels) String() string {
	var text string
	for _, variable := range slices.Sorted(maps.Keys(l)) {
		text += fmt.Sprintf(" %s=%q", variable, l[variable])
	}
	return text
}

// Contrast says how another process's labels differ and what to set, or nothing if they are equal.
func (l Labels) Contrast(theirs Labels) string {
	all := Labels{}
	maps.Copy(all, l)
	maps.Copy(all, theirs)
	var differences []string
	for _, variable := range slices.Sorted(maps.Keys(all)) {
		// Where SHOAL_JOB is set, the other variables were not read.
		if l[variable] != theirs[variable] && (all[ownLabel] == "" || variable == ownLabel) {
			differences = append(differences, fmt.Sprintf("%s is %s there and %s here",
				variable, cmp.Or(theirs[variable], "unset"), cmp.Or(l[variable], "unset")))
		}
	}
	if len(differences) == 0 {
		return ""
	}
	return strings.Join(differences, ", ") + ": if they are one job, give every rank the same " + ownLabel + ", which no other job has"
}

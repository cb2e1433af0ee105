package launcher

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/shoal/shoal/internal/config"
)

// innermost returns the launcher that started this process, or nil. Variables are inherited when launchers
// nest, so those that usually run inside others come first.
func innermost(ctx context.Context, env *environment, cfg *config.Config) *launch {
	generic := env.has("RANK") && env.has("WORLD_SIZE")
	placed := cfg.CommID != "" || env.has("MASTER_ADDR") && env.has("MASTER_PORT") || env.has(ownLabel)
	if generic && (placed || env.get("WORLD_SIZE") == "1") {
		return rankVariables(env)
	}
	var l *launch
	switch {
	case env.has("OMPI_COMM_WORLD_RANK"):
		l = openMPI(env)
	case underHydra(env):
		l = hydra(ctx, env, cfg)
	case inSlurmStep(env):
		l = slurm(env)
	case env.has("PMI_RANK"):
		l = env.read("a PMI launcher", "PMI_RANK", "PMI_SIZE", "")
	}
	switch {
	case generic && (l == nil || strconv.Itoa(l.Size) != env.get("WORLD_SIZE")):
		return rankVariables(env)
	case generic: // a script has copied or rearranged the launcher's ranks
		l.Rank = env.number("RANK", 0, l.Size-1)
	case l == nil && env.has("RANK") != env.has("WORLD_SIZE") && env.get("WORLD_SIZE") != "1":
		env.fail(errors.New("only one of RANK and WORLD_SIZE is set: set both, or neither for a job of one"))
	}
	return l
}

// rankVariables serves torchrun, shoal run and scripts.
func rankVariables(env *environment) *launch {
	l := env.read("RANK and WORLD_SIZE", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
	if env.has("TORCHELASTIC_RUN_ID") {
		l.Launcher = "torchrun"
	}
	return l
}

// inSlurmStep is false in a batch script and in salloc's shell: they have a task's variables but run once.
func inSlurmStep(env *environment) bool {
	const firstSpecialStep = 0xfffffff0
	step, err := strconv.ParseUint(env.get("SLURM_STEP_ID"), 10, 32)
	return err == nil && step < firstSpecialStep && env.has("SLURM_PROCID")
}

func slurm(env *environment) *launch {
	size := "SLURM_STEP_NUM_TASKS"
	if !env.has(size) {
		size = "SLURM_NTASKS"
	}
	l := env.read("srun", "SLURM_PROCID", size, "")
	l.Name, l.unique = fmt.Sprintf("slurm %s.%s", slurmJob(env), env.get("SLURM_STEP_ID")), true
	first, more := firstHost(env.get("SLURM_STEP_NODELIST"))
	if first == "" {
		return l
	}
	l.oneHost, l.spread = !more, more
	l.findHolder = func(_ context.Context, job *Job) error {
		job.Hosts = []string{first}
		job.Holds = env.get("SLURM_NODEID") == "0" && env.get("SLURM_LOCALID") == "0"
		job.Hint = "if Slurm's node names are not host names, " + nameTheHost
		return nil
	}
	return l
}

var hostRange = regexp.MustCompile(`\[(\d+)[^\]]*\]`)

// firstHost reads a list such as "gpu[03-06,09],login1", and reports whether it has further hosts.
func firstHost(list string) (first string, more bool) {
	first, _, more = strings.Cut(hostRange.ReplaceAllString(list, "$1"), ",")
	return first, more || first != strings.NewReplacer("[", "", "]", "").Replace(list)
}

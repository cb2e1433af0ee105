package launcher

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/config"
)

func detect(t *testing.T, variables string) (Job, error) {
	env := map[string]string{}
	for word := range strings.FieldsSeq(variables) {
		name, value, _ := strings.Cut(word, "=")
		env[name] = value
	}
	cfg := config.Default()
	cfg.CommID = env["NCCL_COMM_ID"]
	return Detect(t.Context(), func(name string) string { return env[name] }, cfg)
}

const (
	plain    = " RANK=1 WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=1234 "
	torchrun = plain + " LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none TORCHELASTIC_USE_AGENT_STORE=True "
	mpirun   = " OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=3 PMIX_NAMESPACE=prterun-gpu-a-77@1 "
	batch    = " SLURM_JOB_ID=9 SLURM_PROCID=0 SLURM_NTASKS=8 "
	srun     = batch + " SLURM_STEP_ID=2 SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=6 SLURM_STEP_NODELIST=n[08-09] "
)

func TestDetect(t *testing.T) {
	for variables, want := range map[string]string{
		"":                                     "0/1 [] 0 ports",
		"WORLD_SIZE=1":                         "0/1 [] 0 ports",
		"RANK=0 WORLD_SIZE=1":                  "0/1 [] 0 ports",
		plain:                                  "1/4 [head] 4 ports",
		plain + "MASTER_ADDR=localhost":        "1/4 [] 0 ports",
		plain + "MASTER_ADDR=[::1]":            "1/4 [] 0 ports",
		plain + "LOCAL_WORLD_SIZE=4":           "1/4 [] 0 ports",
		plain + "NCCL_COMM_ID=[fd00:1::2]:7":   "1/4 [fd00:1::2] 1 ports",
		torchrun:                               "1/4 [head] 3 ports",
		torchrun + "MASTER_ADDR=localhost":     "1/4 [localhost] 3 ports",
		torchrun + srun + mpirun:               "1/4 [head] 3 ports",
		mpirun + srun:                          "2/3 [] 0 ports",
		mpirun + "NCCL_COMM_ID=head:7":         "2/3 [head] 1 ports",
		mpirun + "OMPI_COMM_WORLD_SIZE=6":      "2/6 [gpu-a] 3 ports",
		batch:                                  "0/1 [] 0 ports",
		batch + "SLURM_STEP_ID=4294967290":     "0/1 [] 0 ports",
		srun:                                   "5/6 [n08] 3 ports",
		srun + "PMI_RANK=5 PMI_SIZE=6":         "5/6 [n08] 3 ports",
		srun + "WORLD_SIZE=6":                  "5/6 [n08] 3 ports",
		srun + "WORLD_SIZE=6 RANK=3":           "3/6 [n08] 3 ports",
		srun + "SLURM_STEP_NODELIST=n08":       "5/6 [] 0 ports",
		srun + "MASTER_ADDR=ib8 MASTER_PORT=1": "5/6 [ib8] 4 ports",
	} {
		job, err := detect(t, variables)
		if got := fmt.Sprintf("%d/%d %v %d ports", job.Rank, job.Size, job.Hosts, len(job.Ports)); err != nil || got != want {
			t.Errorf("%s: got %s, %v; want %s", variables, got, err, want)
		}
	}
}

func TestErrorsSayWhatToSet(t *testing.T) {
	for variables, want := range map[string]string{
		plain + "RANK=4":         `RANK="4": write a number from 0 to 3`,
		plain + "WORLD_SIZE=two": `WORLD_SIZE="two"`,
		plain + "MASTER_PORT=0":  `MASTER_PORT="0"`,
		plain + "MASTER_ADDR=":   "set MASTER_ADDR and MASTER_PORT",
		"WORLD_SIZE=2":           "set both",
		"PMI_RANK=0 PMI_SIZE=2":  "set MASTER_ADDR and MASTER_PORT",
		"PMI_RANK=0 PMI_SIZE=2 MPI_LOCALNRANKS=1 PMI_FD=9999": "is not open",
	} {
		if _, err := detect(t, variables); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", variables, err, want)
		}
	}
}

func TestJobsHaveDifferentNames(t *testing.T) {
	var names []string
	for _, variables := range []string{
		plain, plain + "MASTER_PORT=1235", plain + "SHOAL_JOB=a", plain + "SHOAL_JOB=b", torchrun, torchrun + "TORCHELASTIC_RUN_ID=x",
		mpirun, mpirun + "PMIX_NAMESPACE=prterun-gpu-a-78@1", mpirun + "MASTER_ADDR=head MASTER_PORT=1234",
		srun, srun + "SLURM_STEP_ID=3", srun + "SLURM_JOB_ID=10",
	} {
		job, err := detect(t, variables)
		if err != nil || slices.Contains(names, job.Identity()) {
			t.Errorf("%s: got the name %q, %v", variables, job.Identity(), err)
		}
		names = append(names, job.Identity())
	}
}

func TestFirstHost(t *testing.T) {
	for list, want := range map[string]string{
		"a": "a false", "a,b": "a true", "n[7]": "n7 false", "n[007-9,12],m1": "n007 true", "r[1,2]n[3-4]-ib": "r1n3-ib true",
	} {
		if first, more := firstHost(list); fmt.Sprint(first, " ", more) != want {
			t.Errorf("%s: got %s %v, want %s", list, first, more, want)
		}
	}
}

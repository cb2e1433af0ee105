package launcher

import (
	"slices"
	"strings"
	"testing"
)

const (
	wholeStep    = " SLURM_JOB_ID=9 SLURM_PROCID=1 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 "
	torchrunStep = torchrun + wholeStep + " SLURM_STEP_NUM_TASKS=2 GROUP_WORLD_SIZE=2 "
	hydraRank    = " PMI_RANK=1 PMI_SIZE=4 MPI_LOCALNRANKS=2 MASTER_ADDR=head MASTER_PORT=1234 "
)

// sameJob compares a process with one that has further variables.
func sameJob(t *testing.T, common, further string) (same bool, contrast string) {
	t.Helper()
	one, err := detect(t, common)
	other, otherErr := detect(t, common+" "+further)
	if err != nil || otherErr != nil {
		t.Fatal(common, further, err, otherErr)
	}
	return one.Identity() == other.Identity(), one.Labels.Contrast(other.Labels)
}

func TestEveryLabelTellsJobsApart(t *testing.T) {
	for common, variables := range map[string]string{
		plain: "SHOAL_JOB SLURM_JOB_ID PBS_JOBID LSB_JOBID FLUX_JOB_ID COBALT_JOBID OAR_JOB_ID PJM_JOBID " +
			"AWS_BATCH_JOB_ID TRAINING_JOB_NAME AZUREML_RUN_ID CLOUD_ML_JOB_ID PMIX_NAMESPACE",
		plain + "LSB_JOBID=5 LSB_JOBINDEX=1":       "LSB_JOBINDEX",
		plain + "SGE_ROOT=/sge JOB_ID=5":           "JOB_ID SGE_TASK_ID",
		plain + wholeStep:                          "SLURM_JOB_ID SLURM_STEP_ID",
		plain + mpirun4 + "OMPI_COMM_WORLD_SIZE=4": "PMIX_NAMESPACE OMPI_MCA_orte_hnp_uri",
		torchrun:                        "TORCHELASTIC_RUN_ID SLURM_JOB_ID",
		torchrun + "LOCAL_WORLD_SIZE=4": "TORCHELASTIC_RESTART_COUNT",
		torchrunStep:                    "SLURM_STEP_ID",
		hydraRank:                       "SLURM_JOB_ID SHOAL_JOB",
	} {
		for variable := range strings.FieldsSeq(variables) {
			if same, contrast := sameJob(t, common, variable+"=77"); same || !strings.HasPrefix(contrast, variable+" is 77 there and ") {
				t.Errorf("%s with another %s: same is %v, and the contrast %q", common, variable, same, contrast)
			}
		}
	}
}

func TestWhatMayDifferInOneJob(t *testing.T) {
	for name, c := range map[string]struct{ common, further string }{
		"a step for each host":    {plain + wholeStep + "SLURM_STEP_NUM_TASKS=2", "SLURM_STEP_ID=1 PMIX_NAMESPACE=slurm.pmix.9.1"},
		"a step for each agent":   {torchrunStep + "SLURM_STEP_NUM_TASKS=1", "SLURM_STEP_ID=1"},
		"rank 0 in the script":    {plain + batch, "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=3"},
		"heterogeneous":           {plain + "SLURM_JOB_ID=9 SLURM_JOB_ID_HET_GROUP_0=9", "SLURM_JOB_ID=10"},
		"restarts":                {torchrun, "TORCHELASTIC_RESTART_COUNT=1"},
		"mpirun through ssh":      {mpirun + "OMPI_COMM_WORLD_SIZE=6", "SLURM_JOB_ID=9 SHOAL_JOB=a"},
		"a script under that":     {plain + mpirun + "OMPI_COMM_WORLD_SIZE=4", wholeStep},
		"an mpirun for each host": {plain + mpirun, "PMIX_NAMESPACE=prterun-gpu-b-5@1"},
		"Hydra's proxies":         {hydraRank + "SLURM_JOB_ID=9", wholeStep},
		"AWS Batch's hosts":       {plain + "AWS_BATCH_JOB_ID=a#0", "AWS_BATCH_JOB_ID=a#1"},
		"not Grid Engine's":       {plain, "JOB_ID=5"},
		"Ray's driver":            {plain, "RAY_JOB_ID=01000000"},
		"the user says so":        {plain + "SHOAL_JOB=a", wholeStep + "PBS_JOBID=3"},
	} {
		if same, contrast := sameJob(t, c.common, c.further); !same || contrast != "" {
			t.Errorf("%s: same is %v, and the contrast %q", name, same, contrast)
		}
	}
}

const mpirun4 = " OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=1 OMPI_COMM_WORLD_LOCAL_RANK=0 " +
	"PMIX_NAMESPACE=1578762241 OMPI_MCA_orte_precondition_transports=87d6-2d9c " +
	"OMPI_MCA_orte_hnp_uri=1578762240.0;tcp://10.2.0.1,10.1.0.1:58885;tcp6://[fd00::1],[fd01::1]:58886 "

func TestOpenMPI4Variables(t *testing.T) {
	for daemon, holds := range map[string]bool{"1578762240.0;tcp://10.2.0.1:58885": true, "1578762240.1;tcp://10.2.0.2:4000": false} {
		job, err := detect(t, mpirun4+"OMPI_MCA_orte_local_daemon_uri="+daemon)
		if hosts := []string{"10.2.0.1", "10.1.0.1", "fd00::1", "fd01::1"}; err != nil || !slices.Equal(job.Hosts, hosts) ||
			job.Holds != holds || job.Secret != "87d6-2d9c" {
			t.Errorf("under the daemon %s: got %+v, %v", daemon, job, err)
		}
	}
}

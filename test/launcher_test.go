package test

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// launcherPath returns the program that the variable names, or else one on PATH whose help has the mark.
func launcherPath(t *testing.T, variable, mark string, names ...string) string {
	t.Helper()
	if path := os.Getenv(variable); path != "" {
		return path
	}
	for _, name := range names {
		if help, _ := exec.Command(name, "--help").CombinedOutput(); strings.Contains(string(help), mark) {
			return name
		}
	}
	t.Skipf("%s is not on PATH, and %s does not name it", names[0], variable)
	return ""
}

// checkLauncher runs two jobs at once on one machine, and then shoal bench. The words start three ranks.
func checkLauncher(t *testing.T, s sandbox, rankVariable string, words ...string) {
	t.Helper()
	wantRightJobs(t, 3, rankVariable, []*exec.Cmd{s.command(words...)}, []*exec.Cmd{s.command(words...)})
	wantOneBench(t, 3, s.command(words...))
}

func TestLauncherOpenMPI(t *testing.T) {
	mpirun := launcherPath(t, "SHOAL_TEST_OPENMPI", "Open MPI", "mpirun.openmpi", "mpirun")
	checkLauncher(t, newSandbox(t, "localhost"), "OMPI_COMM_WORLD_RANK",
		mpirun, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "3")
}

func TestLauncherHydra(t *testing.T) {
	mpiexec := launcherPath(t, "SHOAL_TEST_HYDRA", "Hydra", "mpiexec.hydra", "mpiexec")
	s := newSandbox(t, "localhost")
	t.Run("descriptor", func(t *testing.T) { checkLauncher(t, s, "PMI_RANK", mpiexec, "-n", "3") })
	t.Run("port", func(t *testing.T) { checkLauncher(t, s, "PMI_ID", mpiexec, "-pmi-port", "-n", "3") })
}

func torchrunIn(t *testing.T, s sandbox, ranks int, flags ...string) *exec.Cmd {
	program := launcherPath(t, "SHOAL_TEST_TORCHRUN", "nproc-per-node", "torchrun")
	return s.command(slices.Concat([]string{program, "--no-python", fmt.Sprint("--nproc-per-node=", ranks)}, flags)...)
}

func TestLauncherTorchrun(t *testing.T) {
	s := newSandbox(t, "localhost")
	// Both jobs have the run ID "none", so only the port tells them apart.
	wantRightJobs(t, 3, "RANK",
		[]*exec.Cmd{torchrunIn(t, s, 3, "--master-port=29500")}, []*exec.Cmd{torchrunIn(t, s, 3, "--master-port=29501")})
	wantOneBench(t, 3, torchrunIn(t, s, 3, "--standalone"))
}

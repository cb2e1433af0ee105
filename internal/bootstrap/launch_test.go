package bootstrap

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// findLauncher looks in a variable and then on PATH, for a program whose --version has the mark.
func findLauncher(t *testing.T, variable, mark string, names ...string) string {
	for _, name := range append([]string{os.Getenv(variable)}, names...) {
		if path, err := exec.LookPath(name); err == nil {
			if version, _ := exec.Command(path, "--version").CombinedOutput(); strings.Contains(string(version), mark) {
				return path
			}
		}
	}
	t.Skipf("%s is not on PATH, and %s does not name it", names[0], variable)
	return ""
}

// wantReports runs the commands at once, and expects them to make up one job.
func wantReports(t *testing.T, size, hosts int, commands ...*exec.Cmd) {
	t.Helper()
	outputs := make([]string, len(commands))
	errs := together(len(commands), func(i int) error {
		output, err := commands[i].CombinedOutput()
		outputs[i] = string(output)
		return err
	})
	output := strings.Join(outputs, "")
	for rank := range size {
		if want := fmt.Sprintf("rank %d of %d on %d hosts", rank, size, hosts); strings.Count(output, want) != 1 {
			t.Errorf("want %q once in:\n%s", want, output)
			return
		}
	}
	if slices.ContainsFunc(errs, func(err error) bool { return err != nil }) {
		t.Errorf("%v:\n%s", errs, output)
	}
}

// wantTwoJobs runs the same job twice at once, on a machine where a launcher can reach nothing else.
func wantTwoJobs(t *testing.T, n network, size int, launcher ...string) {
	together(2, func(int) error {
		wantReports(t, size, 1, rankCommand(t, "report", append(n.enter(0), launcher...)))
		return nil
	})
}

// remoteShell returns a stand-in for ssh that enters the machine with the given address.
func remoteShell(t *testing.T, n network) string {
	script := fmt.Sprintf(`#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=$1; shift
exec ip netns exec %s$((${host##*.} - 1)) unshare --uts sh -c "echo $host >/proc/sys/kernel/hostname; $*"
`, n.prefix)
	path := filepath.Join(t.TempDir(), "enter")
	check(t, os.WriteFile(path, []byte(script), 0o700))
	return path
}

func TestNoLauncher(t *testing.T) {
	wantReports(t, 1, 1, rankCommand(t, "report", nil))
}

func TestJobsOnOneHostNeitherMeetNorUseTCP(t *testing.T) {
	first, second := startJob(t, 3), startJob(t, 3)
	both := slices.Concat(first, second)
	both.expect("joined 1 hosts")
	tcp, err := os.ReadFile("/proc/net/tcp")
	check(t, err)
	tcp6, _ := os.ReadFile("/proc/net/tcp6")
	for _, p := range both {
		links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", p.cmd.Process.Pid))
		for _, link := range links {
			target, _ := os.Readlink(link)
			if inode, ok := strings.CutPrefix(target, "socket:"); ok &&
				strings.Contains(string(tcp)+string(tcp6), " 0 "+strings.Trim(inode, "[]")+" ") {
				t.Errorf("rank %d has a TCP socket", p.rank)
			}
		}
	}
	first[0].tell("close")
	first[1:].expect("0 closed")
	second.tell("gather")
	second.expect("gathered")
}

func TestMasterPortInUse(t *testing.T) {
	t.Parallel()
	n := newNetwork(t, 2)
	for _, launcher := range []string{"TORCHELASTIC_USE_AGENT_STORE=True", "UNSET="} {
		job := n.start([]int{0, 0, 1, 1}, launcher, "TORCHELASTIC_RUN_ID=none", "LOCAL_WORLD_SIZE=2",
			"MASTER_ADDR="+n.address(0), "MASTER_PORT=29500", "SHOAL_SECRET=sesame")
		job[0].tell("squat")
		job[:1].expect("listening")
		job.tell("join")
		job.expect("joined 2 hosts")
		job.tell("close")
		check(t, job[0].cmd.Wait())
	}
}

func TestSlurmVariables(t *testing.T) {
	t.Parallel()
	n := newNetwork(t, 2)
	var commands []*exec.Cmd
	for rank := range 3 {
		commands = append(commands, rankCommand(t, "report", n.enter(rank/2),
			"SLURM_JOB_ID=41", "SLURM_STEP_ID=0", "SLURM_STEP_NUM_TASKS=3", "SLURM_STEP_NODELIST=10.77.0.[1-2]",
			fmt.Sprint("SLURM_PROCID=", rank), fmt.Sprint("SLURM_NODEID=", rank/2), fmt.Sprint("SLURM_LOCALID=", rank%2)))
	}
	wantReports(t, 3, 2, commands...)
}

// tryMpirun checks an mpirun on one of two machines, and returns them and its words for three ranks.
func tryMpirun(t *testing.T, variable, mark string) (network, []string) {
	mpirun := []string{findLauncher(t, variable, mark, "mpirun.openmpi", "mpirun"),
		"--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "3"}
	n := newNetwork(t, 2)
	wantTwoJobs(t, n, 3, mpirun...)
	return n, mpirun
}

func TestOpenMPI(t *testing.T) {
	t.Parallel()
	n, mpirun := tryMpirun(t, "SHOAL_TEST_OPENMPI", "Open MPI")
	// mpirun's own host comes second, so rank 0 need not be there.
	wantReports(t, 3, 2, rankCommand(t, "report", slices.Concat(n.enter(1), mpirun, []string{
		"--host", "10.77.0.1:2,10.77.0.2:1", "--prtemca", "plm_ssh_agent", remoteShell(t, n),
		"--prtemca", "prte_if_include", "fabric", "--prtemca", "prte_keep_fqdn_hostnames", "1", "-x", roleVariable,
	})))
}

func TestOpenMPI4(t *testing.T) {
	t.Parallel()
	n, mpirun := tryMpirun(t, "SHOAL_TEST_OPENMPI4", "(Open MPI) 4.")
	// mpirun's addresses include one that every machine has. Its secret makes a home needless.
	together(2, func(int) error {
		wantReports(t, 3, 2, rankCommand(t, "report", slices.Concat(n.enter(1), mpirun, []string{
			"--host", "10.77.0.1:2,10.77.0.2:1", "--mca", "plm_rsh_agent", remoteShell(t, n),
			"--mca", "oob_tcp_if_include", "fabric,bridge0", "-x", roleVariable, "-x", "HOME=/nonexistent",
		})))
		return nil
	})
}

func TestHydra(t *testing.T) {
	t.Parallel()
	mpiexec := findLauncher(t, "SHOAL_TEST_HYDRA", "HYDRA", "mpiexec.hydra", "mpiexec")
	n := newNetwork(t, 2)
	for _, command := range [][]string{{mpiexec, "-n", "3"}, {mpiexec, "-n", "3", "-pmi-port"}} {
		wantTwoJobs(t, n, 3, command...)
		wantReports(t, 3, 2, rankCommand(t, "report", slices.Concat(n.enter(1), command, []string{
			"-hosts", "10.77.0.1:2,10.77.0.2:1", "-launcher", "rsh", "-launcher-exec", remoteShell(t, n),
		})))
	}
}

func TestTorchrun(t *testing.T) {
	t.Parallel()
	torchrun := findLauncher(t, "SHOAL_TEST_TORCHRUN", "torchrun", "torchrun")
	n := newNetwork(t, 2)
	var commands []*exec.Cmd
	for machine := range 2 {
		commands = append(commands, rankCommand(t, "report", append(n.enter(machine), torchrun, "--nnodes=2", "--nproc-per-node=2",
			fmt.Sprint("--node-rank=", machine), "--master-addr="+n.address(0), "--no-python")))
	}
	wantReports(t, 4, 2, commands...)
}

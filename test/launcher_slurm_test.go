package test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// Nothing outside the sandboxes can reach these daemons, so they need no authentication.
const slurmConfiguration = `
ClusterName=shoal
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
MailProg=/bin/true
SlurmctldHost=%[2]s
StateSaveLocation=%[1]s
SlurmctldPidFile=%[1]s/slurmctld.pid
SlurmdSpoolDir=%[1]s/%%n
SlurmdPidFile=%[1]s/%%n.pid
NodeName=%[3]s CPUs=6
PartitionName=all Nodes=ALL Default=YES
`

// startSlurm runs a cluster whose first node is also the controller, and returns the words for its srun.
func startSlurm(t *testing.T, nodes ...sandbox) []string {
	for _, name := range []string{"slurmctld", "slurmd", "srun"} {
		if _, err := exec.LookPath(name); err != nil {
			t.Skip(err)
		}
	}
	folder := t.TempDir()
	var names []string
	for _, node := range nodes {
		names = append(names, node.hostname)
	}
	path := filepath.Join(folder, "slurm.conf")
	must(t, os.WriteFile(path, fmt.Appendf(nil, slurmConfiguration, folder, names[0], strings.Join(names, ",")), 0o600))
	startDaemon(t, nodes[0], filepath.Join(folder, "slurmctld.pid"), "slurmctld", "-D", "-f", path)
	for _, node := range nodes {
		startDaemon(t, node, filepath.Join(folder, node.hostname+".pid"), "slurmd", "-D", "-f", path, "-N", node.hostname)
	}
	return []string{"env", "SLURM_CONF=" + path, "srun"}
}

func startDaemon(t *testing.T, s sandbox, pidFile string, words ...string) {
	var log lockedBuffer
	daemon := s.command(words...)
	daemon.Stdout, daemon.Stderr = &log, &log
	must(t, daemon.Start())
	t.Cleanup(func() {
		outputOf(t, s.command("sh", "-c", `kill -KILL "$(cat "$0")"`, pidFile))
		_ = daemon.Wait() // it was killed
		if t.Failed() {
			t.Logf("%s wrote:\n%s", words[0], log.String())
		}
	})
}

func TestLauncherSlurm(t *testing.T) {
	s := newSandbox(t, "localhost")
	checkLauncher(t, s, "SLURM_PROCID", append(startSlurm(t, s), "-n", "3")...)
}

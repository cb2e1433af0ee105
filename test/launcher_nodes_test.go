package test

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"
)

// newSandboxPair returns two machines on one cable, named node1 and node2.
func newSandboxPair(t *testing.T) [2]sandbox {
	t.Helper()
	pair := [2]sandbox{newSandbox(t, "node1"), newSandbox(t, "node2")}
	// Only from outside can ip name both namespaces by their processes. Neither end appears out here.
	cable := fmt.Sprintf("link add fabric netns %d type veth peer name fabric netns %d", pair[0].holder, pair[1].holder)
	outputOf(t, exec.Command("ip", strings.Fields(cable)...))
	for i, s := range pair {
		outputOf(t, s.command("sh", "-c", fmt.Sprintf("ip address add 10.78.0.%d/24 dev fabric && ip link set fabric up", i+1)))
	}
	return pair
}

func TestLauncherTorchrunOnTwoNodes(t *testing.T) {
	var job []*exec.Cmd
	for node, s := range newSandboxPair(t) {
		job = append(job, torchrunIn(t, s, 2+node, "--nnodes=2", fmt.Sprint("--node-rank=", node), "--master-addr=node1"))
	}
	wantRightJobs(t, 5, "RANK", job)
}

func TestLauncherSlurmOnTwoNodes(t *testing.T) {
	nodes := newSandboxPair(t)
	checkLauncher(t, nodes[1], "SLURM_PROCID", append(startSlurm(t, nodes[:]...), "-N", "2", "-n", "3")...)
}

package bootstrap

import (
	"crypto/rand"
	"fmt"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"
)

// network is a set of namespaces that stand for machines, and can reach nothing but each other.
// Machine i has the addresses 10.77.0.(i+1) and fd77::(i+1) on "fabric". Before that in every order come two
// traps: "ib0", which leads nowhere, and "bridge0", whose address is the same on all machines.
type network struct {
	t      *testing.T
	prefix string
}

func newNetwork(t *testing.T, machines int) network {
	n := network{t, "shoal-" + rand.Text()[:8] + "-"}
	n.addNamespace("switch")
	n.ip("switch", "link add ports up type bridge")
	for i := range machines {
		n.addNamespace(i)
		n.ip(i, "link set lo up",
			"link add ib0 up type veth peer name dead-end", "link set dead-end up", fmt.Sprintf("addr add 10.99.0.%d/24 dev ib0", i+1),
			"link add bridge0 up type bridge", "addr add 172.17.0.1/16 dev bridge0",
			fmt.Sprintf("link add fabric up type veth peer name port%d netns %s", i, n.name("switch")),
			fmt.Sprintf("addr add %s/24 dev fabric", n.address(i)), fmt.Sprintf("addr add fd77::%d/64 dev fabric nodad", i+1))
		n.ip("switch", fmt.Sprintf("link set port%d up master ports", i))
	}
	return n
}

func (n network) name(machine any) string { return fmt.Sprint(n.prefix, machine) }

func (network) address(machine int) string { return fmt.Sprint("10.77.0.", machine+1) }

func (n network) addNamespace(machine any) {
	if out, err := exec.Command("ip", "netns", "add", n.name(machine)).CombinedOutput(); err != nil {
		n.t.Skipf("needs ip and the right to make network namespaces: %v %s", err, out)
	}
	n.t.Cleanup(func() { _ = exec.Command("ip", "netns", "delete", n.name(machine)).Run() })
}

func (n network) ip(machine any, commands ...string) {
	cmd := exec.Command("ip", "-n", n.name(machine), "-batch", "-")
	cmd.Stdin = strings.NewReader(strings.Join(commands, "\n") + "\n")
	if out, err := cmd.CombinedOutput(); err != nil {
		n.t.Fatalf("%q: %v %s", commands, err, out)
	}
}

// enter returns the words that run a command on a machine, whose host name is its address.
func (n network) enter(machine int) []string {
	return []string{
		"ip", "netns", "exec", n.name(machine), "unshare", "--uts",
		"sh", "-c", `echo "$0" >/proc/sys/kernel/hostname && exec "$@"`, n.address(machine),
	}
}

// start puts rank i on machine places[i].
func (n network) start(places []int, env ...string) rankProcesses {
	var job rankProcesses
	for rank, machine := range places {
		job = append(job, startRank(n.t, rank, len(places), n.enter(machine), env...))
	}
	return job
}

func TestAcrossMachines(t *testing.T) {
	t.Parallel()
	n := newNetwork(t, 4)
	job := n.start([]int{0, 1, 0, 2, 3, 1}, "MASTER_ADDR="+n.address(0), "MASTER_PORT=29500", "SHOAL_PEER_TIMEOUT=2s")
	job.tell("join")
	job.expect("joined 4 hosts")
	job.tell("gather")
	job.expect("gathered")

	// Rank 3 is alone on its machine, so nobody sees its process.
	job[3].tell("fork")
	receive(t, job[3].lines)
	job[3].signal(syscall.SIGKILL)
	job.without(3).expectPromptly("3 died")

	n.ip("switch", "link set port0 down")
	job.without(0, 2, 3).expect("0 silent", "2 silent")
	job.without(1, 3, 4, 5).expect("1 silent", "4 silent", "5 silent")
}

func TestIDAcrossMachines(t *testing.T) {
	t.Parallel()
	n := newNetwork(t, 3)
	for _, setting := range []string{"UNSET=", "NCCL_SOCKET_FAMILY=AF_INET6", "NCCL_SOCKET_IFNAME=^ib,bridge"} {
		maker := startRank(t, 0, 1, n.enter(2), setting)
		maker.tell("id")
		job := n.start([]int{0, 1, 1}, setting)
		job.tell("join " + receive(t, maker.lines))
		job.expect("joined 2 hosts")
	}
}

func TestCommIDAcrossMachines(t *testing.T) {
	t.Parallel()
	job := newNetwork(t, 2).start([]int{0, 1}, "NCCL_COMM_ID=[fd77::1]:4000", "SHOAL_SECRET=sesame")
	job.tell("id")
	job[1].tell("join " + receive(t, job[1].lines))
	time.Sleep(50 * time.Millisecond)
	job[0].tell("join " + receive(t, job[0].lines))
	job.expect("joined 2 hosts")
}

func TestUnreachableInterfaceFailsTheJoin(t *testing.T) {
	t.Parallel()
	n := newNetwork(t, 2)
	job := n.start([]int{0, 1}, "NCCL_COMM_ID="+n.address(0)+":4000", "NCCL_SOCKET_IFNAME=bridge")
	job.tell("join")
	for _, p := range job {
		if line := receive(t, p.lines); !strings.Contains(line, "cannot reach rank") || !strings.Contains(line, "set NCCL_SOCKET_IFNAME") {
			t.Errorf("rank %d said %q", p.rank, line)
		}
	}
}

package test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/shoal/shoal"
)

// machine is a set of namespaces with no way out, and a /dev/shm of 64 MB. Unlike a sandbox it shares the
// test's pids, so its ranks can be signalled.
type machine struct {
	t      *testing.T
	holder *process
}

func newMachine(t *testing.T) machine {
	t.Helper()
	words := []string{
		"unshare", "--net", "--ipc", "--mount", "--propagation=private", "sh", "-ec",
		`ip link set lo up; mount -t tmpfs -o size=64m tmpfs /dev/shm; exec "$@"`, "sh",
	}
	if out, err := exec.Command(words[0], append(words[1:], "true")...).CombinedOutput(); err != nil {
		t.Skipf("needs unshare, ip and the right to make namespaces: %v %s", err, out)
	}
	m := machine{t, actorRole.start(t, words)}
	m.holder.tell(cue{Act: nothing})
	hear[ending](m.holder)
	return m
}

func (m machine) enter() []string {
	return []string{"nsenter", fmt.Sprint("--target=", m.holder.pid()), "--net", "--ipc", "--mount"}
}

func (m machine) shell(format string, args ...any) string {
	m.t.Helper()
	words := append(m.enter(), "sh", "-ec", fmt.Sprintf(format, args...))
	out, err := exec.Command(words[0], words[1:]...).CombinedOutput()
	if err != nil {
		m.t.Fatalf("%q: %v %s", words, err, out)
	}
	return string(out)
}

// openOn puts a rank on each of the machines, which may repeat.
func openOn(machines []machine, env ...string) *cast {
	c := &cast{t: machines[0].t}
	for rank, place := range jobEnvironments(len(machines)) {
		c.processes = append(c.processes, actorRole.start(c.t, machines[rank].enter(), append(place, env...)...))
	}
	c.succeed(cue{Act: join, Name: string(onHost)})
	return c
}

func canPartition() bool {
	_, err := exec.LookPath("nft")
	return err == nil && exec.Command("unshare", "--net", "true").Run() == nil
}

// pairSettings are for ranks on a pair of machines, with rank 0 on the near one.
var pairSettings = []string{"SHOAL_COMM_ID=10.79.0.1:4000", "SHOAL_SOCKET_IFNAME==fabric", "SHOAL_SECRET=sesame"}

func newMachinePair(t *testing.T) (near, far machine) {
	t.Helper()
	if !canPartition() {
		t.Skip("needs nft, and the right to make namespaces")
	}
	near, far = newMachine(t), newMachine(t)
	near.shell("ip link add fabric up type veth peer name fabric netns %d; ip address add 10.79.0.1/24 dev fabric", far.holder.pid())
	far.shell("ip link set fabric up; ip address add 10.79.0.2/24 dev fabric")
	return near, far
}

func (m machine) cutOff() {
	m.shell(`nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; policy drop; };
		add chain inet cut out { type filter hook postrouting priority 0; policy drop; }'`)
}

func TestPartition(t *testing.T) {
	t.Parallel()
	near, far := newMachinePair(t)
	c := openOn([]machine{near, far, near}, append(pairSettings, peerTimeoutSetting)...)

	q := cue{Act: sumForever, Count: 64 << 10}
	waitForFar, wait := c.start(q, 1), c.start(q, 0, 2)
	time.Sleep(underWay)
	far.cutOff()
	endings := c.within(silenceLimit, wait)
	c.wantBlame(endings, shoal.ErrRankLost, 1)
	c.wantWords(endings, "cut off")
	c.checkShrink([]int{0, 2})
	// From its own side, it is the others that are cut off.
	if e := waitForFar()[1]; !e.is(shoal.ErrRankLost) {
		t.Errorf("rank 1: %q", e.Message)
	}
}

// sumShared takes the count in KiB.
var sumShared = defineAct("sum shared", func(a *actor, c cue) error {
	data, err := a.Alloc(a.ctx, shoal.Uint8, c.Count<<10)
	if err != nil {
		return err
	}
	hostBytes(data)[data.Len()-1] = 1
	if err := a.AllReduce(a.ctx, data, data, shoal.Sum); err != nil {
		return err
	}
	if int(hostBytes(data)[data.Len()-1]) != a.Size() {
		return errors.New("the sum is wrong")
	}
	return nil
})

func TestASmallDevShmServesAndAKillLeavesNothing(t *testing.T) {
	t.Parallel()
	m, folder := newMachine(t), t.TempDir()
	c := openOn(slices.Repeat([]machine{m}, 2), "TMPDIR="+folder, "HOME="+folder, "XDG_RUNTIME_DIR="+folder, "XDG_CACHE_HOME="+folder)
	c.succeed(cue{Act: sumShared, Count: 48 << 10})
	c.start(cue{Act: sumForever, Count: 64 << 10})
	time.Sleep(underWay)
	for _, p := range c.processes {
		p.signal(syscall.SIGKILL)
	}
	for _, p := range c.processes {
		p.kill()
	}

	if left := m.shell("ls -A /dev/shm; ls -A %s; tail -qn +2 /proc/net/unix /proc/sysvipc/*", folder); left != "" {
		t.Errorf("left behind: %s", left)
	}
	namespace := func(pid any) string {
		link, _ := os.Readlink(fmt.Sprintf("/proc/%v/ns/ipc", pid))
		return link
	}
	entries, err := os.ReadDir("/proc")
	must(t, err)
	for _, entry := range entries {
		if pid := entry.Name(); pid != fmt.Sprint(m.holder.pid()) && namespace(pid) == namespace(m.holder.pid()) {
			t.Errorf("process %s is left", pid)
		}
	}
}

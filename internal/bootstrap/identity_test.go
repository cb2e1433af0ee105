package bootstrap

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

// place returns the variables of a scripted job whose rank 0 is on the first machine.
func (n network) place(more ...string) []string {
	return append([]string{"MASTER_ADDR=" + n.address(0), "MASTER_PORT=29500"}, more...)
}

func (n network) join(machine, rank, size int, env ...string) *rankProcess {
	p := startRank(n.t, rank, size, n.enter(machine), n.place(env...)...)
	p.tell("join")
	return p
}

const otherUser = 4321

// joinAsOtherUser starts one of two ranks. It runs the program through a descriptor, because that user cannot reach its folder.
func (n network) joinAsOtherUser(machine, rank int, env ...string) *rankProcess {
	if _, err := exec.LookPath("setpriv"); err != nil {
		n.t.Skip(err)
	}
	home := n.t.TempDir()
	check(n.t, os.Chmod(filepath.Dir(home), 0o711), os.Chown(home, otherUser, otherUser))
	become := fmt.Sprintf(`exec setpriv --reuid=%d --regid=%[1]d --clear-groups /proc/self/fd/3 3<"$0"`, otherUser)
	p := startRank(n.t, rank, 2, append(n.enter(machine), "sh", "-c", become), append(n.place("HOME="+home), env...)...)
	p.tell("join")
	return p
}

// says wants the texts in the next line, which must come long before the rank's time is up.
func (p *rankProcess) says(texts ...string) {
	p.t.Helper()
	select {
	case line := <-p.lines:
		wantText(p.t, errors.New(line), texts...)
	case <-time.After(waitLimit / 2):
		p.t.Fatalf("rank %d did not say %q", p.rank, texts)
	}
}

func (p *rankProcess) name() string {
	return fmt.Sprintf("rank %d (pid %d on ", p.rank, p.cmd.Process.Pid)
}

func TestJobsWithOneAddressStayApart(t *testing.T) {
	t.Parallel()
	for machines := 1; machines <= 2; machines++ {
		t.Run(fmt.Sprint(machines, " machines"), func(t *testing.T) {
			t.Parallel()
			n := newNetwork(t, machines)
			a0, b1 := n.join(0, 0, 2, "SLURM_JOB_ID=7"), n.join(machines-1, 1, 2, "SLURM_JOB_ID=8")
			a0.says("WARN", b1.name(), "SLURM_JOB_ID is 8 there and 7 here", "SHOAL_JOB")
			b1.says("WARN", a0.name(), "SLURM_JOB_ID is 7 there and 8 here", "SHOAL_JOB")
			joined := fmt.Sprint("joined ", machines, " hosts")
			rankProcesses{b1, n.join(0, 0, 2, "SLURM_JOB_ID=8")}.expect(joined)
			rankProcesses{a0, n.join(machines-1, 1, 2, "SLURM_JOB_ID=7")}.expect(joined)
		})
	}
}

func TestOneJobInTwoAllocationsIsToldWhatToSet(t *testing.T) {
	t.Parallel()
	n := newNetwork(t, 2)
	// torchrun's store has the port, so these two do not even dial the same.
	const underTorchrun = "TORCHELASTIC_USE_AGENT_STORE=True"
	n.join(0, 0, 2, underTorchrun, "PBS_JOBID=1.head", "SHOAL_TIMEOUT=5s")
	lost := n.join(1, 1, 2, underTorchrun, "SHOAL_TIMEOUT=4s", "SHOAL_DEBUG=error")
	lost.says("error:", "PBS_JOBID is 1.head there and unset here", "give every rank the same SHOAL_JOB")
	rankProcesses{n.join(0, 0, 2, "PBS_JOBID=1.head", "SHOAL_JOB=x"), n.join(1, 1, 2, "SHOAL_JOB=x")}.expect("joined 2 hosts")
}

func TestCommIDsOfTwoJobsStayApart(t *testing.T) {
	t.Parallel()
	n := newNetwork(t, 2)
	var job rankProcesses
	for rank := range 2 {
		p := startRank(t, rank, 2, n.enter(rank), "NCCL_COMM_ID="+n.address(0)+":4000", fmt.Sprint("LSB_JOBID=", rank))
		p.tell("id")
		p.tell("join " + receive(t, p.lines))
		job = append(job, p)
	}
	job[1].says("LSB_JOBID is 0 there and 1 here")
}

func TestHostsWithDifferentKeysAreRefused(t *testing.T) {
	t.Parallel()
	n := newNetwork(t, 2)
	near, far := filepath.Join(t.TempDir(), ".shoal.key"), filepath.Join(t.TempDir(), ".shoal.key")
	first, second := n.join(0, 0, 2, "HOME="+filepath.Dir(near)), n.join(1, 1, 2, "HOME="+filepath.Dir(far))
	for _, p := range []*rankProcess{first, second} {
		p.says(first.name(), second.name(), near, far, "copy one of these files to every host", "SHOAL_SECRET")
	}
	key, err := os.ReadFile(near)
	check(t, err, os.WriteFile(far, []byte(strings.TrimSpace(string(key))+"\r\n"), 0o600))
	rankProcesses{first, n.join(1, 1, 2, "HOME="+filepath.Dir(far))}.expect("joined 2 hosts")
}

func TestAHomeThatCannotHoldAKey(t *testing.T) {
	t.Parallel()
	missing := "HOME=" + filepath.Join(t.TempDir(), "missing")
	n := newNetwork(t, 2)
	first, second := n.join(0, 0, 2, missing), n.join(1, 1, 2)
	second.says("error:", first.name(), "no such file", "set HOME", "SHOAL_SECRET")
	for line := ""; !strings.HasPrefix(line, "error:"); { // a warning may come first
		line = receive(t, first.lines)
		wantText(t, errors.New(line), "cannot make the key file")
	}
	rankProcesses{n.join(0, 0, 2, missing, "SHOAL_SECRET=sesame"), n.join(1, 1, 2, missing, "SHOAL_SECRET=sesame")}.expect("joined 2 hosts")

	readOnly := t.TempDir()
	check(t, os.Chmod(readOnly, 0o555))
	n.join(0, 0, 2)
	n.joinAsOtherUser(1, 1, "HOME="+readOnly).says("error:", "permission denied", "set HOME to a writable folder")
}

func TestOneHostNeedsNoKey(t *testing.T) {
	t.Parallel()
	n, home := newNetwork(t, 1), t.TempDir()
	// The early ranks try the port and the Unix socket in turn, and some find the port first.
	job := n.start(slices.Repeat([]int{0}, 8), n.place("HOME="+home)...)
	job[1:].tell("join")
	time.Sleep(500 * time.Millisecond)
	job[0].tell("join")
	job.expect("joined 1 hosts")
	_, err := os.Stat(filepath.Join(home, ".shoal.key"))
	wantError(t, err, fs.ErrNotExist)
}

func TestAnotherUserIsToldSo(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		machine int
		address string
	}{"on another host": {1, "10.77.0.1"}, "on one host": {0, "10.77.0.1"}, "with no port": {0, "127.0.0.1"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n, address := newNetwork(t, 2), "MASTER_ADDR="+c.address
			first, other := n.join(0, 0, 2, address), n.joinAsOtherUser(c.machine, 1, address)
			other.says("error:", first.name(), "runs as another user, 0,", "run every rank as one user")
			first.says("WARN", other.name(), fmt.Sprint("runs as another user, ", otherUser))
			rankProcesses{first, n.join(c.machine, 1, 2, address)}.expect(fmt.Sprint("joined ", 1+c.machine, " hosts"))
		})
	}
}

func TestTwoUsersShareALoopbackPort(t *testing.T) {
	t.Parallel()
	n, address := newNetwork(t, 1), "MASTER_ADDR=127.0.0.1"
	mine, theirs := n.join(0, 0, 2, address), n.joinAsOtherUser(0, 1, address)
	rankProcesses{mine, theirs}.expectNothing(400 * time.Millisecond)
	rankProcesses{theirs, n.joinAsOtherUser(0, 0, address)}.expect("joined 1 hosts")
	rankProcesses{mine, n.join(0, 1, 2, address)}.expect("joined 1 hosts")
}

func TestBothClaimantsOfARankAreNamed(t *testing.T) {
	t.Parallel()
	for rank := range 2 {
		t.Run(fmt.Sprint("rank ", rank), func(t *testing.T) {
			t.Parallel()
			n, quiet := newNetwork(t, 2), "SHOAL_DEBUG=error"
			one, another := n.join(0, rank, 3, quiet), n.join(1, rank, 3, quiet)
			for _, p := range []*rankProcess{one, another, n.join(0, 1-rank, 3, quiet)} {
				p.says("error:", one.name(), another.name(), "give every process its own rank")
			}
		})
	}
}

func TestASurplusProcessIsToldWhoHasItsRank(t *testing.T) {
	t.Parallel()
	n := newNetwork(t, 2)
	job := rankProcesses{n.join(0, 0, 2), n.join(1, 1, 2)}
	job.expect("joined 2 hosts")
	for rank, holder := range job {
		surplus := n.join(rank, rank, 2, "SHOAL_TIMEOUT=1s")
		surplus.says("WARN", "two processes claim one rank", holder.name(), surplus.name())
		surplus.says("error:", holder.name(), surplus.name())
	}
	job.tell("gather")
	job.expect("gathered")
}

package test

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// sandbox is a machine for a launcher, which listens and dials wherever it likes and leaves daemons behind.
// It has its own network, host name and process tree, and all that runs in it ends with the test.
type sandbox struct {
	t        *testing.T
	holder   int // the process whose namespaces these are
	folder   string
	hostname string
}

// Slurm asks glibc for configured address families only, and 127.0.0.1 does not count: hence 127.0.0.2.
// Libraries name files in /dev/shm by process number, and those repeat between sandboxes.
// The shell is the sandbox's first process. It reaps orphans while it waits, and its exit kills the others.
const sandboxScript = `
	ip link set lo up
	ip address add 127.0.0.2/8 dev lo
	echo "$0" >/proc/sys/kernel/hostname
	printf '127.0.0.1 localhost\n10.78.0.1 node1\n10.78.0.2 node2\n' >"$1/hosts"
	mount --bind "$1/hosts" /etc/hosts
	mount -t tmpfs tmpfs /dev/shm
	echo ready
	cat
	exit`

func newSandbox(t *testing.T, hostname string) sandbox {
	t.Helper()
	s := sandbox{t: t, folder: t.TempDir(), hostname: hostname}
	holder := exec.Command("unshare", "--net", "--uts", "--pid", "--mount-proc", "--propagation=private", "--kill-child",
		"sh", "-ec", sandboxScript, hostname, s.folder)
	var complaint strings.Builder
	holder.Stderr = &complaint
	input, err := holder.StdinPipe()
	must(t, err)
	output, err := holder.StdoutPipe()
	must(t, err)
	if err = holder.Start(); err == nil {
		if _, err = bufio.NewReader(output).ReadString('\n'); err != nil {
			_ = holder.Wait() // for the complaint
		}
	}
	if err != nil {
		t.Skipf("needs unshare, ip and the right to make namespaces: %v %s", err, complaint.String())
	}
	t.Cleanup(func() {
		_ = input.Close()
		_ = holder.Wait()
	})
	s.holder = holder.Process.Pid
	return s
}

// command inherits no variables of whatever launched the test. A test's sandboxes share a home.
func (s sandbox) command(words ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(background, 2*processPatience)
	s.t.Cleanup(cancel)
	enter := []string{
		fmt.Sprint("--target=", s.holder), "--net", "--uts", "--mount",
		fmt.Sprintf("--pid=/proc/%d/ns/pid_for_children", s.holder),
	}
	cmd := exec.CommandContext(ctx, "nsenter", append(enter, words...)...)
	cmd.Env = []string{
		"PATH=" + os.Getenv("PATH"), "HOME=" + filepath.Dir(s.folder), "TMPDIR=" + s.folder,
		"SHOAL_TIMEOUT=" + processPatience.String(), "GORACE=atexit_sleep_ms=0",
	}
	cmd.WaitDelay = time.Second
	return cmd
}

// outputOf wants the command to succeed.
func outputOf(t *testing.T, cmd *exec.Cmd) []byte {
	t.Helper()
	var complaint strings.Builder
	cmd.Stderr = &complaint
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v: %v\n%s%s", cmd, err, output, complaint.String())
	}
	return output
}

package main

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"
)

// startRanks runs a script as two ranks, and returns the first line that each prints.
func startRanks(t *testing.T, script string) (*exec.Cmd, []string) {
	t.Helper()
	cmd := shoalCommand(t, "run", "-n", "2", "--no-prefix", "--", "sh", "-c", script)
	stdout, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	var lines []string
	for scanner := bufio.NewScanner(stdout); len(lines) < 2 && scanner.Scan(); {
		lines = append(lines, scanner.Text())
	}
	if len(lines) < 2 {
		t.Fatal("the ranks ended early:", cmd.Wait())
	}
	return cmd, lines
}

// awaitState waits until a process is in one of the states; a process that is gone counts as Z.
func awaitState(t *testing.T, pid, states string) {
	t.Helper()
	state := ""
	for deadline := time.Now().Add(10 * time.Second); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		state = "Z"
		if stat, err := os.ReadFile("/proc/" + pid + "/stat"); err == nil {
			state = strings.Fields(string(stat))[2]
		}
		if strings.Contains(states, state) {
			return
		}
	}
	t.Errorf("process %s is in state %s, want one of %s", pid, state, states)
}

func send(t *testing.T, cmd *exec.Cmd, sig syscall.Signal) {
	t.Helper()
	if err := cmd.Process.Signal(sig); err != nil {
		t.Fatal(err)
	}
}

func TestRunReturnsTheFailedRanksStatus(t *testing.T) {
	got := runShoal(t, "run", "-n", "2", "sh", "-c", `[ $RANK = 0 ] || { echo out; echo err >&2; exit 9; }`)
	if want := (outcome{"[1] out\n", "[1] err\nshoal: rank 1 exited with status 9\n", 9}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestRunForwardsSignals(t *testing.T) {
	for _, sig := range []syscall.Signal{syscall.SIGTERM, syscall.SIGUSR1} {
		cmd, _ := startRanks(t, fmt.Sprintf(`trap 'exit 42' %d; echo ready; while :; do sleep 0.05; done`, sig))
		send(t, cmd, sig)
		if err := cmd.Wait(); cmd.ProcessState.ExitCode() != 42 {
			t.Errorf("%v: got %v, want the status of the ranks' handler", sig, err)
		}
	}
}

func TestRunSuspendsAndResumesRanks(t *testing.T) {
	cmd, pids := startRanks(t, `echo $$; exec sleep 30`)
	send(t, cmd, syscall.SIGTSTP)
	awaitState(t, pids[0], "T")
	awaitState(t, fmt.Sprint(cmd.Process.Pid), "T")
	send(t, cmd, syscall.SIGCONT)
	awaitState(t, pids[0], "SR")
	send(t, cmd, syscall.SIGTERM)
	if err := cmd.Wait(); cmd.ProcessState.ExitCode() != 128+int(syscall.SIGTERM) {
		t.Error(err)
	}
}

func TestRanksAndTheirChildrenDieWithTheLauncher(t *testing.T) {
	cmd, lines := startRanks(t, `sleep 30 & sleep 0.2; echo $$ $!; wait`)
	send(t, cmd, syscall.SIGKILL)
	_ = cmd.Wait()
	for pid := range strings.FieldsSeq(strings.Join(lines, " ")) {
		awaitState(t, pid, "Z")
	}
}

func TestRunRefusesBadFlags(t *testing.T) {
	wantAdvice(t, map[string]string{
		"run true":                    "number of ranks",
		"run -n 2":                    "program to start",
		"run --gloo true":             "python -m shoal run",
		"run -n two true":             "shoal run --help",
		"run -n 2 --bind socket true": "use core or none",
	})
}

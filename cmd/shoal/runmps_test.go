package main

import (
	"bufio"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

// mockMPS puts a control program on the path, and returns what it has been told so far.
func mockMPS(t *testing.T, status string) (told func() string) {
	dir := t.TempDir()
	log := filepath.Join(dir, "log")
	script := "#!/bin/sh\n[ -d \"$CUDA_MPS_PIPE_DIRECTORY\" ] && echo $* $(cat) >>" + log + "\nexit " + status
	if err := os.WriteFile(filepath.Join(dir, "nvidia-cuda-mps-control"), []byte(script), 0o700); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	return func() string {
		text, _ := os.ReadFile(log)
		return string(text)
	}
}

func TestRunStopsMPSAfterAFailure(t *testing.T) {
	told := mockMPS(t, "0")
	t.Setenv("CUDA_VISIBLE_DEVICES", "5,2")
	got := runShoal(t, "run", "--mps", "sh", "-c", `echo ${RANK-none} $CUDA_VISIBLE_DEVICES $CUDA_MPS_PIPE_DIRECTORY; exit 7`)
	dir, ok := strings.CutPrefix(strings.TrimSpace(got.stdout), "none 0,1 ")
	if _, err := os.Stat(dir); !ok || err == nil || got.status != 7 || told() != "-d\nquit\n" {
		t.Errorf("got %+v, and MPS got %q", got, told())
	}
}

func TestMPSEndsWithAKilledLauncher(t *testing.T) {
	told := mockMPS(t, "0")
	cmd := shoalCommand(t, "run", "--mps", "sh", "-c", `echo $CUDA_MPS_PIPE_DIRECTORY; exec sleep 30`)
	stdout, err := cmd.StdoutPipe()
	if err != nil || cmd.Start() != nil {
		t.Fatal("the command did not start")
	}
	dir, _ := bufio.NewReader(stdout).ReadString('\n')
	send(t, cmd, syscall.SIGKILL)
	_ = cmd.Wait()
	for deadline := time.Now().Add(20 * time.Second); err == nil && time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		_, err = os.Stat(strings.TrimSpace(dir))
	}
	if err == nil || told() != "-d\nquit -t 1\n" {
		t.Errorf("%s: %v; MPS got %q", dir, err, told())
	}
}

func TestRunSaysWhatItLacks(t *testing.T) {
	mockMPS(t, "1")
	wantAdvice(t, map[string]string{
		"run --mps echo started": "nvidia-smi", "run --nccl true": "run make", "run --nccl -n 0 true": "number of ranks",
		"run --nccl": "program to start",
	})
	t.Setenv("PATH", t.TempDir())
	wantAdvice(t, map[string]string{"run --mps true": "leave out --mps"})
}

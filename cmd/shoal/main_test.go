package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/shoal/shoal/internal/version"
)

// asCommand makes the test binary act as shoal, in the ranks that it starts too.
const asCommand = "TEST_AS_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

func shoalCommand(t *testing.T, args ...string) *exec.Cmd {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute) // it may have to compile the emulated kernels
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, os.Args[0], args...)
	cmd.Env = append(os.Environ(), asCommand+"=1", "GORACE=atexit_sleep_ms=0")
	return cmd
}

type outcome struct {
	stdout, stderr string
	status         int
}

func runShoal(t *testing.T, args ...string) outcome {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd := shoalCommand(t, args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return outcome{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// wantAdvice checks that each command line is refused with one line that holds its advice.
func wantAdvice(t *testing.T, adviceFor map[string]string) {
	t.Helper()
	for line, advice := range adviceFor {
		got := runShoal(t, strings.Fields(line)...)
		if got.status != 1 || got.stdout != "" || !strings.Contains(got.stderr, advice) || strings.Count(got.stderr, "\n") != 1 {
			t.Errorf("shoal %s: got %+v, want %q", line, got, advice)
		}
	}
}

func TestTheVersionIsTheSameEverywhere(t *testing.T) {
	t.Setenv("NCCL_DEBUG", "VERSION")
	for line, format := range map[string]string{
		"version": "shoal %s\n", "--version": "shoal %s\n", "doctor --json": `"shoal_version": "%s"`, "bench -e 8": "Shoal version %s\n", "bench -b 8 -e 8": "# Shoal %s\n",
	} {
		if got := runShoal(t, strings.Fields(line)...); !strings.Contains(got.stdout+got.stderr, fmt.Sprintf(format, version.Number)) {
			t.Errorf("%s: %+v", line, got)
		}
	}
}

package main

import (
	"context"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/shoal/shoal/bench/internal/contest"
)

func TestMain(m *testing.M) {
	if os.Getenv("TEST_AS_COMMAND") == "" {
		os.Exit(m.Run())
	}
	main()
}

func runHost(t *testing.T, flags ...string) (stdout []byte, stderr string, err error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, os.Args[0], append(flags, "--json", "--sizes", "8,256K", "--batch", "1ms")...)
	cmd.Env = append(os.Environ(), "TEST_AS_COMMAND=1", "GORACE=atexit_sleep_ms=0")
	var printed strings.Builder
	cmd.Stderr = &printed
	stdout, err = cmd.Output()
	return stdout, printed.String(), err
}

// Peers take part if an earlier run has installed them.
func TestComparison(t *testing.T) {
	openMPI := filepath.Join("..", "..", contest.PeersDir, "openmpi")
	flags, contenders := []string{"--peers", openMPIWithUCX, "--openmpi", openMPI}, 2
	if _, err := os.Stat(filepath.Join(openMPI, "bin", "mpiexec")); err != nil {
		flags, contenders = []string{"--peers="}, 1
	}
	stdout, stderr, err := runHost(t, append(flags, "--rounds", "3")...)
	var got result
	if err != nil || json.Unmarshal(stdout, &got) != nil || len(got.Series) != contenders || len(got.Leads) != contenders-1 {
		t.Fatalf("%v\n%s\n%s", err, stdout, stderr)
	}
	for _, point := range got.Find(shoalName).Points {
		if len(point.Samples) != 3 || point.Microseconds <= 0 || point.Plan == "" || point.Allocations == nil {
			t.Errorf("got %+v", point)
		}
	}
}

func TestPreload(t *testing.T) {
	launcher := os.Getenv("SHOAL_TEST_HYDRA")
	if launcher == "" || testing.Short() {
		t.Skip("takes some seconds, and needs SHOAL_TEST_HYDRA to name MPICH's mpiexec")
	}
	t.Chdir(filepath.Join("..", ".."))
	t.Setenv("SHOAL_DEBUG", "info")
	stdout, stderr, err := runHost(t, "--preload", "--peers", tunedMPICH, "--mpich", filepath.Dir(filepath.Dir(launcher)), "--rounds", "1")
	var got result
	if err != nil || json.Unmarshal(stdout, &got) != nil || len(got.Leads) != 1 || got.Leads[0].Of != tunedMPICH+preloadedSuffix {
		t.Fatalf("%v\n%s\n%s", err, stdout, stderr)
	}
	if strings.Count(stderr, ": offloaded ") != 2 || strings.Contains(stderr, ": offloaded 0 ") {
		t.Errorf("want offloads on the two ranks of one contender:\n%s", stderr)
	}
}

func TestShoalOverTCP(t *testing.T) {
	stdout, stderr, err := runHost(t, "--tcp", "--peers=", "--rounds", "2")
	var got result
	if err != nil || json.Unmarshal(stdout, &got) != nil || !got.TCP || len(got.Find(shoalName).Points) != 2 {
		t.Fatalf("%v\n%s\n%s", err, stdout, stderr)
	}
}

func TestTimeoutEndsTheRun(t *testing.T) {
	_, stderr, err := runHost(t, "--peers=", "--rounds", "1000000", "--timeout", "300ms")
	if err == nil || !strings.Contains(stderr, "see --timeout") {
		t.Errorf("got %v: %s", err, stderr)
	}
}

func TestWideComparison(t *testing.T) {
	launcher := os.Getenv("SHOAL_TEST_OPENMPI")
	if launcher == "" || testing.Short() {
		t.Skip("needs SHOAL_TEST_OPENMPI to name Open MPI's mpirun")
	}
	stdout, stderr, err := runHost(t, "--wide", "--peers", openMPIAlone, "--openmpi", filepath.Dir(filepath.Dir(launcher)),
		"--ranks", "3", "--cases", "45", "--largest", "300K", "--rounds", "1")
	var got contest.Survey
	if err != nil || json.Unmarshal(stdout, &got) != nil || len(got.Findings) != 45 || got.Findings[0].Ratio > got.Findings[44].Ratio {
		t.Fatalf("%v\n%s\n%s", err, stdout, stderr)
	}
}

package main

import (
	"context"
	"encoding/json"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/shoal/shoal/internal/device"
	"github.com/shoal/shoal/internal/device/emulator"
)

func TestMain(m *testing.M) {
	if os.Getenv("TEST_AS_COMMAND") == "" {
		os.Exit(m.Run())
	}
	machine, err := emulator.New(emulator.Options{})
	if err != nil {
		log.Fatal(err)
	}
	device.UseDriver(machine)
	main()
}

// The emulator's memory is private to a process, so the job has one rank.
func TestComparisonOnTheEmulator(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	dir := t.TempDir()
	library, log := filepath.Join(dir, "libnccl.so.2"), filepath.Join(dir, "mps.log")
	if output, err := exec.CommandContext(ctx, "cc", "-shared", "-fPIC", "-o", library, "testdata/nccl.c").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	control := "#!/bin/sh\n[ -d \"$CUDA_MPS_PIPE_DIRECTORY\" ] && echo $* $(cat) >>" + log
	if err := os.WriteFile(filepath.Join(dir, "nvidia-cuda-mps-control"), []byte(control), 0o700); err != nil {
		t.Fatal(err)
	}

	cmd := exec.CommandContext(ctx, os.Args[0], "--nccl", library, "--json",
		"--ranks", "1", "--sizes", "1K,256K", "--rounds", "2", "--calls", "2", "--timeout", "2m")
	cmd.Env = append(os.Environ(), "TEST_AS_COMMAND=1", "PATH="+dir+":"+os.Getenv("PATH"))
	var stderr strings.Builder
	cmd.Stderr = &stderr
	stdout, _ := cmd.Output()
	var got result
	if err := json.Unmarshal(stdout, &got); err != nil || len(got.Tables) != 2 {
		t.Fatalf("%v\n%s\n%s", err, stdout, &stderr)
	}
	if got.NCCLVersion != "2.32.3" || len(got.LeftOut) != 2 || len(got.Floors) != 2 || len(got.Tables[0].Leads) != 2 {
		t.Errorf("got %s", stdout)
	}
	for mode, table := range got.Tables {
		for _, series := range table.Series {
			faulty := isNCCL(series.Name) && allModes[mode] == "graph"
			if wrong := series.Points[1].Wrong; faulty != (wrong > 0) {
				t.Errorf("%s: %s has %d wrong elements", table.Title, series.Name, wrong)
			}
		}
	}
	if cmd.ProcessState.ExitCode() != 1 || !strings.Contains(stderr.String(), "elements wrong") {
		t.Errorf("got %v: %s", cmd.ProcessState, &stderr)
	}
	if commands, _ := os.ReadFile(log); string(commands) != "-d\nquit\n" {
		t.Errorf("MPS got %q", commands)
	}
}

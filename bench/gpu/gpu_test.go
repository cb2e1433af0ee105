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

	"github.com/shoal/shoal/bench/internal/contest"
	"github.com/shoal/shoal/internal/device/devicetest"
	"github.com/shoal/shoal/internal/device/emulator"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/tools/bench"
)

func TestMain(m *testing.M) {
	if os.Getenv("TEST_AS_COMMAND") == "" {
		os.Exit(m.Run())
	}
	machine, err := emulator.New(emulator.Options{})
	if err != nil {
		log.Fatal(err)
	}
	devicetest.UseDriver(machine)
	main()
}

// onTheEmulator runs a comparison with a stand-in for NCCL, which it also offers as Shoal's library if asked to. The
// emulator's memory is private to a process, so the job has one rank.
func onTheEmulator(t *testing.T, asShoal bool, arguments ...string) (stdout []byte, stderr string, status int) {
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

	if asShoal {
		arguments = append(arguments, "--shoal-nccl", library)
	}
	cmd := exec.CommandContext(ctx, os.Args[0], append(arguments,
		"--nccl", library, "--json", "--ranks", "1", "--rounds", "2", "--calls", "2", "--timeout", "2m")...)
	cmd.Env = append(os.Environ(), "TEST_AS_COMMAND=1", "PATH="+dir+":"+os.Getenv("PATH"))
	var complaints strings.Builder
	cmd.Stderr = &complaints
	stdout, _ = cmd.Output()
	if commands, _ := os.ReadFile(log); string(commands) != "-d\nquit\n" {
		t.Errorf("MPS got %q", commands)
	}
	return stdout, complaints.String(), cmd.ProcessState.ExitCode()
}

func TestWideComparisonChecksEveryCase(t *testing.T) {
	stdout, stderr, status := onTheEmulator(t, true, "--wide", "--cases", "16", "--kinds", "allreduce", "--types", "float32",
		"--ops", "sum", "--memories", "malloc,vmm", "--largest", "64K")
	var got contest.Survey
	if err := json.Unmarshal(stdout, &got); err != nil || len(got.Findings) != 16 || status != 1 {
		t.Fatalf("status %d, %v\n%s\n%s", status, err, stdout, stderr)
	}
	for _, f := range got.Findings {
		if faulty := f.Mode == "graph" && !f.InPlace; faulty != (f.Ours.Wrong > 0) || faulty != (f.Theirs.Wrong > 0) {
			t.Errorf("%s has %d and %d wrong elements", f.Description, f.Ours.Wrong, f.Theirs.Wrong)
		}
	}
}

func TestComparisonOnTheEmulator(t *testing.T) {
	stdout, stderr, status := onTheEmulator(t, false, "--host-floor", "--sizes", "1K,256K")
	var got result
	if err := json.Unmarshal(stdout, &got); err != nil || len(got.Tables) != 2 {
		t.Fatalf("%v\n%s\n%s", err, stdout, stderr)
	}
	if got.NCCLVersion != "2.32.3" || len(got.LeftOut) != 3 || len(got.Floors) != 4 || len(got.Tables[0].Leads) != 2 ||
		len(got.Worst) != 4 || got.Host == nil || got.Host.Written != 256<<10 || got.Host.Microseconds <= 0 {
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
	if status != 1 || !strings.Contains(stderr, "elements wrong") {
		t.Errorf("got status %d: %s", status, stderr)
	}
}

func TestNotesGiveRatesFloorsAndTheWorstSize(t *testing.T) {
	swap := bench.Workload{Collective: bench.SendRecv, Type: reduce.Float32, Ranks: 2}
	table := &contest.Table{
		Series: []*contest.Series{
			{Name: shoalOrdinary, Points: []*contest.Point{{Microseconds: 2}, {Microseconds: 200}}},
			{Name: ncclOrdinary, Points: []*contest.Point{{Microseconds: 3}, {Microseconds: 800}}},
		},
		Leads: []contest.Lead{{Of: shoalOrdinary, Over: ncclOrdinary, Ratios: []float64{1.5, 4}}},
	}
	r := result{CopyRate: 2560, Host: &hostLink{Microseconds: 150}}
	r.add("graph", table, []bench.Workload{swap.Sized(1024), swap.Sized(64e6)})
	notes := strings.Join(r.notes(), "\n")
	for _, want := range []string{
		"GB/s each way at 62500 KiB, graph: shoal 320, nccl 80.",
		"copy floor (100 µs) at 62500 KiB, graph: shoal 50.0%, nccl 12.5%.",
		"PCIe floor (150 µs) at 62500 KiB, graph: shoal 75.0%.",
		"shoal over nccl, graph: 1.50x at 1 KiB.",
	} {
		if !strings.Contains(notes, want) {
			t.Errorf("%q is not in:\n%s", want, notes)
		}
	}
}

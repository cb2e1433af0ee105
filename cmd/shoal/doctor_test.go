package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/device"
	"github.com/shoal/shoal/internal/device/emulator"
	"github.com/shoal/shoal/internal/tools/doctor"
	"github.com/shoal/shoal/internal/tools/selftest"
	"github.com/shoal/shoal/internal/topo/topotest"
)

// twoEmulatedGPUs gives them to the command, and to the processes that it starts.
const twoEmulatedGPUs = "TEST_TWO_EMULATED_GPUS"

func init() {
	if os.Getenv(twoEmulatedGPUs) != "" {
		emulated, err := emulator.New(emulator.Options{Devices: 2, Defines: []string{"SHOAL_EAGER_SPINS=64"}})
		if err != nil {
			panic(err)
		}
		device.UseDriver(emulated)
	}
}

func TestDoctorReportsInJSONAndByItsStatus(t *testing.T) {
	file := filepath.Join(t.TempDir(), "topo.xml")
	if err := os.WriteFile(file, []byte(topotest.MI300X(8, 1)), 0o600); err != nil {
		t.Fatal(err)
	}
	if got := runShoal(t, "doctor", "--file", file); got.status != 0 || !strings.Contains(got.stdout, "No problem found") {
		t.Errorf("got %+v", got)
	}
	t.Setenv("PYTORCH_ROCM_ARCH", "gfx90a")
	got := runShoal(t, "doctor", "--file", file, "--json")
	var report doctor.Report
	if err := json.Unmarshal([]byte(got.stdout), &report); err != nil || got.status != 1 || report.Problems() != 1 {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestDoctorReadsShoalsOwnLog(t *testing.T) {
	t.Setenv("NCCL_DEBUG", "INFO")
	t.Setenv("NCCL_SHM_DISABLE", "1")
	job, log := runShoal(t, "bench", "-e", "8", "--ranks", "3", "--json"), filepath.Join(t.TempDir(), "log")
	if !json.Valid([]byte(job.stdout)) {
		t.Errorf("the log must leave the JSON alone: got %+v", job)
	}
	for text, status := range map[string]int{job.stderr: 0, job.stderr[:strings.LastIndex(job.stderr, "Init timings")]: 1} {
		if err := os.WriteFile(log, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if got := runShoal(t, "doctor", log); got.status != status || !strings.Contains(got.stdout, "1 communicator, of up to 3 ranks") {
			t.Errorf("got %+v, want the status %d", got, status)
		}
	}
}

// Without a GPU, the IPC path must fall back, and say so: the emulator's memory is private to a process.
func TestSelftestRunsEachPathInProcessesOfItsOwn(t *testing.T) {
	if testing.Short() {
		t.Skip("starts many processes")
	}
	_, err := device.OpenDriver()
	emulated, size := err != nil, "64M"
	if emulated {
		t.Setenv(twoEmulatedGPUs, "1")
		size = "16K"
	}
	path := filepath.Join(t.TempDir(), "report.json")
	got := runShoal(t, "doctor", "--selftest", "--size", size, "--report", path)
	var report selftest.Report
	text, _ := os.ReadFile(path)
	if err := json.Unmarshal(text, &report); err != nil || len(report.Sessions) < 4 || emulated && !strings.Contains(got.stdout, "ipc path could not") {
		t.Fatalf("got %+v, %v", got, err)
	}
	transports := map[selftest.Path]string{selftest.SharedHost: "shared-host", selftest.Network: "network"}
	for _, s := range report.Sessions {
		if s.Error != "" || len(s.Measurements) < 15 || strings.Contains(got.stdout, "WRONG") {
			t.Fatalf("%v: got %d measurements, and\n%s", s.Session, len(s.Measurements), got.stdout)
		}
		if m, want := s.Measurements[0], transports[s.Path]; m.Kernel == "" || want != "" && m.Transports != want {
			t.Errorf("%v: got %+v, want a kernel over %s", s.Session, m, want)
		}
	}
	t.Log(got.stdout)
}

func TestDoctorRefusesBadArguments(t *testing.T) {
	wantAdvice(t, map[string]string{
		"doctor no-such.log": "no-such.log", "doctor main.go": "NCCL_DEBUG=INFO", "doctor --sysfs /no/such": "/no/such",
		"doctor x --selftest": "once for each", "doctor --gpu H100": "its log", "doctor x --gpu Z80": "MI300X",
		"doctor --size 1M": "add --selftest", "doctor --selftest --size 1": "16 KiB or more",
	})
}

package main

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/shoal/shoal/internal/device"
	"github.com/shoal/shoal/internal/device/devicetest"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/emulator"
	"github.com/shoal/shoal/internal/net/plugin/plugintest"
	"github.com/shoal/shoal/internal/net/verbs/softroce"
	"github.com/shoal/shoal/internal/tools/doctor"
	"github.com/shoal/shoal/internal/tools/rails"
	"github.com/shoal/shoal/internal/tools/selftest"
	"github.com/shoal/shoal/internal/topo/topotest"
)

// twoEmulatedGPUs gives them to the command, and to the processes that it starts.
const twoEmulatedGPUs = "TEST_TWO_EMULATED_GPUS"

func init() {
	if os.Getenv(twoEmulatedGPUs) != "" {
		emulated, err := emulator.New(emulator.Options{
			Devices: 2, Defines: []string{"SHOAL_EAGER_SPINS=64"}, GPUDirect: driver.GPUDirect{DmaBuf: true},
		})
		if err != nil {
			panic(err)
		}
		devicetest.UseDriver(emulated)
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
	unfinished := regexp.MustCompile(`.*(Init timings|COMPLETE).*\n`).ReplaceAllString(job.stderr, "")
	for text, status := range map[string]int{job.stderr: 0, job.stderr[:strings.LastIndex(job.stderr, "Init timings")]: 0, unfinished: 1} {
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

func TestSelftestThatCannotRunReportsAProblem(t *testing.T) {
	t.Setenv("SHOAL_TIMEOUT", "soon")
	got := runShoal(t, "doctor", "--selftest")
	if got.status != 1 || !strings.Contains(got.stdout, "PROBLEM [selftest-failed]") || !strings.Contains(got.stderr, "SHOAL_TIMEOUT") {
		t.Errorf("got %+v", got)
	}
}

func TestDoctorRefusesBadArguments(t *testing.T) {
	wantAdvice(t, map[string]string{
		"doctor no-such.log": "no-such.log", "doctor main.go": "NCCL_DEBUG=INFO", "doctor --sysfs /no/such": "/no/such",
		"doctor x --selftest": "once for each", "doctor --gpu H100": "its log", "doctor x --gpu Z80": "MI300X",
		"doctor --size 1M": "add --selftest", "doctor --selftest --size 1": "16 KiB or more",
	})
}

// selftestOnHosts starts a rank for each variable, as a launcher does on hosts, and returns rank 0's outcome and report.
func selftestOnHosts(t *testing.T, variables ...string) (outcome, selftest.Report) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	_, port, _ := net.SplitHostPort(listener.Addr().String())
	_ = listener.Close()
	path, outcomes := filepath.Join(t.TempDir(), "report.json"), make([]outcome, len(variables))
	var ranks sync.WaitGroup
	for rank, variable := range variables {
		var stdout, stderr strings.Builder
		cmd := shoalCommand(t, "doctor", "--selftest", "--size", "64K", "--report", path)
		cmd.Stdout, cmd.Stderr = &stdout, &stderr
		cmd.Env = append(cmd.Env, fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", len(variables)), "MASTER_ADDR=127.0.0.1", "MASTER_PORT="+port,
			fmt.Sprint("NCCL_HOSTID=host", rank), "NCCL_SOCKET_IFNAME==lo", "SHOAL_SECRET=test", variable)
		ranks.Go(func() {
			_ = cmd.Run()
			outcomes[rank] = outcome{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
		})
	}
	ranks.Wait()
	var report selftest.Report
	text, _ := os.ReadFile(path)
	if err := json.Unmarshal(text, &report); err != nil || report.Network == nil ||
		slices.ContainsFunc(outcomes[1:], func(o outcome) bool { return o.status != 0 || o.stdout != "" }) {
		t.Fatalf("got %+v, %v", outcomes, err)
	}
	t.Log(outcomes[0].stdout)
	return outcomes[0], report
}

func selftestOnPlugins(t *testing.T, plugins ...*plugintest.Plugin) (outcome, selftest.Report) {
	t.Setenv("SHOAL_NET", "plugin")
	var variables []string
	for _, p := range plugins {
		variables = append(variables, "NCCL_NET_PLUGIN="+p.Path)
	}
	return selftestOnHosts(t, variables...)
}

func problemsOf(report selftest.Report) (text string) {
	for _, f := range report.Findings {
		if f.Severity == doctor.Problem {
			text += f.Check + ": " + f.Cause + "\n"
		}
	}
	return text
}

func TestSelftestUnderALauncher(t *testing.T) {
	if testing.Short() {
		t.Skip("starts many processes")
	}
	// The plugin sets the pace, and one so slow that a busy processor keeps it.
	build := func(t *testing.T, options ...string) *plugintest.Plugin {
		return plugintest.Build(t, 12, append([]string{"ADAPTERS=2", "MBPS=32", "PACES=250,250"}, options...)...)
	}
	t.Run("a slow adapter", func(t *testing.T) {
		good := build(t)
		got, report := selftestOnPlugins(t, good, plugintest.Build(t, 12, "ADAPTERS=2", "MBPS=32", "PACES=250,800"))
		want := regexp.MustCompile(`^slow-adapter: adapter loop1:3 of \S+ \(rank 1, rail 1\): sending .*receiving reached .*\n$`)
		if got.status != 1 || !want.MatchString(problemsOf(report)) {
			t.Errorf("got %+v", got)
		}
		if good.Count("sent_by_0") == 0 || good.Count("sent_by_1") == 0 {
			t.Error("an adapter was not used")
		}
	})
	t.Run("a broken adapter", func(t *testing.T) {
		good := build(t)
		got, report := selftestOnPlugins(t, good, build(t, `FAILS="regMr"`, "FAILING_ADAPTER=0"), good)
		want := regexp.MustCompile(`^broken-adapter: adapter loop0:3 of \S+ \(rank 1, rail 0\): .*regMr.*ulimit -l.*\n$`)
		if got.status != 1 || !want.MatchString(problemsOf(report)) {
			t.Errorf("got %+v", got)
		}
	})
	t.Run("healthy, with GPUDirect", func(t *testing.T) {
		if _, err := device.OpenDriver(); err == nil {
			t.Skip("the plugin reaches only an emulated GPU's memory")
		}
		t.Setenv(twoEmulatedGPUs, "1")
		t.Setenv("NCCL_NET_GDR_LEVEL", "SYS")
		p := build(t, "MEMORY_KINDS=5")
		got, report := selftestOnPlugins(t, p, p)
		if got.status != 0 || len(report.Network.Transfers) < 4 || p.Count("dmabuf_regions") < 8 || p.Count("received_on_device") != p.Count("sent") {
			t.Errorf("got %+v, and %d of %d bytes on the GPUs", got, p.Count("received_on_device"), p.Count("sent"))
		}
	})
}

func TestSelftestNamesAHostWithoutTheNetwork(t *testing.T) {
	t.Setenv("NCCL_IB_DISABLE", "1")
	got, report := selftestOnHosts(t, "NCCL_NET_PLUGIN="+plugintest.Build(t, 8).Path, "NCCL_NET_PLUGIN=absent")
	if want := regexp.MustCompile(`^no-adapter: \S+ \(rank 1\) lacks the network Loopback .*absent does not load`); got.status != 1 || !want.MatchString(problemsOf(report)) {
		t.Errorf("got %+v", got)
	}
}

// It asserts no speed: the guest has one slow processor for both directions.
func TestSelftestOverRDMA(t *testing.T) {
	if !softroce.Inside() {
		softroce.Guest{}.Run(t)
		return
	}
	read := softroce.Tap(t)
	got, report := selftestOnHosts(t, "NCCL_IB_HCA=rxe0", "NCCL_IB_HCA=rxe1")
	transfers := report.Network.Transfers
	if seen := read(); len(transfers) < 2 || seen.Cable < 1<<20 || slices.ContainsFunc(transfers, func(t rails.Transfer) bool { return t.GBps == 0 || t.Error != "" }) {
		t.Errorf("got %+v, with %d bytes on the cable", got, seen.Cable)
	}
}

func TestSelftestReportsOfVersion1StillOpen(t *testing.T) {
	const saved = `{"version":1,"facts":["1 GPU"],"findings":[{"check":"iommu","severity":"note","cause":"c","fix":"f"}],"build":"b",` +
		`"gpus":[{"name":"H100","target":"sm_90","bus_id":"0000:01:00.0"}],"topology":"t","sessions":[{"path":"ipc","gpus":[0,0],"bytes":16384,` +
		`"full":true,"measurements":[{"collective":"allreduce","type":"float32","bytes":1024,"algorithm":"ring","protocol":"ll",` +
		`"registered":false,"role":"latency","time_us":4.5,"busbw_gbps":0.2,"wrong":0}]}]}`
	var report selftest.Report
	err := json.Unmarshal([]byte(saved), &report)
	if again, _ := json.Marshal(report); err != nil || string(again) != saved || !strings.Contains(report.String(), "4.5") {
		t.Errorf("got %s, %v", again, err)
	}
}

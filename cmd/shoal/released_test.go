package main

import (
	"fmt"
	"os"
	"os/exec"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/textfile"
	"github.com/shoal/shoal/internal/tools/benchlog"
	"github.com/shoal/shoal/internal/tools/show"
	"github.com/shoal/shoal/internal/topo/topotest"
	"github.com/shoal/shoal/internal/tune/rules"
)

// released returns the path of a file that the last release wrote, or skips the test.
func released(t *testing.T, name string) string {
	t.Helper()
	return topotest.Shared(t, "released-9815461") + "/" + name
}

func TestReleasedRules(t *testing.T) {
	rule := func(line, from, to int, algorithm plan.Algorithm) rules.Rule {
		return rules.Rule{
			Collective: plan.AllReduce, MinBytes: from, MaxBytes: to, Choice: rules.Choice{Algorithm: rules.Algorithm(algorithm), Protocol: plan.Simple},
			Channels: rules.Any, Nodes: 1, Ranks: 2, PipeOps: rules.Any, Registered: rules.Any, Device: rules.CPU, Line: line,
		}
	}
	want := []rules.Rule{rule(5, 0, 3840, plan.DDAFlat), rule(6, 3841, 1<<20, plan.DDATree)}
	if got, err := rules.Read(released(t, "tuned.conf")); err != nil || !slices.Equal(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestReleasedTopology(t *testing.T) {
	report := decodeReport[show.Report](t, "topo", "--file", released(t, "topology-dump.xml"))
	pairs := map[[2]string]bool{}
	for _, link := range report.Links {
		if link.Kind == "xgmi" {
			pairs[[2]string{min(link.From, link.To), max(link.From, link.To)}] = true
		}
	}
	if len(report.GPUs) != 8 || len(report.NICs) != 8 || len(pairs) != 28 {
		t.Fatalf("got %d GPUs, %d NICs and %d xGMI pairs", len(report.GPUs), len(report.NICs), len(pairs))
	}
	for i, bus := range []string{"0c", "15", "1e", "69", "9f", "af", "bf", "df"} {
		gpu, nic := report.GPUs[i], report.NICs[i]
		if gpu.BusID != "0000:"+bus+":00.0" || gpu.NUMA != i/4 || gpu.Arch != "gfx942" || gpu.Units != 304 || gpu.ComputeMode != "SPX" ||
			*gpu.NIC != i || nic.Name != fmt.Sprint("mlx5_", i) || nic.GBps != 48 {
			t.Errorf("got %+v beside %+v", gpu, nic)
		}
	}
}

func TestReleasedBenchmarks(t *testing.T) {
	row := func(line, bytes int, algorithm string, time, inPlace, busBW float64) benchlog.Row {
		return benchlog.Row{
			Line: line, Bytes: bytes, Type: "float32", Algorithm: algorithm, Protocol: "simple", Microseconds: time, InPlace: inPlace, BusBW: busBW,
		}
	}
	for name, want := range map[string]benchlog.Run{
		"bench.log": {Line: 10, Device: "host memory", Rows: []benchlog.Row{
			row(10, 1<<10, "dda-flat", 0.83, 0.62, 1.23),
			row(11, 32<<10, "dda-tree", 9.72, 5.79, 3.37),
			row(12, 1<<20, "dda-tree", 165.6, 145.7, 6.33),
		}},
		"bench.json": {Line: 1, Device: "cpu", Rows: []benchlog.Row{
			row(1, 1<<10, "dda-flat", 0.92225, 0.6532499999999999, 1.1103280021686093),
			row(1, 32<<10, "dda-tree", 5.988975, 5.481775, 5.47138700695862),
			row(1, 1<<20, "dda-tree", 157.077925, 134.9194, 6.675514716660537),
		}},
	} {
		want.Path, want.Collective, want.Ranks, want.Shoal = released(t, name), plan.AllReduce, 2, true
		if got, err := benchlog.Read(want.Path); err != nil || !reflect.DeepEqual(got, []benchlog.Run{want}) {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
		if got := runShoal(t, "doctor", want.Path); got.status != 0 || !strings.Contains(got.stdout, "it ran in host memory") {
			t.Errorf("%s: the doctor gives %+v", name, got)
		}
	}
}

func TestTuneFromReleasedBenchmarks(t *testing.T) {
	folder := released(t, "")
	// Tuning needs a rival, which here wins only at the largest size.
	inTempDir(t, map[string]string{"rival.json": `{"collective": "allreduce", "ranks": 2, "device": "cpu", "results": [
		{"bytes": 1024, "algorithm": "ring", "protocol": "simple", "time_us": 50},
		{"bytes": 32768, "algorithm": "ring", "protocol": "simple", "time_us": 60},
		{"bytes": 1048576, "algorithm": "ring", "protocol": "simple", "time_us": 70}]}`})
	for name, want := range map[string][]float64{"bench.log": {0.83, 5.79, 70}, "bench.json": {0.92225, 5.988975, 70}} {
		report, _ := runTune(t, "--chart none --from rival.json "+folder+name)
		var got []float64
		for _, result := range report.Sweeps[0].Results {
			got = append(got, result.Microseconds)
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s: the chosen times are %v, want %v", name, got, want)
		}
	}
}

func TestReleasedDeclarationsRemain(t *testing.T) {
	want, err := os.ReadFile(released(t, "go-api.txt"))
	if err != nil {
		t.Fatal(err)
	}
	doc, err := exec.Command("go", "doc", "-all", "../..").Output()
	if err != nil {
		t.Fatal(err)
	}
	declared, count := strings.Split(string(doc), "\n"), 0
	for _, line := range textfile.Lines(string(want)) {
		if count++; !slices.Contains(declared, line) {
			t.Errorf("the API has lost %s", line)
		}
	}
	if count != 79 {
		t.Errorf("read %d declarations, want 79", count)
	}
}

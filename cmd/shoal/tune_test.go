package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/topo"
	"github.com/shoal/shoal/internal/tune/rules"
)

// inTempDir moves to an empty folder, from which the test binary can still be started.
func inTempDir(t *testing.T, files map[string]string) {
	t.Helper()
	os.Args[0], _ = filepath.Abs(os.Args[0])
	t.Chdir(t.TempDir())
	for name, text := range files {
		if err := os.WriteFile(name, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
}

func wantInFile(t *testing.T, name, want string) {
	t.Helper()
	if text, err := os.ReadFile(name); !strings.Contains(string(text), want) {
		t.Errorf("%s lacks %q: %v\n%.500s", name, want, err, text)
	}
}

func runTune(t *testing.T, line string) (report tuneReport, got outcome) {
	t.Helper()
	got = runShoal(t, strings.Fields("tune --json "+line)...)
	if err := json.Unmarshal([]byte(got.stdout), &report); err != nil {
		t.Fatalf("%v: %+v", err, got)
	}
	return report, got
}

func TestTuneFromTables(t *testing.T) {
	inTempDir(t, map[string]string{"a.csv": "bytes,tree_ll_us\n1K,10\n5K,50\n", "b.csv": "bytes,ring_simple_us\n1K,20\n5K,20\n", "tuned.conf": "# mine\n"})
	got := runShoal(t, "tune", "--from", "a.csv", "b.csv", "--ranks", "16")
	if got.status != 0 || !strings.Contains(got.stdout, "NCCL_TUNER_CONFIG_FILE=tuned.conf") {
		t.Fatalf("%+v", got)
	}
	wantInFile(t, "tuned.conf", "\nallreduce,0,2048,tree,ll,-1,-1,16,-1,-1\nallreduce,2049,5120,ring,simple,")
	wantInFile(t, "tuned.conf.bak", "# mine")
	wantInFile(t, "tuned.svg", "ring/simple")
	wantAdvice(t, map[string]string{
		"tune --from a.csv b.csv -o b.csv":   "is an input",
		"tune --from a.csv":                  "nothing to compare",
		"tune --from tuned.conf":             "no timings",
		"tune --from a.csv --device gpu":     "no effect",
		"tune --verify a.csv":                "a.csv:1:",
		"tune alltoall":                      "cannot tune",
		"tune -o absent/rules.conf":          "choose another folder",
		"tune --chart chart.gif":             ".svg, .png or .pdf",
		"tune --ranks 1":                     "2 or more",
		"tune --minbytes 1M --maxbytes 1024": "swap them",
	})
}

// A loaded machine may make any choice the fastest, so this asks only for what noise cannot change.
func TestTuneMeasuresAndVerifies(t *testing.T) {
	inTempDir(t, map[string]string{"slow.conf": "allreduce,0,-1,tree,ll,-1,-1,-1\n"})
	t.Setenv("NCCL_TUNER_CONFIG_FILE", "tuned.conf") // set before it exists
	t.Setenv("NCCL_ALGO", "dda-flat,tree")
	t.Setenv("NCCL_PROTO", "^ll128")
	const sizes = "-b 64 -e 64K -f 1024 --rounds 1 "
	tuned, got := runTune(t, sizes+"allreduce allgather")
	if written, err := rules.Read("tuned.conf"); got.status != 0 || err != nil || len(written) < 2 || written[0].Device != rules.CPU {
		t.Fatalf("%v, %v, %+v", written, err, got)
	}
	verified, _ := runTune(t, sizes+"allreduce allgather --verify tuned.conf")
	for i, candidates := range []int{4, 2} {
		for at, result := range tuned.Sweeps[i].Results {
			ran := verified.Sweeps[i].Results[at]
			if len(result.Candidates) != candidates || result.Loss > measuringTolerance ||
				!result.Noisy && (ran.Algorithm != result.Algorithm || ran.Protocol != result.Protocol) {
				t.Errorf("tuned as %+v, and ran as %+v", result, ran)
			}
		}
	}
	slow, got := runTune(t, "-b 256K -e 256K --rounds 5 --verify slow.conf --tolerance 0")
	if failed := got.status == 1 && strings.Contains(got.stderr, "loses more than"); failed != (slow.WorstLoss > 0) || slow.Sweeps[0].Results[0].Protocol != "ll" {
		t.Errorf("%+v", got)
	}
}

func TestTuneWritesNoRuleFromNoise(t *testing.T) {
	const header = "bytes,tree_ll_us,ring_simple_us\n"
	inTempDir(t, map[string]string{
		"once.csv":   header + "1K,10,20\n2K,11,20\n4K,90,20\n8K,13,21\n16K,14,22\n",
		"mostly.csv": header + "1K,900,800\n2K,90,80\n4K,9,8\n", "tuned.conf": "# mine\n",
	})
	if got := runShoal(t, "tune", "--from", "mostly.csv"); got.status != 1 || !strings.Contains(got.stderr, "2 of 3 sizes are too noisy") {
		t.Errorf("%+v", got)
	}
	wantInFile(t, "tuned.conf", "# mine")
	report, _ := runTune(t, "--from once.csv")
	if len(report.Rules) != 2 || !strings.HasPrefix(report.Rules[0], "allreduce,0,2048,tree") || !strings.HasPrefix(report.Rules[1], "allreduce,8192,16384,tree") {
		t.Errorf("got %q", report.Rules)
	}
}

func TestBuiltInMachines(t *testing.T) {
	inTempDir(t, nil)
	for name := range strings.SplitSeq(topo.BuiltInNames(), ", ") {
		if got := runShoal(t, "topo", "--machine", name, "--dump", name+".xml"); got.status != 0 || !strings.Contains(got.stdout, "built-in "+name) {
			t.Errorf("%+v", got)
		}
		if got := runShoal(t, "doctor", "--file", name+".xml"); got.status != 0 || !strings.Contains(got.stdout, "8 RDMA ports") {
			t.Errorf("%+v", got)
		}
	}
	report, got := runTune(t, "--machine MI300X -f 16 -e 1G")
	if got.status != 0 || report.Sweeps[0].Ranks != 8 || len(report.Rules) < 2 {
		t.Errorf("%+v", got)
	}
	wantInFile(t, "tuned.conf", "# PREDICTION for the built-in machine mi300x")
	for mode, name := range map[string]string{"--engine": "Shoal", "--algo=ring": "ring"} {
		if got := runShoal(t, "sim", "--machine", "h100", "--hosts", "2", "--bytes", "1M,1K", "--chart", "sim.svg", mode); got.status != 0 {
			t.Errorf("%+v", got)
		}
		wantInFile(t, "sim.svg", "PREDICTION: allreduce on 2 x 8 ranks")
		wantInFile(t, "sim.svg", name)
	}
	wantAdvice(t, map[string]string{
		"topo --machine mi400":               "name one of mi300x,",
		"tune --machine h100 --ranks 4":      "no effect",
		"tune --machine h100 -b 1M -e 1K":    "raise --maxbytes",
		"sim --machine h100 --chart sim.gif": ".svg, .png or .pdf",
		"sim --machine h100 --file h100.xml": "none of the others",
		"topo --file h100.xml --host 1":      "from 0 to 0",
	})
}

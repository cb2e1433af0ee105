package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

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
			if len(result.Candidates) != candidates || result.Loss > measuringTolerance || ran.Algorithm != result.Algorithm || ran.Protocol != result.Protocol {
				t.Errorf("tuned as %+v, and ran as %+v", result, ran)
			}
		}
	}
	slow, got := runTune(t, "-b 256K -e 256K --rounds 5 --verify slow.conf --tolerance 0")
	if failed := got.status == 1 && strings.Contains(got.stderr, "loses more than"); failed != (slow.WorstLoss > 0) || slow.Sweeps[0].Results[0].Protocol != "ll" {
		t.Errorf("%+v", got)
	}
}

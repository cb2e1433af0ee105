// Package tensorparallel_test runs the tensor-parallel benchmarks on a tiny model.
package tensorparallel_test

import (
	"cmp"
	"context"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

type report struct {
	SentBytes map[string]float64 `json:"sent_bytes"`
	Rows      []struct {
		Contender    string
		Milliseconds float64
		Difference   float64
	}
}

func launch(t *testing.T, script string, flags ...string) (output []byte, complaints string, err error) {
	t.Helper()
	torchrun, err := exec.LookPath(cmp.Or(os.Getenv("SHOAL_TEST_TORCHRUN"), "torchrun"))
	if err != nil || testing.Short() {
		t.Skip("needs PyTorch, and the time to start it")
	}
	ctx, cancel := context.WithTimeout(t.Context(), 8*time.Minute)
	defer cancel()
	if output, err := exec.CommandContext(ctx, "make", "-C", "../..", "build/lib/libshoal-python.so").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	words := append([]string{"-B", script, "--shape=tiny", "--rounds=1", "--json"}, flags...)
	cmd := exec.CommandContext(ctx, filepath.Join(filepath.Dir(torchrun), "python3"), words...)
	var stderr strings.Builder
	cmd.Env, cmd.Stderr = append(os.Environ(), "PYTHONPATH=../../python"), &stderr
	output, err = cmd.Output()
	return output, stderr.String(), err
}

// benchmark runs a script, which fails by itself if the contenders' logits are too far apart.
func benchmark(t *testing.T, script string, flags ...string) (r report) {
	t.Helper()
	output, complaints, err := launch(t, script, flags...)
	if err = cmp.Or(err, json.Unmarshal(output, &r)); err != nil {
		t.Fatalf("%v\n%s%s", err, output, complaints)
	}
	return r
}

func TestSplitModelMatchesTheWhole(t *testing.T) {
	r := benchmark(t, "gpu.py", "--cpu", "--ranks=2", "--prompt=16", "--batches=1,3", "--steps=3")
	if len(r.Rows) != 11 {
		t.Fatalf("got %+v, want three contenders' prefill and two batches, and two libraries' all-reduces", r.Rows)
	}
	for _, row := range r.Rows {
		if row.Milliseconds <= 0 || row.Difference > 0.02 {
			t.Errorf("got %+v", row)
		}
	}
}

func needShapedLink(t *testing.T) {
	t.Helper()
	probe := exec.CommandContext(t.Context(), "unshare", "--user", "--map-root-user", "--net",
		"sh", "-c", "ip link add type veth && tc qdisc add dev veth0 root tbf rate 1mbit burst 4096 latency 1ms")
	if output, err := probe.CombinedOutput(); err != nil {
		t.Skipf("needs unshare, ip, tc and the right to make namespaces: %v %s", err, output)
	}
}

func TestHostsRefusesFormatsThatSendTheSameBytes(t *testing.T) {
	needShapedLink(t)
	t.Setenv("SHOAL_LOW_PRECISION", "off")
	output, complaints, err := launch(t, "hosts.py", "--rates=1000")
	if err == nil || len(output) > 0 || !strings.Contains(complaints, "unset SHOAL_LOW_PRECISION") {
		t.Errorf("got %v, want a failure and no figures\n%s%s", err, output, complaints)
	}
}

func TestPrefillCrossesTheShapedLink(t *testing.T) {
	needShapedLink(t)
	r := benchmark(t, "hosts.py", "--rates=20")
	if len(r.Rows) != 3 {
		t.Fatalf("got %+v, want three formats", r.Rows)
	}
	for _, row := range r.Rows {
		sent := r.SentBytes[row.Contender]
		if onTheLink := 8 * sent / 20e3; row.Milliseconds < onTheLink/2 {
			t.Errorf("%s took %.1f ms, but its bytes need %.1f", row.Contender, row.Milliseconds, onTheLink)
		}
		if row.Contender != "off" && (row.Difference == 0 || sent > r.SentBytes["off"]/3) {
			t.Errorf("%s was not compressed: %+v, with bytes %v", row.Contender, row, r.SentBytes)
		}
	}
}

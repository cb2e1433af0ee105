// Package serving_test rehearses the benchmark on the CPU.
package serving_test

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestFaultyPeersAreLeftOut(t *testing.T) {
	torchrun, err := exec.LookPath(cmp.Or(os.Getenv("SHOAL_TEST_TORCHRUN"), "torchrun"))
	if err != nil || testing.Short() {
		t.Skip("needs PyTorch, and the time to start it")
	}
	ctx, cancel := context.WithTimeout(t.Context(), 8*time.Minute)
	defer cancel()
	if output, err := exec.CommandContext(ctx, "make", "-C", "../..").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	cmd := exec.CommandContext(ctx, filepath.Join(filepath.Dir(torchrun), "python3"), "-B", "compare.py", "--cpu", "--json",
		"--peer=testdata/peers.py", "--ranks=2", "--rows=1,3", "--hidden=512", "--rounds=1", "--timeout=5")
	var stderr strings.Builder
	cmd.Env, cmd.Stderr = append(os.Environ(), "PYTHONPATH=../../python"), &stderr
	var report struct {
		Points []struct {
			Samples map[string]map[string][]float64
		}
		Ratios  map[string]map[string]map[string]float64
		LeftOut []struct{ Name, Why string } `json:"left_out"`
	}
	output, err := cmd.Output()
	if err = cmp.Or(err, json.Unmarshal(output, &report)); err != nil {
		t.Fatalf("%v\n%s%s", err, output, &stderr)
	}
	reasons := map[string]string{"wrong": "wrong results", "raising": "not today", "hanging": "no answer"}
	for _, peer := range report.LeftOut {
		if reason, found := reasons[peer.Name]; !found || !strings.Contains(peer.Why, reason) {
			t.Errorf("left out %+v", peer)
		}
	}
	if len(report.LeftOut) != len(reasons) || len(report.Points) != 2 {
		t.Fatalf("got %+v, want two shapes and three peers left out", report)
	}
	if last := slices.Sorted(maps.Keys(report.Points[1].Samples)); !slices.Equal(last, []string{"gloo", "shoal"}) {
		t.Errorf("after the hang %v ran, want gloo and shoal", last)
	}
	if len(report.Ratios["shoal"]) != 3 {
		t.Errorf("got the ratios %v, want three", report.Ratios)
	}
}

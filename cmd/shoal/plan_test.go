package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/tools/explain"
)

const mscclPair = "../../internal/plan/msccl/testdata/allreduce-pair.xml"

func TestPlanCheckReportsEveryFile(t *testing.T) {
	right, err := os.ReadFile(mscclPair)
	if err != nil {
		t.Fatal(err)
	}
	wrong := filepath.Join(t.TempDir(), "wrong.xml")
	if err := os.WriteFile(wrong, []byte(strings.Replace(string(right), `"re"`, `"cpy"`, 1)), 0o600); err != nil {
		t.Fatal(err)
	}
	if got := runShoal(t, "plan", "check", mscclPair); got.status != 0 || !strings.Contains(got.stdout, "allreduce on 2 ranks") {
		t.Errorf("a right file gave %+v", got)
	}
	if got := runShoal(t, "plan", "check", wrong); got.status != 1 || !strings.Contains(got.stdout, "rank 0, block 1, step 1") {
		t.Errorf("a wrong file gave %+v", got)
	}

	got := runShoal(t, "plan", "check", "--json", wrong, mscclPair, "missing.xml")
	var report explain.Verdicts
	if err := json.Unmarshal([]byte(got.stdout), &report); err != nil || got.status != 1 || len(report.Files) != 3 {
		t.Fatalf("got %+v, %v", got, err)
	}
	if fault := report.Files[0]; report.OK || !report.Files[1].OK || *fault.Rank != 0 || *fault.Block != 1 || *fault.Step != 1 {
		t.Errorf("got %s", got.stdout)
	}
}

func TestPlanShowCountsBytes(t *testing.T) {
	got := runShoal(t, "plan", "show", "allreduce", "--algo", "ring", "--hosts", "2,2,2", "--bytes", "6K", "--json")
	var report explain.Explanation
	if err := json.Unmarshal([]byte(got.stdout), &report); err != nil {
		t.Fatalf("got %+v, %v", got, err)
	}
	if traffic := report.Traffic[5]; traffic.Sent != 10<<10 || *traffic.Remote != 4<<10 || report.Steps != 12 {
		t.Errorf("got %s", got.stdout)
	}
}

func TestPlanShowListsSteps(t *testing.T) {
	for line, want := range map[string]string{
		"plan show reduce --ranks 3 --root 1 --rank 1": "rank 0 + in[0] + rank 2 -> out[0] (final)",
		"plan show " + mscclPair:                       "in[1] + rank 1 -> out[1] (final)",
	} {
		if got := runShoal(t, strings.Fields(line)...); got.status != 0 || !strings.Contains(got.stdout, want) {
			t.Errorf("shoal %s: got %+v, want %q", line, got, want)
		}
	}
}

func TestPlanRefusesBadFlags(t *testing.T) {
	wantAdvice(t, map[string]string{
		"plan verify":                       "unknown command",
		"plan show allreduse":               "use one of allreduce",
		"plan show alltoall --algo ring":    "use dda-flat",
		"plan show allreduce --algo fast":   "--algo",
		"plan show allreduce --bytes lots":  "--bytes",
		"plan show allreduce --rank 8":      "use 0 to 7",
		"plan show allreduce --ranks 99999": "at most 512",
		"plan show allreduce --hosts 2,0":   "at least 1 rank",
		"plan show --ranks 4 " + mscclPair:  "--ranks does not apply",
	})
}

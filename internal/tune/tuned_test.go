package tune

import (
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

func ruleFile(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "rules.conf")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return "NCCL_TUNER_CONFIG_FILE=" + path
}

func testPlugin(t *testing.T, flags ...string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "tuner.so")
	out, err := exec.Command("cc", append(flags, "-DVERSION=4", "-shared", "-fPIC", "-o", path, "plugin/testdata/tuner.c")...).CombinedOutput()
	if err == nil {
		_, err = dl.Open(path)
	}
	if err != nil {
		t.Skipf("no C compiler for this processor: %v %s", err, out)
	}
	return "NCCL_TUNER_PLUGIN=" + path
}

// tunedRouter is that of four ranks on one host. What it logs goes to the builder.
func tunedRouter(t *testing.T, machine *algo.Machine, settings ...string) (*Router, *strings.Builder) {
	t.Helper()
	cfg, err := config.LoadFrom(func(name string) (string, bool) {
		for _, setting := range settings {
			if value, found := strings.CutPrefix(setting, name+"="); found {
				return value, true
			}
		}
		return "", false
	})
	if err != nil {
		t.Fatal(err)
	}
	var text strings.Builder
	log := slog.New(slog.NewTextHandler(&text, nil))
	tuning, err := LoadTuning(cfg, 1, make([]int, 4), log)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(tuning.Close)
	return NewRouter(Policy{Config: cfg, Tuning: tuning, Log: log}, machine, 0), &text
}

func routed(t *testing.T, r *Router, request call.Shape) string {
	t.Helper()
	request.Type = reduce.Uint8
	c := call.Call{Shape: request}
	if err := r.Route(&c); err != nil {
		t.Fatal(err)
	}
	return fmt.Sprintf("%v/%v", c.Algorithm, c.Protocol)
}

func TestRulesChoose(t *testing.T) {
	file := ruleFile(t, `allreduce,0,-1,ring,ll,-1,2,-1
allreduce,0,-1,ring,ll,-1,-1,8
allreduce,0,-1,ring,ll,-1,-1,-1,2
allreduce,0,-1,ring,ll,-1,-1,-1,-1,1
allreduce,0,-1,nvls,simple,-1,-1,-1
allreduce,0,-1,msccl,simple,-1,-1,-1
allreduce,8,1K,tree,ll128,4,1,4,1,0
allreduce,8,2K,dda-tree,ll,-1,-1,-1
allgather,0,-1,dda-tree,ll,-1,-1,-1
allgather,400,400,ring,auto,-1,-1,-1
# shoal-rules 1 device=gpu
reduce,0,-1,ring,ll,-1,-1,-1`)
	for _, c := range []struct {
		request call.Shape
		setting string
		want    string
	}{
		{call.Shape{Count: 7}, "", "dda-flat/simple"},
		{call.Shape{Count: 8}, "", "tree/ll128"},
		{call.Shape{Count: 1024}, "", "tree/ll128"},
		{call.Shape{Count: 1025}, "", "dda-tree/ll"},
		{call.Shape{Count: 8}, "NCCL_ALGO=^tree", "dda-tree/ll"},
		{call.Shape{Count: 8}, "NCCL_PROTO=simple", "dda-flat/simple"},
		{call.Shape{Count: 8}, "SHOAL_DETERMINISTIC=1", "dda-tree/ll"},
		{call.Shape{Count: 8, Algorithm: plan.DDATree}, "", "dda-tree/ll"},
		{call.Shape{Count: 8, Algorithm: plan.Ring}, "", "ring/simple"},
		{call.Shape{Collective: plan.AllGather, Count: 100}, "", "ring/simple"},
		{call.Shape{Collective: plan.AllGather, Count: 400}, "", "dda-flat/simple"},
		{call.Shape{Collective: plan.Reduce, Count: 8}, "", "dda-flat/simple"},
	} {
		r, _ := tunedRouter(t, oneHost(4), file, c.setting)
		if got := routed(t, r, c.request); got != c.want {
			t.Errorf("%v under %q runs as %s, want %s", c.request, c.setting, got, c.want)
		}
	}

	r, log := tunedRouter(t, overPCIe(4), file)
	if got := routed(t, r, call.Shape{Count: 8}); got != "dda-tree/ll" {
		t.Errorf("where ll128 is unsafe: %s", got)
	}
	if got := routed(t, r, call.Shape{Collective: plan.Reduce, Count: 8}); got != "ring/ll" || !strings.Contains(log.String(), "rules.conf:12") {
		t.Errorf("by the GPU's rule: %s\n%s", got, log)
	}
}

func TestPluginChooses(t *testing.T) {
	tuner := testPlugin(t)
	for _, c := range []struct {
		request call.Shape
		setting string
		want    string
	}{
		{call.Shape{Count: 4096}, "", "tree/ll128"},
		{call.Shape{Count: 1 << 20}, "", "dda-tree/simple"},
		{call.Shape{Count: 8}, "SHOAL_DETERMINISTIC=1", "dda-flat/simple"},
		{call.Shape{Count: 8}, "NCCL_ALGO=ring", "ring/simple"},
		{call.Shape{Count: 8}, ruleFile(t, "allreduce,0,8,ring,ll,-1,-1,-1"), "ring/ll"},
		{call.Shape{Collective: plan.AllGather, Count: 8}, "", "dda-flat/simple"},
	} {
		r, _ := tunedRouter(t, oneHost(4), tuner, c.setting)
		if got := routed(t, r, c.request); got != c.want {
			t.Errorf("%v under %q runs as %s, want %s", c.request, c.setting, got, c.want)
		}
	}
	if _, log := tunedRouter(t, oneHost(4), "NCCL_TUNER_PLUGIN=absent"); !strings.Contains(log.String(), "WARN") {
		t.Errorf("a missing plugin is not reported:\n%s", log)
	}
}

func TestRanksCompareMeaningAndNotPaths(t *testing.T) {
	describe := func(setting string) []config.Value {
		r, _ := tunedRouter(t, oneHost(4), setting)
		return r.Tuning.Describe()
	}
	file, tuner := ruleFile(t, "allreduce,0,1024,ring,ll,-1,-1,-1"), testPlugin(t)
	for _, c := range []struct {
		first, second string
		alike         bool
	}{
		{file, ruleFile(t, "# a copy\r\nAllReduce;0;1K;Ring;LL;-1;-1;-1;-1\r\n"), true},
		{file, ruleFile(t, "allreduce,0,1025,ring,ll,-1,-1,-1"), false},
		{file, "", false},
		{tuner, testPlugin(t), true},
		{tuner, testPlugin(t, "-DLIMIT=65536"), false},
		{tuner, "NCCL_TUNER_PLUGIN=absent", false},
	} {
		if err := config.Disagreement([][]config.Value{describe(c.first), describe(c.second)}); (err == nil) != c.alike {
			t.Errorf("%s and %s: %v", c.first, c.second, err)
		}
	}
}

// There are more sizes than the router keeps as recent.
func TestTunedRoutingAllocatesNothing(t *testing.T) {
	for _, setting := range []string{ruleFile(t, "allreduce,0,500,ring,ll,-1,-1,-1"), testPlugin(t)} {
		for _, logged := range []bool{false, true} {
			r, _ := tunedRouter(t, oneHost(4), setting)
			if !logged {
				r.Log = nil
			}
			var c call.Call
			allocations := testing.AllocsPerRun(3, func() {
				for count := range 1000 {
					c.Shape = call.Shape{Type: reduce.Uint8, Count: count}
					_ = r.Route(&c) // the tests above check the outcome
				}
			})
			if allocations > 0 {
				t.Errorf("%s, logged %v: %v allocations", setting, logged, allocations)
			}
		}
	}
}

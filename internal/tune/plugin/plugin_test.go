package plugin

import (
	"errors"
	"fmt"
	"log/slog"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/plan"
)

var eightRanks = Communicator{ID: 1, Ranks: 8, Nodes: 2, FewestOnNode: 4, MostOnNode: 4}

func build(t *testing.T, flags ...string) string {
	t.Helper()
	if _, err := exec.LookPath("cc"); err != nil {
		t.Skip("no C compiler")
	}
	path := filepath.Join(t.TempDir(), "tuner.so")
	if out, err := exec.Command("cc", append(flags, "-shared", "-fPIC", "-o", path, "testdata/tuner.c")...).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	if _, err := dl.Open(path); err != nil {
		t.Skipf("the C compiler does not build for %s: %v", runtime.GOARCH, err)
	}
	return path
}

func TestEveryVersion(t *testing.T) {
	for version := oldest; version <= newest; version++ {
		var log strings.Builder
		p, err := Open(build(t, fmt.Sprint("-DVERSION=", version)), eightRanks, slog.New(slog.NewTextHandler(&log, nil)))
		if err != nil || p.Name != "test" || p.Version != version {
			t.Fatal(p, err)
		}
		costs := Table{5, 6, 7, 8}
		if got := p.Adjust(plan.AllReduce, 4096, costs); got != (Table{5, 0, 7, 8}) {
			t.Errorf("version %d leaves %v", version, got)
		}
		if p.Adjust(plan.AllReduce, 1<<32, costs) != costs || p.Adjust(plan.Broadcast, 8, costs) != costs {
			t.Errorf("version %d changes the costs without a rule, or after a failure", version)
		}
		p.Close()
		p.Close()
		if p.Adjust(plan.AllReduce, 8, costs) != costs {
			t.Errorf("version %d is asked after its end", version)
		}
		for _, want := range []string{
			`INFO msg="8 ranks, 2 nodes,  99.5% sure -1 7 0xff x ab -1099511627776 0.25"`, `WARN msg="1 %Lf %s"`, "msg=ended",
		} {
			if strings.Count(log.String(), want) != 1 {
				t.Errorf("version %d does not log %s once:\n%s", version, want, &log)
			}
		}
	}
}

func TestRefusals(t *testing.T) {
	quiet := slog.New(slog.DiscardHandler)
	for name, want := range map[string]string{
		"absent":                "libnccl-tuner-absent.so",
		"STATIC_PLUGIN":         "exports none",
		build(t, "-DVERSION=2"): "exports none",
		build(t, "-DVERSION=4"): "failed to start",
	} {
		if _, err := Open(name, Communicator{Ranks: 5}, quiet); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", name, err, want)
		}
	}
	if _, err := Open(build(t, "-DVERSION=6", `-DNAME="shoal"`), eightRanks, quiet); !errors.Is(err, ErrOwn) {
		t.Errorf("Shoal's own plugin: %v", err)
	}
}

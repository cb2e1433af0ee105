package tuner_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/shoal/shoal/internal/topo/topotest"
)

var makePlugin = sync.OnceValues(func() ([]byte, error) {
	return exec.Command("make", "-C", "../..", "build/lib/libnccl-tuner-shoal.so").CombinedOutput()
})

// plugin returns the path of the library, which it builds unless SHOAL_BUILD names a folder like build.
func plugin(t *testing.T) string {
	t.Helper()
	if _, err := exec.LookPath("cc"); err != nil || testing.Short() {
		t.Skip("needs a C compiler, and is left out of short runs")
	}
	build := os.Getenv("SHOAL_BUILD")
	if build == "" {
		if out, err := makePlugin(); err != nil {
			t.Fatalf("%v\n%s", err, out)
		}
		build, _ = filepath.Abs("../../build")
	}
	return filepath.Join(build, "lib/libnccl-tuner-shoal.so")
}

func compile(t *testing.T, name string, arguments ...string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if out, err := exec.Command("cc", append(arguments, "-o", path, "-ldl")...).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return path
}

func useRules(t *testing.T, text string) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "rules.conf")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("NCCL_TUNER_CONFIG_FILE", path)
}

// exchange is a call as testdata/host.c takes it, and the line that it prints.
type exchange struct{ call, answer string }

// converse returns the log and the exit status.
func converse(t *testing.T, host, plugin string, version, ranks int, exchanges ...exchange) (string, int) {
	t.Helper()
	cmd, want := exec.CommandContext(t.Context(), host, plugin, fmt.Sprint(version), fmt.Sprint(ranks)), ""
	for _, e := range exchanges {
		cmd.Args, want = append(cmd.Args, e.call), want+e.answer+"\n"
	}
	var log strings.Builder
	cmd.Stderr = &log
	if got, err := cmd.Output(); string(got) != want || err != nil && want != "" {
		t.Errorf("version %d answers\n%swant\n%s%v\n%s", version, got, want, err, &log)
	}
	return log.String(), cmd.ProcessState.ExitCode()
}

func TestEveryVersionAppliesARuleFile(t *testing.T) {
	library, host := plugin(t), compile(t, "host", "testdata/host.c")
	t.Setenv("NCCL_PROTO", "what Shoal would refuse")
	useRules(t, "\ufeff"+strings.ReplaceAll(`collective;min;max;algorithm;protocol;channels;nodes;ranks
allreduce;0;-1;tree;ll;-1;1;16
allreduce;0;-1;dda-flat;ll;-1;-1;-1
allreduce;0;-1;tree;simple;2;-1;-1
allreduce;0;-1;pat;simple;2;-1;-1
allreduce;0;-1;ring;ll;-1;-1;-1;3
allreduce;8;4M;Tree;LL128;4;1;8 # line 7
broadcast;0;-1;ring;auto;-1;-1;-1
reduce;0;-1;ring;ll;-1;-1;-1;-1;1
# shoal-rules 1 device=cpu
allgather;0;-1;ring;ll;-1;-1;-1
`, "\n", "\r\n"))
	for version := 3; version <= 6; version++ {
		registered := "[3]=0 channels=0"
		if version == 3 {
			registered = "channels=0"
		}
		log, _ := converse(t, host, library, version, 8,
			exchange{"4 7 1 0", "channels=0"}, exchange{"4 8 1 0", "[1]=0 channels=4"},
			exchange{"4 4194304 1 1", "[1]=0 channels=4"}, exchange{"4 4194305 1 0", "channels=0"},
			exchange{"4 8 3 0", "[3]=0 channels=0"}, exchange{"0 8589934592 1 0", "[5]=0 channels=0"},
			exchange{"1 8 1 0", "channels=0"}, exchange{"1 8 1 1", registered},
			exchange{"2 8 1 0", "channels=0"}, exchange{"9 8 1 0", "channels=0"})
		for _, want := range []string{"level 3: TUNER/Shoal: allreduce: 8 bytes -> tree/ll128", "rules.conf:7\n", "6 rules for 8 ranks on 1 nodes, and 1 that"} {
			if !strings.Contains(log, want) {
				t.Errorf("version %d does not log %q:\n%s", version, want, log)
			}
		}
	}
}

func TestABadFileFailsTheCommunicatorAtTheHostsLevel(t *testing.T) {
	library := plugin(t)
	rccl := compile(t, "librccl.so.1", "-shared", "-fPIC", "testdata/host.c")
	useRules(t, "\nallreduce,0,8,rnig,ll,-1,-1,-1\n")
	for host, level := range map[string]string{compile(t, "host", "testdata/host.c"): "level 2: ", compile(t, "host", rccl): "level 1: "} {
		const invalidUsage = 5
		if log, status := converse(t, host, library, 5, 8); status != invalidUsage || !strings.HasPrefix(log, level) ||
			!strings.Contains(log, `rules.conf:2: unknown algorithm "rnig"`) {
			t.Errorf("status %d, want %s: %s", status, level, log)
		}
	}
}

// pluginOn builds the plugin for a made-up sysfs.
func pluginOn(t *testing.T, tree topotest.Tree) string {
	core := filepath.Join(filepath.Dir(plugin(t)), "libshoal-core.so")
	library := compile(t, "tuner.so", "-shared", "-fPIC", "-pthread", fmt.Sprintf("-DSYSFS=%q", tree.Root), "-I../core/loader",
		"src/tuner.c", "src/host.c", "../core/loader/loader.c")
	if err := os.Symlink(core, filepath.Join(filepath.Dir(library), filepath.Base(core))); err != nil {
		t.Fatal(err)
	}
	return library
}

func TestBuiltInRulesAreOnlyForCPX(t *testing.T) {
	tree := topotest.NewTree(t)
	library, host := pluginOn(t, tree), compile(t, "host", "testdata/host.c")
	t.Setenv("NCCL_TUNER_CONFIG_FILE", "")
	untouched := exchange{"4 1024 1 0", "channels=0"}
	converse(t, host, library, 6, 64, untouched)

	const gpu = "simd_count %d\nsimd_per_cu 4\ngfx_target_version 90402\nvendor_id 4098\nlocation_id %d\nnum_xcc %d\n"
	setDies := func(dies, stride int) {
		for node := range 8 {
			tree.Write(fmt.Sprint("class/kfd/kfd/topology/nodes/", node), "properties", fmt.Sprintf(gpu, 152*dies, 0x100+node*stride, dies))
		}
	}
	setDies(8, 0x100)
	converse(t, host, library, 6, 64, untouched)
	setDies(1, 1)
	converse(t, host, library, 6, 8, untouched)
	converse(t, host, library, 6, 64, exchange{"4 32 1 0", "[3]=0 channels=0"}, exchange{"4 1024 1 0", "[0]=0 channels=0"},
		exchange{"4 1048576 1 0", "[1]=0 channels=0"}, exchange{"4 4194304 1 0", "[5]=0 channels=0"})
	useRules(t, "# A file takes their place.\n")
	converse(t, host, library, 6, 64, untouched)
}

func TestCapturedMachines(t *testing.T) {
	t.Setenv("NCCL_TUNER_CONFIG_FILE", "")
	for capture, answer := range map[string]string{"kfd-mi300x-cpx": "[0]=0 channels=0", "kfd-mi210-two-hives": "channels=0"} {
		tree := topotest.NewTree(t)
		tree.Unpack(capture)
		converse(t, compile(t, "host", "testdata/host.c"), pluginOn(t, tree), 4, 64, exchange{"4 1024 1 0", answer})
	}
}

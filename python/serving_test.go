package python_test

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"testing/fstest"
)

// installed returns the environment of a checkout that Python takes for an installation, with the entry points of
// pyproject.toml. Further distributions, named as in "vllm-1.0", hide those that are really there.
func installed(t *testing.T, distributions ...string) []string {
	t.Helper()
	project, err := os.ReadFile("../pyproject.toml")
	if err != nil {
		t.Fatal(err)
	}
	var entryPoints string
	for _, point := range regexp.MustCompile(`\[project.entry-points."(.*)"\]\nshoal = "(.*)"`).FindAllSubmatch(project, -1) {
		entryPoints += "[" + string(point[1]) + "]\nshoal = " + string(point[2]) + "\n"
	}
	files := fstest.MapFS{"shoal-0.dist-info/entry_points.txt": {Data: []byte(entryPoints)}}
	for _, distribution := range append(distributions, "shoal-0") {
		name, version, _ := strings.Cut(distribution, "-")
		files[distribution+".dist-info/METADATA"] = &fstest.MapFile{Data: []byte("Name: " + name + "\nVersion: " + version + "\n")}
	}
	site := t.TempDir()
	here, err := os.Getwd()
	if err = errors.Join(err, os.CopyFS(site, files)); err != nil {
		t.Fatal(err)
	}
	return []string{"PYTHONPATH=" + site + ":" + here}
}

func TestPluginsStayOff(t *testing.T) {
	const program = `
import sys
from importlib.metadata import entry_points
for group in "vllm.platform_plugins", "sglang.srt.plugins":
    assert entry_points(group=group)["shoal"].load()() is None
assert not {"torch", "vllm", "sglang"} & set(sys.modules) and "libshoal" not in open("/proc/self/maps").read()`
	python, env := anyPython(t), installed(t, "vllm-0.361.0", "sglang-2.0.0")
	for value, want := range map[string]string{
		"": `^$`, "0": `^$`, "yes": `SHOAL_SERVING is 'yes', so the plugin stays off`,
		"1": `(?s)knows vllm 0.36, and this is 0.361.0, which therefore keeps its own.*knows sglang 1.0, and this is 2.0.0`,
	} {
		output := run(t, append(env, "SHOAL_SERVING="+value), python, "-c", program)
		if !regexp.MustCompile(want).MatchString(output) {
			t.Errorf("with SHOAL_SERVING=%s got %q, want %s", value, output, want)
		}
	}
	// -S hides any engine that is really installed.
	if output := run(t, append(installed(t), "SHOAL_SERVING=1"), python, "-S", "-c", program); strings.Count(output, "without a version") != 2 {
		t.Errorf("for engines that are not installed got %q, want two warnings", output)
	}
}

func TestPluginsInTheEngines(t *testing.T) {
	for engine, distributions := range map[string][]string{"vllm": {"vllm-0.36.0+cpu"}, "sglang": nil} {
		t.Run(engine, func(t *testing.T) {
			python := cmp.Or(os.Getenv("SHOAL_TEST_SERVING"), torchPython(t))
			needModule(t, python, engine)
			checkout(t)
			t.Log(run(t, append(installed(t, distributions...), "SHOAL_SERVING=1", "HF_HUB_OFFLINE=1", "VLLM_CACHE_ROOT="+t.TempDir()),
				python, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", filepath.Join("tests", "serving_"+engine+".py")))
		})
	}
}

package python_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// underGloo returns a command line that starts with shoal run --gloo.
func underGloo(t *testing.T, command ...string) []string {
	t.Helper()
	run(t, nil, "make", "-C", "..", "build/bin/shoal")
	return append([]string{"../build/bin/shoal", "run", "--gloo"}, command...)
}

func anyPython(t *testing.T) string {
	t.Helper()
	python, err := exec.LookPath("python3")
	if err != nil {
		t.Skip("python3 is not on PATH")
	}
	return python
}

// siteWith returns the environment of a user who has this sitecustomize.
func siteWith(t *testing.T, source string) []string {
	t.Helper()
	site := t.TempDir()
	if err := os.WriteFile(filepath.Join(site, "sitecustomize.py"), []byte(source), 0o600); err != nil {
		t.Fatal(err)
	}
	return []string{"PYTHONPATH=" + site}
}

func TestStartupLoadsNothingWithoutTorch(t *testing.T) {
	program := []string{anyPython(t), "-c", "import sys; print(sorted({*sys.modules} - {'sitecustomize'}))"}
	if got, want := run(t, nil, underGloo(t, program...)...), run(t, nil, program...); got != want {
		t.Errorf("the modules are %s, want %s", got, want)
	}
}

func TestStartupKeepsTheUsersSitecustomize(t *testing.T) {
	program := underGloo(t, anyPython(t), "-c", "import sitecustomize; print(sitecustomize.answer)")
	if got := run(t, siteWith(t, "print('ran'); answer = 42"), program...); got != "ran\n42\n" {
		t.Errorf("got %q", got)
	}
	program = underGloo(t, anyPython(t), "-c", "import shoal; print('still watching')")
	got := run(t, siteWith(t, "import no_such_module"), program...)
	if !strings.Contains(got, "no_such_module") || !strings.HasSuffix(got, "still watching\n") {
		t.Errorf("with a sitecustomize that fails, got %q", got)
	}
}

// The real Gloo could not start on this interface.
const noGloo = "GLOO_SOCKET_IFNAME=no-such-if"

func TestGlooMeansShoal(t *testing.T) {
	command := underGloo(t, tool(t, "SHOAL_TEST_TORCHRUN", "torchrun"), "--standalone", "--local-addr=127.0.0.1",
		"--nproc-per-node=2", "tests/gloo_program.py")
	checkout(t) // for the libraries only: the hook finds the package
	if output := run(t, []string{noGloo}, command...); strings.Count(output, "ok rank") != 2 {
		t.Errorf("the program printed %s", output)
	}
}

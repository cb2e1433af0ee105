package nccl

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"
)

const root = "../.."

var makeLibraries = sync.OnceValues(exec.Command("make", "-C", root, "nccl").CombinedOutput)

// built returns the path of a file in the build folder, after bringing that up to date. SHOAL_BUILD names a finished
// build, for a machine without Go.
func built(t *testing.T, name string) string {
	t.Helper()
	if build := os.Getenv("SHOAL_BUILD"); build != "" {
		return absolute(t, filepath.Join(build, name))
	}
	if _, err := exec.LookPath("cc"); err != nil || testing.Short() {
		t.Skip("needs a C compiler, and is left out of short runs")
	}
	if output, err := makeLibraries(); err != nil {
		t.Fatalf("make: %v\n%s", err, output)
	}
	return absolute(t, filepath.Join(root, "build", name))
}

func absolute(t *testing.T, path string) string {
	t.Helper()
	path, err := filepath.Abs(path)
	if err != nil {
		t.Fatal(err)
	}
	return path
}

// run returns what a command prints. Its first words may set variables.
func run(t *testing.T, command ...string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	process := exec.CommandContext(ctx, "env", command...)
	process.WaitDelay = time.Second
	output, err := process.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", strings.Join(command, " "), err, output)
	}
	return string(output)
}

func write(t *testing.T, path, text string) string {
	t.Helper()
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// withoutGPU hides any real one, and keeps a broken case from waiting for ten minutes.
var withoutGPU = []string{"CUDA_VISIBLE_DEVICES=-1", "HIP_VISIBLE_DEVICES=-1", "SHOAL_TIMEOUT=60s"}

func TestConformance(t *testing.T) {
	libraries, program := built(t, "lib"), filepath.Join(t.TempDir(), "conformance")
	sources, _ := filepath.Glob("testdata/conformance/*.c")
	run(t, append(append([]string{"cc", "-pthread", "-Wall", "-Werror", "-o", program, "-I" + built(t, "include")},
		sources...), "-L"+libraries, "-lnccl", "-ldl", "-lm")...)
	cases := strings.Fields(run(t, "LD_LIBRARY_PATH="+libraries, program))
	if len(cases) == 0 {
		t.Fatal("the program lists no case")
	}
	try := func(t *testing.T, name string, variables ...string) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			run(t, append(append(variables, withoutGPU...), program, name)...)
		})
	}

	t.Run("host", func(t *testing.T) {
		for _, name := range cases {
			try(t, name, "LD_LIBRARY_PATH="+libraries)
		}
	})
	t.Run("diagnoses are printed once", func(t *testing.T) {
		for name, want := range map[string]string{
			"config_values": `SHOAL_ALGO="pigeon"`, "polling_finds_a_killed_rank_in_forked_processes": "WARN a rank is gone",
		} {
			output := run(t, append(withoutGPU, "LD_LIBRARY_PATH="+libraries, program, name)...)
			if strings.Count(output, want) != 1 {
				t.Errorf("%s printed %q, want %q once", name, output, want)
			}
		}
	})
	t.Run("both libraries preloaded", func(t *testing.T) {
		for _, name := range []string{"collectives_in_forked_processes", "a_whole_life_in_groups", "not_offered"} {
			try(t, name, "LD_LIBRARY_PATH="+libraries, "LD_PRELOAD=librccl.so.1:libnccl.so.2")
		}
	})
	t.Run("emulated GPU", func(t *testing.T) {
		folder := buildEmulatedCore(t)
		for _, name := range cases {
			// Processes could not share an emulator. Those of the handlers' cases have no GPU.
			if !strings.HasSuffix(name, "_processes") {
				try(t, name, "LD_LIBRARY_PATH="+folder)
			} else if strings.HasPrefix(name, "a_handler_") {
				try(t, name, "LD_LIBRARY_PATH="+folder, "WITHOUT_EMULATOR=1")
			}
		}
	})
}

// buildEmulatedCore returns a folder in which libnccl.so.2 finds a core whose GPU is the emulator.
// That core also holds back signals, as arm64's does.
func buildEmulatedCore(t *testing.T) string {
	t.Helper()
	if _, err := exec.LookPath("g++"); err != nil {
		t.Skip("the GPU emulator needs g++")
	}
	folder := t.TempDir()
	overlay := write(t, filepath.Join(folder, "overlay.json"), fmt.Sprintf(`{"Replace": {%q: %q}}`,
		absolute(t, "../core/emulated.go"), absolute(t, "testdata/emulated.go")))
	core := filepath.Join(folder, "libshoal-core.so")
	run(t, "make", "-C", root, "CORE="+core, "CORE_FLAGS=-tags shoal_mask_signals -overlay "+overlay, core)
	run(t, "cp", built(t, "lib/libnccl.so.2"), folder)
	return folder
}

func TestMissingCoreIsExplained(t *testing.T) {
	folder := t.TempDir()
	run(t, "cp", built(t, "lib/libnccl.so.2"), folder)
	source := write(t, filepath.Join(folder, "lonely.c"), `#include <nccl.h>
		int main(void) { ncclUniqueId id; return ncclGetUniqueId(&id) != ncclSystemError; }`)
	program := filepath.Join(folder, "lonely")
	run(t, "cc", "-o", program, "-I"+built(t, "include"), source, filepath.Join(folder, "libnccl.so.2"))
	if output := run(t, "LD_LIBRARY_PATH="+folder, program); !strings.Contains(output, "keep libshoal-core.so beside") {
		t.Errorf("the program printed %q", output)
	}
}

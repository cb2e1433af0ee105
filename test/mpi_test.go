package test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const (
	forceOffload  = "MPIR_CVAR_ALLREDUCE_INTRA_ALGORITHM=ccl"
	selectionFile = "MPIR_CVAR_COLL_SELECTION_TUNING_JSON_FILE="
)

func skipUnlessBuildingC(t *testing.T) {
	t.Helper()
	if testing.Short() || raceDetector {
		t.Skip("builds and runs C programs")
	}
}

func TestMPI(t *testing.T) {
	skipUnlessBuildingC(t)
	core := builtLibrary(t, "libshoal-core.so")
	var built []*mpi
	folder := t.TempDir()
	for _, name := range []string{"Open MPI", "MPICH"} {
		t.Run(name, func(t *testing.T) {
			m := buildMPI(t, name, core, filepath.Join(folder, name[:1]))
			built = append(built, m)
			t.Run("one host", func(t *testing.T) { checkOffload(t, m, onOneHost) })
			t.Run("two hosts", func(t *testing.T) { checkOffload(t, m, onTwoHosts) })
			t.Run("settings", func(t *testing.T) { checkMPISettings(t, m) })
			t.Run("exit from a signal handler", func(t *testing.T) {
				output, err := m.launch(t, onOneHost, forceOffload, m.program, "exit_from_a_handler")
				if err == nil || !strings.Contains(output, "the handler exits") || strings.Contains(output, "timed out") {
					t.Errorf("%v:\n%s", err, output)
				}
			})
			t.Run("a failure is fatal by default", func(t *testing.T) {
				output, err := m.launch(t, onOneHost, "MPIR_CVAR_ALLREDUCE_CCL=gloo", m.program, "turned_off")
				if err == nil || strings.Contains(output, "is right") || !strings.Contains(output, "write auto, nccl") {
					t.Errorf("%v:\n%s", err, output)
				}
			})
		})
	}
	t.Run("built for the other MPI", func(t *testing.T) {
		if len(built) < 2 {
			t.Skip("needs both MPIs")
		}
		for i, m := range built {
			output, err := m.launch(t, onOneHost, "LD_PRELOAD="+built[1-i].library, m.program, "turned_off")
			if err == nil || !strings.Contains(output, "but this program uses "+m.name) {
				t.Errorf("%v:\n%s", err, output)
			}
		}
	})
}

func checkOffload(t *testing.T, m *mpi, hosts mpiHosts) {
	t.Run("forced", func(t *testing.T) {
		output := m.run(t, hosts, forceOffload, "MPIR_CVAR_ALLREDUCE_CCL=nccl", m.program,
			"finalizing", "reductions", "fortran", "communicators", "threads", "progress", "plain_handlers", "rounding", "mismatch")
		wantFromEachRank(t, output, "got: shoal: ")
		if !strings.Contains(output, `rank 1 (group "rotated", member 2, `) {
			t.Errorf("the error does not name the world's rank:\n%s", output)
		}
		if !strings.Contains(output, "5000") || !strings.Contains(output, "6000") {
			t.Errorf("the error does not give both counts:\n%s", output)
		}
	})
	t.Run("by file", func(t *testing.T) {
		output := m.run(t, hosts, selectionFile+absolute(t, "testdata/mpi/selection.json"), m.program, "by_file", "fallbacks")
		wantFromEachRank(t, output, "left to MPI: 2 user-defined operation, 1 unsupported operation, 1 derived type, "+
			"1 unsupported type, 1 intercommunicator, 1 empty or invalid, ")
	})
	t.Run("mpi4py", func(t *testing.T) {
		python := os.Getenv("SHOAL_TEST_MPI4PY")
		if python == "" {
			t.Skip("SHOAL_TEST_MPI4PY does not name a Python that has mpi4py")
		}
		output := m.run(t, hosts, "SHOAL_LOW_PRECISION=fp8", "SHOAL_LOW_PRECISION_MIN_BYTES=0", python, absolute(t, "testdata/mpi/arrays.py"))
		wantFromEachRank(t, output, "offloaded 4 of 5 calls, 0 on a GPU; left to MPI: 1 user-defined operation")
	})
}

// onRank1 returns the words that set a variable there alone.
func onRank1(m *mpi, variable, scenario string, others ...string) []string {
	const script = `[ "$PMI_RANK$OMPI_COMM_WORLD_RANK" != 1 ] || export "$0"; exec "$@"`
	return append(others, "sh", "-c", script, variable, m.program, scenario)
}

func checkMPISettings(t *testing.T, m *mpi) {
	badFile := filepath.Join(t.TempDir(), "bad.json")
	must(t, os.WriteFile(badFile, []byte(`{"avg_msg_size<=1K": {}}`), 0o600))
	for name, c := range map[string]struct {
		words []string
		want  string
	}{
		"default, not counting": {[]string{"env", "-u", "NCCL_DEBUG", m.program, "by_default"}, " is right"},
		"default":               {[]string{m.program, "by_default"}, "offloaded 17 of 21 calls"},
		"forced fallbacks":      {[]string{forceOffload, m.program, "fallbacks"}, "offloaded 0 of 7 calls"},
		"sessions":              {[]string{m.program, "sessions"}, "MPI_Allreduce: offloaded 1 of 1 calls"},
		"another algorithm":     {[]string{"MPIR_CVAR_ALLREDUCE_INTRA_ALGORITHM=smp", m.program, "turned_off"}, "1 another algorithm named"},
		"ranks differ":          {onRank1(m, forceOffload, "refused"), "got: shoal: the ranks differ"},
		"bad back end":          {onRank1(m, "MPIR_CVAR_ALLREDUCE_CCL=gloo", "refused"), "got: shoal: rank 1: MPIR_CVAR_ALLREDUCE_CCL"},
		"bad file":              {[]string{selectionFile + badFile, m.program, "refused"}, "got: shoal: rank 0: selection file"},
		"cannot join, forced":   {onRank1(m, "SHOAL_SIMD=none", "refused", forceOffload), "got: shoal: rank 1: "},
		"cannot join":           {onRank1(m, "SHOAL_SIMD=none", "turned_off"), " is right"},
	} {
		t.Run(name, func(t *testing.T) { wantFromEachRank(t, m.run(t, onOneHost, c.words...), c.want) })
	}
}

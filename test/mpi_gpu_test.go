package test

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// mpiGPU is a GPU for MPI programs: the real one, or an emulator in each process.
type mpiGPU struct {
	core      string
	variables []string
	hosts     mpiHosts
}

func findMPIGPU(t *testing.T) mpiGPU {
	t.Helper()
	if !realGPU() {
		return emulateMPIGPU(t)
	}
	runtime := os.Getenv("SHOAL_TEST_CUDART")
	if runtime == "" {
		runtime = "/usr/local/cuda/lib64/libcudart.so"
		if _, err := os.Stat(runtime); err != nil {
			t.Skip("SHOAL_TEST_CUDART does not name CUDA's runtime library")
		}
	}
	return mpiGPU{builtLibrary(t, "libshoal-core.so"), []string{"SHOAL_TEST_CUDART=" + runtime}, besideTheGPU}
}

// besideTheGPU uses no sandbox, which would hide MPS's daemon and the cached kernels.
func besideTheGPU(t *testing.T, m *mpi) *exec.Cmd {
	words := m.words()
	if m.isOpenMPI() {
		words = m.words("--mca", "pml", "ob1", "--mca", "btl", "self,vader")
	}
	cmd := exec.CommandContext(t.Context(), "timeout", append([]string{"120"}, words...)...)
	cmd.Env = append(os.Environ(), "TMPDIR="+t.TempDir())
	return cmd
}

func emulateMPIGPU(t *testing.T) mpiGPU {
	t.Helper()
	folder := t.TempDir()
	core, driver := filepath.Join(folder, "libshoal-core.so"), filepath.Join(folder, "libcuda.so.1")
	overlay, _ := json.Marshal(map[string]map[string]string{
		"Replace": {absolute(t, "../frontend/core/emulated.go"): absolute(t, "testdata/mpi/emulated/cuda.go")},
	})
	must(t, os.WriteFile(core+".json", overlay, 0o600))
	outputOf(t, exec.Command("make", "-C", "..", "CORE="+core, "CORE_FLAGS=-overlay "+core+".json", core))
	must(t, os.Symlink(core, driver))
	cache, err := os.UserCacheDir()
	must(t, err)
	// Emulators share no memory between processes. UCX and Open MPI must not take this one for a GPU.
	return mpiGPU{core, []string{
		"SHOAL_TEST_CUDART=" + driver, "NCCL_P2P_DISABLE=1", "NCCL_SHM_DISABLE=1", "SHOAL_SOCKET_IFNAME==lo",
		"XDG_CACHE_HOME=" + cache, "LD_LIBRARY_PATH=" + folder,
		"UCX_MODULES=^cuda", "OMPI_MCA_accelerator=null",
	}, onOneHost}
}

func (g mpiGPU) run(t *testing.T, m *mpi, words ...string) string {
	t.Helper()
	return m.run(t, g.hosts, slices.Concat(g.variables, words)...)
}

func TestMPIOnGPU(t *testing.T) {
	skipUnlessBuildingC(t)
	g := findMPIGPU(t)
	m := buildMPI(t, "Open MPI", g.core, t.TempDir())
	t.Run("forced", func(t *testing.T) {
		output := g.run(t, m, forceOffload, m.program, "no_driver", "devices")
		wantFromEachRank(t, output, "offloaded 13 of 13 calls, 5 on a GPU")
		if strings.Contains(output, "had started the driver") {
			t.Log("this MPI starts CUDA itself, so whether Shoal would was not seen")
		}
	})
	t.Run("default", func(t *testing.T) {
		wantFromEachRank(t, g.run(t, m, m.program, "devices_by_default"), "offloaded 1 of 4 calls, 1 on a GPU; left to MPI: 3 too small")
	})
	for library, flags := range map[string][]string{"nccl": nil, "rccl": {"-D__HIP_PLATFORM_AMD__"}} {
		t.Run("MPICH's back end for "+library, func(t *testing.T) {
			lib := filepath.Dir(builtLibrary(t, "lib"+library+".so"))
			// The sequence is the same for both vendors, so RCCL's is tried on whichever GPU there is.
			flags = append(flags, "-DSHOAL_NO_GPU_HEADERS", "-I"+absolute(t, "../frontend/nccl/include"), "-L"+lib, "-Wl,-rpath,"+lib, "-l"+library)
			probeAsMPICH(t, library, flags)
			backend := *m
			backend.library, backend.program = "", filepath.Join(t.TempDir(), "backend")
			m.compile(t, append([]string{"testdata/mpi/ccl/backend.c", "-o", backend.program}, flags...)...)
			g.run(t, &backend, backend.program)
		})
	}
}

// probeAsMPICH makes the two checks of MPICH's configure script: for the header, and for a symbol of the library.
func probeAsMPICH(t *testing.T, library string, flags []string) {
	t.Helper()
	header := map[string]string{"nccl": "nccl.h", "rccl": "rccl/rccl.h"}[library]
	for _, source := range []string{
		"#include <" + header + ">\nint main(void) { return 0; }",
		"char ncclCommInitAll(void);\nint main(void) { return ncclCommInitAll(); }",
	} {
		path := filepath.Join(t.TempDir(), "probe")
		must(t, os.WriteFile(path+".c", []byte(source), 0o600))
		outputOf(t, exec.Command("cc", append([]string{path + ".c", "-o", path}, flags...)...))
	}
}

package nccl

import (
	"encoding/json"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/shoal/shoal/internal/device/cuda"
	"github.com/shoal/shoal/internal/tools/launch"
)

// needGPU returns the variable that preloads the library, for a Python that has the module.
func needGPU(t *testing.T, module string) (preload string) {
	t.Helper()
	if _, err := cuda.Open(); err != nil {
		t.Skip("needs an NVIDIA GPU")
	}
	if exec.CommandContext(t.Context(), "python3", "-c", "import "+module).Run() != nil {
		t.Skipf("needs a python3 that has %s", module)
	}
	return "LD_PRELOAD=" + built(t, "lib/libnccl.so.2")
}

// underMPS returns the variables of a daemon that lasts for the test.
func underMPS(t *testing.T) []string {
	t.Helper()
	daemon, err := launch.StartMPS(t.Context())
	if err != nil {
		t.Skipf("needs MPS: %v", err)
	}
	t.Cleanup(func() {
		if err := daemon.Stop(); err != nil {
			t.Error(err)
		}
	})
	return daemon.Env
}

func TestCtypesOnGPU(t *testing.T) {
	needGPU(t, "numpy")
	run(t, append(underMPS(t), "python3", "testdata/gpu/ctypes_client.py", built(t, "lib/libnccl.so.2"))...)
}

func TestCuPyOnGPU(t *testing.T) {
	preload := needGPU(t, "cupy")
	run(t, append(underMPS(t), preload, "python3", "testdata/gpu/cupy_client.py")...)
}

func TestPyTorchOnGPUMatchesNCCL(t *testing.T) {
	preload, original := needGPU(t, "torch"), "LD_PRELOAD="+inNCCL(t, "lib/libnccl.so.2")
	mps, file := underMPS(t), filepath.Join(t.TempDir(), "losses.json")
	train := func(command string, variables ...string) (losses map[string][]float64) {
		run(t, append(append(variables, mps...), "python3", "testdata/gpu/torch_client.py", command, file)...)
		if err := json.Unmarshal(must(os.ReadFile(file))(t), &losses); err != nil || len(losses) == 0 {
			t.Fatalf("no losses: %v", err)
		}
		return losses
	}
	ours := train("all", preload)
	theirs := train("train", original, "NCCL_MULTI_RANK_GPU_ENABLE=1", "NCCL_NVLS_ENABLE=0", "NCCL_MAX_CTAS=16",
		"NCCL_SOCKET_IFNAME=lo", "NCCL_RAS_ENABLE=0", "NCCL_IB_DISABLE=1")
	for name, losses := range theirs {
		for step, want := range losses {
			if got := ours[name][step]; math.Abs(got-want) > 1e-4 {
				t.Errorf("%s, step %d: the loss is %g, and with NCCL %g", name, step, got, want)
			}
		}
	}
}

func TestPyTorchOnGPUNamesAKilledRank(t *testing.T) {
	run(t, needGPU(t, "torch"), "CUDA_MPS_PIPE_DIRECTORY="+t.TempDir(), "python3", "testdata/gpu/torch_client.py", "kill")
}

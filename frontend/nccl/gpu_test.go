package nccl

import (
	"encoding/json"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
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

// runUnderMPS logs what a client of two ranks prints, and returns the direct calls of each rank that closed.
func runUnderMPS(t *testing.T, command ...string) (direct [2]int) {
	t.Helper()
	output := run(t, slices.Concat(underMPS(t), []string{"NCCL_DEBUG=INFO", "NCCL_DEBUG_SUBSYS=REG"}, command)...)
	t.Log(output)
	if strings.Contains(output, "are staged") {
		t.Error("a peer could not map a registered buffer")
	}
	for rank := range direct {
		pattern := regexp.MustCompile("Rank " + strconv.Itoa(rank) + ` of 2 closes after (\d+) direct calls`)
		lines := pattern.FindAllStringSubmatch(output, -1)
		if lines == nil {
			t.Errorf("rank %d did not log its direct calls", rank)
		}
		for _, line := range lines {
			direct[rank] += must(strconv.Atoi(line[1]))(t)
		}
	}
	return direct
}

// The client prints how much the receives slow a matrix product, which should be 15% at most.
func TestPendingReceivesOnGPULeaveRoomToCompute(t *testing.T) {
	runUnderMPS(t, needGPU(t, "torch"), "python3", "testdata/gpu/torch_client.py", "pending-receives")
}

func TestFreeThenAllocateOnGPU(t *testing.T) {
	direct := runUnderMPS(t, needGPU(t, "torch"), "python3", "testdata/gpu/torch_client.py", "free-then-allocate")
	if direct != [2]int{} {
		t.Errorf("the ranks made %v direct calls on memory that nobody registered", direct)
	}
}

func TestAllocatorHookOnGPUGivesTheDirectPath(t *testing.T) {
	const calls = 6 // the client's large ones
	for _, expandable := range []string{"False", "True"} {
		t.Run("expandable segments "+expandable, func(t *testing.T) {
			direct := runUnderMPS(t, needGPU(t, "torch"), "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK=1",
				"PYTORCH_CUDA_ALLOC_CONF=expandable_segments:"+expandable, "python3", "testdata/gpu/torch_client.py", "allocator-hook")
			if slices.Min(direct[:]) < calls {
				t.Errorf("the ranks made %v direct calls, want %d each", direct, calls)
			}
		})
	}
}

func TestAllocatorHookOnGPUSurvivesACaptureAndAnAbort(t *testing.T) {
	preload := needGPU(t, "torch")
	run(t, append(underMPS(t), preload, "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK=1", "TORCH_NCCL_ASYNC_ERROR_HANDLING=0",
		"python3", "testdata/gpu/torch_client.py", "capture-then-abort")...)
}

func TestDeregisterOnGPUBesideABusyPeer(t *testing.T) {
	const receives = 3 // of a registered buffer, one for each way of being busy
	for _, check := range []string{"deregister-device", "deregister-vmm"} {
		t.Run(check, func(t *testing.T) {
			needGPU(t, "numpy")
			legacy := "NCCL_LEGACY_CUDA_REGISTER=" + map[string]string{"deregister-device": "1"}[check]
			if direct := runUnderMPS(t, legacy, "python3", "testdata/gpu/ctypes_client.py", built(t, "lib/libnccl.so.2"), check); direct[1] != receives {
				t.Errorf("the peer made %d direct calls, want %d", direct[1], receives)
			}
		})
	}
}

func TestDeregisterOnGPUBlocksNoLaunchOfAPeer(t *testing.T) {
	needGPU(t, "numpy")
	output := run(t, append(underMPS(t), "NCCL_DEBUG=INFO", "NCCL_DEBUG_SUBSYS=REG",
		"python3", "testdata/gpu/ctypes_client.py", built(t, "lib/libnccl.so.2"), "deregister-held")...)
	if !strings.Contains(output, "NCCL_LEGACY_CUDA_REGISTER=1") {
		t.Errorf("the log does not say how to get direct calls:\n%s", output)
	}
}

func TestJAXOnGPU(t *testing.T) {
	preload := needGPU(t, "jax, jax_plugins")
	run(t, append(underMPS(t), preload, "JAX_PLATFORMS=cuda", "XLA_PYTHON_CLIENT_PREALLOCATE=false", "python3", "testdata/gpu/jax_client.py")...)
}

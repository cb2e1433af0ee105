package test

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/device/codecache"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/emulator"
	"github.com/shoal/shoal/internal/device/emulator/cdna"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/plan"
)

// machineCode loads the kernels of a process whose SHOAL_TEST_VENDOR names an architecture.
var machineCode = sync.OnceValue(func() *cdna.Loader {
	return &cdna.Loader{Architecture: os.Getenv("SHOAL_TEST_VENDOR"), CoverageDir: os.Getenv("SHOAL_TEST_COVERAGE")}
})

// asMachineCode runs the test again in a process whose GPUs all run an architecture's code, and returns true there.
// HIP must be that process's first C++ library, since it may need a newer runtime than the system's.
func asMachineCode(t *testing.T, architecture string) bool {
	if os.Getenv("SHOAL_TEST_VENDOR") == architecture && os.Getenv("SHOAL_TEST_COVERAGE") != "" {
		must(t, installGPU())
		return true
	}
	if os.Getenv("SHOAL_TEST_ROCM") == "" || testing.Short() || realGPU() {
		t.Skip("needs SHOAL_TEST_ROCM, as from .ci/install hip, minutes, and a machine without a GPU")
	}
	self, err := os.Executable()
	must(t, err)
	command := exec.CommandContext(t.Context(), self, "-test.v", "-test.run", "^"+strings.ReplaceAll(t.Name(), "/", "$/^")+"$")
	command.Env = append(os.Environ(), "SHOAL_TEST_VENDOR="+architecture, "SHOAL_TEST_COVERAGE="+t.TempDir(), fmt.Sprint("SHOAL_TEST_SEED=", scheduleSeed))
	command.Stdout, command.SysProcAttr = t.Output(), &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	command.Stderr = command.Stdout
	runtime.LockOSThread() // Pdeathsig follows the thread that started the process
	defer runtime.UnlockOSThread()
	if err := command.Run(); err != nil {
		t.Errorf("SHOAL_TEST_SEED=%d: %v", scheduleSeed, err)
	}
	return false
}

// coverageOf compiles the modules if need be.
func coverageOf(t *testing.T, modules []driver.Module) []map[string]cdna.Coverage {
	all, err := codecache.Each(modules, machineCode().Coverage)
	must(t, err)
	return all
}

// eightGPUs have blocks as wide as real ones, but few, so that short calls too take several rounds.
func eightGPUs(t *testing.T, changes ...func(*emulator.Options)) {
	t.Setenv("SHOAL_MAX_BLOCKS", "2")
	emulateAMD(t, slices.Insert(changes, 0, func(o *emulator.Options) { o.Threads, o.TearingLoads = 512, true })...)
}

// The trials' results are those of the model that the host engine is held to.
func TestEveryKernelAsMachineCode(t *testing.T) {
	if !asMachineCode(t, "gfx942") {
		return
	}
	coverageOf(t, kernels.EveryModule()) // before any call can run out of time
	t.Run("collectives", playEveryArithmetic)
	t.Run("families", func(t *testing.T) { playEveryFamily(t, 8) })
	t.Run("families of fewer", func(t *testing.T) {
		for _, size := range []int{2, 4} {
			playEveryFamily(t, size)
		}
	})
	t.Run("inline rows", playInlineRows)
	t.Run("shifts", playShifts)
	t.Run("hosts", playOnSeveralHosts)
	t.Run("compressed between hosts", TestGPUsCompressBetweenHostsAsHostsDo)
	t.Run("network", playOverTheNetwork)
	t.Run("stream waits", playWithStreamWaits)
	t.Run("counts on the device", TestGraphFollowsCountsOnTheDevice)
	t.Run("late ranks", playWithALateRank)
	reportCoverage(t, kernels.EveryModule())
}

// leastShare leaves room for the few points by which the share varies with the seed.
const leastShare = 80

func reportCoverage(t *testing.T, modules []driver.Module) {
	ran, instructions := 0, 0
	for i, functions := range coverageOf(t, modules) {
		var all cdna.Coverage
		for _, f := range functions {
			all.Ran, all.Instructions = all.Ran+f.Ran, all.Instructions+f.Instructions
		}
		name := strings.Join(append([]string{modules[i].Main}, modules[i].Defines...), " ")
		var shares []string
		for _, kernel := range modules[i].Kernels {
			f := functions[kernel]
			if shares = append(shares, fmt.Sprintf("%s %d%%", kernel, 100*f.Ran/f.Instructions)); f.Ran == 0 {
				t.Errorf("the kernel %s of %s never ran: give it a part in this test", kernel, name)
			}
		}
		t.Logf("%s: %d%% of %d instructions ran (%s)", name, 100*all.Ran/all.Instructions, all.Instructions, strings.Join(shares, ", "))
		ran, instructions = ran+all.Ran, instructions+all.Instructions
	}
	t.Logf("in all, %d%% of %d instructions ran", 100*ran/instructions, instructions)
	if 100*ran < leastShare*instructions {
		t.Errorf("less than %d%% of the instructions ran: give the new ones a part in this test", leastShare)
	}
}

func TestSomeKernelsAsOtherMachineCode(t *testing.T) {
	for _, architecture := range []string{"gfx90a", "gfx950"} {
		t.Run(architecture, func(t *testing.T) {
			if !asMachineCode(t, architecture) {
				return
			}
			modules := append(kernels.Modules(), kernels.OneSidedModule(), kernels.ExpertsModule())
			coverageOf(t, modules)
			playEveryFamily(t, 3)
			newSpreadWorld(t, 8).sweep(t, sampleTypes[2:], 1)
			for i, functions := range coverageOf(t, modules) {
				if !slices.ContainsFunc(modules[i].Kernels, func(kernel string) bool { return functions[kernel].Ran > 0 }) {
					t.Errorf("nothing of %s %v ran as machine code", modules[i].Main, modules[i].Defines)
				}
			}
		})
	}
}

// The tests above mean something only if the interpreter turns these into wrong results.
func TestMachineCodeShowsPlantedFaults(t *testing.T) {
	if !asMachineCode(t, "gfx942") {
		return
	}
	const wrongData, endlessWait = "is wrong: from byte", "timed out"
	for name, fault := range map[string]struct {
		pattern, replacement string
		protocol             shoal.Protocol
		want                 string
	}{
		"none":                                {`s_endpgm`, "s_endpgm", shoal.Simple, ""},
		"none under ll":                       {`s_endpgm`, "s_endpgm", shoal.LL, ""},
		"none under ll128":                    {`s_endpgm`, "s_endpgm", shoal.LL128, ""},
		"no write-back":                       {`buffer_wbl2 sc0 sc1`, "s_nop 0", shoal.Simple, wrongData},
		"no invalidation":                     {`buffer_inv sc0 sc1`, "s_nop 0", shoal.Simple, wrongData},
		"no wait for stores":                  {`s_waitcnt vmcnt\(0\)(.*\n(\ts_waitcnt lgkm.*\n)?\ts_barrier)`, "s_waitcnt$1", shoal.Simple, wrongData},
		"a write-back without a scope bit":    {`buffer_wbl2 sc0 sc1`, "buffer_wbl2 sc1", shoal.Simple, wrongData},
		"an invalidation without a scope bit": {`buffer_inv sc0 sc1`, "buffer_inv sc1", shoal.Simple, wrongData},
		"a load without a scope bit":          {`(global_load_dwordx4 .* sc0) sc1`, "$1", shoal.LL128, endlessWait},
		"ties rounded down":                   {`(v_bfe_u32 v\d+, v\d+, 16), 1 `, "$1, 0 ", shoal.LL, wrongData},
	} {
		t.Run(name, func(t *testing.T) {
			pattern := regexp.MustCompile(fault.pattern)
			faulty := &cdna.Loader{Architecture: "gfx942", Rewrite: func(listing string) string {
				return pattern.ReplaceAllString(listing, fault.replacement)
			}}
			_, err := codecache.Each(kernels.Modules(), faulty.Load)
			must(t, err)
			if fault.want == endlessWait {
				t.Setenv("SHOAL_TIMEOUT", "5s")
			}
			eightGPUs(t, func(o *emulator.Options) { o.MachineCode = faulty.Load })
			w := newSpreadWorld(t, 3)
			defer w.close() // the kernels are broken on purpose, so this may fail
			for seed := range uint64(50) {
				tr := trial{Collective: plan.AllReduce, Algorithm: shoal.DDATree, Protocol: fault.protocol, Type: shoal.BFloat16, Count: 60_000, Seed: seed}
				switch seed % 3 {
				case 1: // this reads a slot again before other data has pushed it out of the cache
					tr.Collective, tr.Count = plan.Broadcast, 800_000
				case 2: // the interpreter comes to its barriers straight from its stores
					tr.Algorithm, tr.Count = shoal.Ring, 400_000
				}
				if _, err := w.attempt(tr); fault.want == "" {
					must(t, err)
					return
				} else if err != nil {
					wantText(t, err, fault.want)
					return
				}
			}
			t.Fatal("50 calls gave right results")
		})
	}
}

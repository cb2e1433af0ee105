package test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/shoal/shoal"
)

func TestTheLogTellsHowRanksAreLinked(t *testing.T) {
	const end = `\d\[[0-9a-f]+\]`
	for name, c := range map[string]struct {
		gpu              bool
		setting          string
		bootstrap, route string
	}{
		"shared memory":         {false, "", "Unix sockets", "via SHM/direct/direct"},
		"sockets":               {false, "NCCL_SHM_DISABLE", `lo:127\.0\.0\.1<\d+>`, `\[(send|receive)\] via NET/Socket/0`},
		"peer access":           {true, "", "Unix sockets", "via P2P/direct pointer"},
		"GPUs through the host": {true, "NCCL_P2P_DISABLE", "Unix sockets", "via SHM/direct/direct"},
		"proxy":                 {true, "NCCL_P2P_DISABLE NCCL_SHM_DISABLE", `lo:127\.0\.0\.1<\d+>`, `\[(send|receive)\] via NET/Socket/0`},
	} {
		t.Run(name, func(t *testing.T) {
			file := filepath.Join(t.TempDir(), "log")
			t.Setenv("NCCL_DEBUG", "INFO")
			t.Setenv("NCCL_DEBUG_FILE", file)
			for name := range strings.FieldsSeq(c.setting) {
				t.Setenv(name, "1")
			}
			var options []shoal.CommOption
			if c.gpu {
				if err := installGPU(); err != nil {
					t.Skip("no GPU, and no emulator:", err)
				}
				options = append(options, shoal.OnGPU(0))
			}
			comms, err := shoal.Local(t.Context(), 3, options...)
			if err != nil {
				t.Fatal(err)
			}
			for _, comm := range comms {
				_ = comm.Close()
			}
			log, _ := os.ReadFile(file)
			count := func(line string) int {
				return len(regexp.MustCompile(`(?m)^\S+:\d+:\d+ \[0\] NCCL INFO `+line).FindAll(log, -1))
			}
			const identity = `comm 0x\w+ rank \d nranks 3 cudaDev -?\d busId \w+ commId 0x\w+ - Init `
			for _, line := range []string{
				"Bootstrap: Using " + c.bootstrap, identity + "START$", "Topology: ", "Connected all rings", identity + "COMPLETE$",
			} {
				if count(line) != 3 {
					t.Errorf("want a line %s from each rank, in\n%s", line, log)
				}
			}
			if all := count("Channel"); all < 6 || all != count(`Channel \d\d/0 : `+end+" -> "+end+" "+c.route+"$") {
				t.Errorf("want every channel %s, in\n%s", c.route, log)
			}
		})
	}
}

func TestTheLogNamesEachKernelOnce(t *testing.T) {
	file := filepath.Join(t.TempDir(), "log")
	t.Setenv("NCCL_DEBUG", "INFO")
	t.Setenv("NCCL_DEBUG_FILE", file)
	w := newWorld(t, onGPU, 2)
	w.run(t, fusedAllReduce(0))
	w.run(t, fusedAllReduce(1))
	must(t, w.close())
	if log, _ := os.ReadFile(file); strings.Count(string(log), "with kernel two-shot over fabric") != 2 {
		t.Errorf("want the kernel from each rank, in\n%s", log)
	}
}

package tuner_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// runRealNCCL returns what rank 0 printed.
func runRealNCCL(t *testing.T, client, nccl string, sizes []string, env ...string) string {
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	pipe := filepath.Join(t.TempDir(), "id")
	if err := unix.Mkfifo(pipe, 0o600); err != nil {
		t.Fatal(err)
	}
	var logs [2][]byte
	var ranks sync.WaitGroup
	for rank := range logs {
		ranks.Go(func() {
			cmd := exec.CommandContext(ctx, client, append([]string{nccl, fmt.Sprint(rank), pipe}, sizes...)...)
			cmd.Env = append(append(os.Environ(), env...), "NCCL_DEBUG=INFO", "NCCL_DEBUG_SUBSYS=TUNING",
				"NCCL_MULTI_RANK_GPU_ENABLE=1", "NCCL_NVLS_ENABLE=0", "NCCL_MAX_CTAS=16",
				"NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1", "NCCL_RAS_ENABLE=0")
			var err error
			if logs[rank], err = cmd.CombinedOutput(); err != nil {
				t.Errorf("rank %d: %v\n%s", rank, err, logs[rank])
				cancel()
			}
		})
	}
	ranks.Wait()
	return string(logs[0])
}

func TestRealNCCLFollowsTheRules(t *testing.T) {
	nccl := os.Getenv("SHOAL_TEST_REAL_NCCL")
	if nccl == "" {
		t.Skip("needs a GPU, and the path of NCCL 2.30 or later in SHOAL_TEST_REAL_NCCL")
	}
	library, client := plugin(t), compile(t, "real", "testdata/real.c")
	// NCCL would make none of these choices by itself.
	useRules(t, "allreduce,0,1K,tree,simple,-1,1,2\nallreduce,0,1M,ring,simple,2,1,2\nallreduce,0,16M,tree,ll,-1,1,2\n")
	sizes := []string{"1024", "65536", "16777216"}
	own := regexp.MustCompile(`AllReduce: \d+ Bytes -> Algo (\w+) proto (\w+)`)
	choices := func(plugin string) (all string) {
		log := runRealNCCL(t, client, nccl, sizes, "NCCL_TUNER_PLUGIN="+plugin)
		for line := range strings.Lines(log) {
			m := own.FindStringSubmatch(line)
			if m != nil {
				all += strings.ToLower(m[1]+"/"+m[2]) + " "
			}
			if m != nil || strings.Contains(line, "TUNER") {
				t.Log(strings.TrimSpace(line))
			}
		}
		if all == "" {
			t.Fatalf("NCCL logs no choice:\n%s", log)
		}
		return all
	}
	const want = "tree/simple ring/simple tree/ll "
	if tuned, untuned := choices(library), choices("none"); tuned != want || untuned == want {
		t.Errorf("NCCL chose %swith the plugin, and %swithout; want %s", tuned, untuned, want)
	}
}

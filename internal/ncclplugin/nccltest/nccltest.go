// Package nccltest runs the real NCCL on a GPU, so that it can judge Shoal's idea of its plugins.
package nccltest

import (
	"context"
	_ "embed" // so that a test's binary needs no sources
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

//go:embed testdata/rank.c
var source string

// NCCL is the library, and a program that calls it.
type NCCL struct{ library, program string }

// Find skips the test unless SHOAL_TEST_REAL_NCCL is set.
func Find(t *testing.T) NCCL {
	t.Helper()
	n := NCCL{os.Getenv("SHOAL_TEST_REAL_NCCL"), filepath.Join(t.TempDir(), "rank")}
	if n.library == "" {
		t.Skip("needs a GPU, and the path of NCCL 2.30 or later in SHOAL_TEST_REAL_NCCL")
	}
	cc := exec.Command("cc", "-x", "c", "-", "-o", n.program, "-ldl")
	cc.Stdin = strings.NewReader(source)
	if out, err := cc.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return n
}

// AllReduce checks the sums of two processes that share the GPU, and returns rank 0's log. In the variables, {rank}
// stands for the rank. If the test fails, then or later, both logs are printed.
func (n NCCL) AllReduce(t *testing.T, sizes []int, variables ...string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 25*time.Second)
	defer cancel()
	pipe := filepath.Join(t.TempDir(), "id")
	if err := unix.Mkfifo(pipe, 0o600); err != nil {
		t.Fatal(err)
	}
	var logs [2][]byte
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("rank 0:\n%s\nrank 1:\n%s", logs[0], logs[1])
		}
	})
	var ranks sync.WaitGroup
	for rank := range logs {
		cmd := exec.CommandContext(ctx, n.program, n.library, fmt.Sprint(rank), pipe)
		for _, bytes := range sizes {
			cmd.Args = append(cmd.Args, fmt.Sprint(bytes))
		}
		cmd.Env = append(os.Environ(), "NCCL_DEBUG=INFO", "NCCL_MULTI_RANK_GPU_ENABLE=1", "NCCL_NVLS_ENABLE=0", "NCCL_MAX_CTAS=16",
			"NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1", "NCCL_RAS_ENABLE=0")
		for _, v := range variables {
			cmd.Env = append(cmd.Env, strings.ReplaceAll(v, "{rank}", fmt.Sprint(rank)))
		}
		ranks.Go(func() {
			var err error
			if logs[rank], err = cmd.CombinedOutput(); err != nil {
				t.Errorf("rank %d: %v", rank, err)
				cancel()
			}
		})
	}
	if ranks.Wait(); t.Failed() {
		t.FailNow()
	}
	return string(logs[0])
}

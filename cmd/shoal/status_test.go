package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/status"
)

func TestStatus(t *testing.T) {
	pid, trace := fmt.Sprint(os.Getpid()), filepath.Join(t.TempDir(), "trace.json")
	if got := runShoal(t, "status", pid); got.status != 0 || !strings.Contains(got.stdout, "No communicator") {
		t.Errorf("got %+v", got)
	}

	comms, err := shoal.Local(context.Background(), 2)
	if err != nil {
		t.Fatal(err)
	}
	for _, comm := range comms {
		defer comm.Close()
	}
	if err := comms[0].Barrier(context.Background(), shoal.Async(new(shoal.Handle))); err != nil {
		t.Fatal(err)
	}
	var summary status.Summary
	got := runShoal(t, "status", pid, "--json")
	if err := json.Unmarshal([]byte(got.stdout), &summary); err != nil || len(summary.Communicators) != 1 {
		t.Fatalf("got %+v: %v", got, err)
	}
	if got := runShoal(t, "status", pid, "--trace", trace); !strings.Contains(got.stdout, "waiting for 1") {
		t.Errorf("got %+v", got)
	}
	if written, err := os.ReadFile(trace); !json.Valid(written) || !strings.Contains(string(written), `"name":"barrier"`) {
		t.Errorf("got %s: %v", written, err)
	}

	wantAdvice(t, map[string]string{
		"status rank0": "not a pid",
		"status " + pid + " --trace " + trace + "/nowhere": "--trace",
	})
}

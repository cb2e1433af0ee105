package main

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

func poseAsHosts(t *testing.T, arguments ...string) (got hostsResult, notes string) {
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	cmd := exec.CommandContext(t.Context(), self, append(arguments, "--json", "--mps=false", "--sizes", "8e3,700e3", "--rounds", "1", "--calls", "2")...)
	var stderr strings.Builder
	cmd.Dir, cmd.Env, cmd.Stderr = "../..", append(os.Environ(), "TEST_AS_COMMAND=1"), &stderr
	stdout, err := cmd.Output()
	if err != nil || json.Unmarshal(stdout, &got) != nil {
		t.Fatalf("%v\n%s\n%s", err, stdout, &stderr)
	}
	return got, strings.Join(got.Notes, "\n")
}

func wantNotes(t *testing.T, notes string, wanted ...string) {
	for _, want := range wanted {
		if !strings.Contains(notes, want) {
			t.Errorf("%q is not in:\n%s", want, notes)
		}
	}
}

// The stand-in for NCCL joins only a world of one.
func TestHostsOverTCP(t *testing.T) {
	library := filepath.Join(t.TempDir(), "libnccl.so.2")
	if output, err := exec.CommandContext(t.Context(), "cc", "-shared", "-fPIC", "-o", library, "testdata/nccl.c").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	got, notes := poseAsHosts(t, "--hosts", "tcp", "--ranks", "2", "--nccl", library, "--tunings", "4x1",
		"--variants", "NCCL_SOCKET_NTHREADS=3+NCCL_NSOCKS_PERTHREAD=2")
	if len(got.Tables) != 2 || len(got.Tables[1].Series) != 2 {
		t.Errorf("got %+v", got)
	}
	wantNotes(t, notes, "nccl 4x1 is left out", "transport is network Socket.")

	got, notes = poseAsHosts(t, "--hosts", "tcp", "--ranks", "1", "--nccl", library, "--tunings", "1x1,2x1x8", "--modes", "eager")
	if len(got.Tables[0].Series) != 3 || len(got.Tables[0].Leads) != 1 {
		t.Errorf("got %+v", got.Tables[0])
	}
	wantNotes(t, notes, "Worst size for shoal, eager", "against nccl ")
}

func TestHostsOverNothing(t *testing.T) {
	got, notes := poseAsHosts(t, "--hosts", "nothing", "--ranks", "2")
	wantNotes(t, got.Tables[1].Title+notes, "MOVES NOTHING", "GDRDMA", "hands the network")
}

//go:build cgo

package main

import (
	"os/exec"
	"path/filepath"
	"testing"
)

func TestClient(t *testing.T) {
	if _, err := exec.LookPath("cc"); err != nil || testing.Short() {
		t.Skip("needs a C compiler, and is left out of short runs")
	}
	client := filepath.Join(t.TempDir(), "client")
	for _, command := range [][]string{
		{"make", "-C", "../..", "build/lib/libshoal-core.so"},
		{"cc", "-pthread", "-Iloader", "-o", client, "testdata/client.c", "loader/loader.c", "-ldl"},
		{"cp", "../../build/lib/libshoal-core.so", filepath.Dir(client)},
		{client},
	} {
		if output, err := exec.CommandContext(t.Context(), command[0], command[1:]...).CombinedOutput(); err != nil {
			t.Fatalf("%v: %v\n%s", command, err, output)
		}
	}
}

package main

import (
	"context"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/shoal/shoal/internal/tools/launch"
)

func TestMain(m *testing.M) {
	if os.Getenv("TEST_AS_TRAINER") == "" {
		os.Exit(m.Run())
	}
	main()
}

// trainOn returns the losses that a job prints.
func trainOn(t *testing.T, ranks int) (losses []float64) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var printed strings.Builder
	err := launch.Run(ctx, launch.Job{
		Ranks: ranks, Env: []string{"TEST_AS_TRAINER=1"}, Stdout: &printed, Stderr: &printed,
		// The batch does not divide by 4, so the shares differ.
		Command: []string{os.Args[0], "-steps", "60", "-batch", "30", filepath.Join("..", "..", "LICENSE")},
	})
	for line := range strings.Lines(printed.String()) {
		var step int
		var loss float64
		if _, err := fmt.Sscanf(line, "step %d loss %f", &step, &loss); err == nil {
			losses = append(losses, loss)
		}
	}
	if err != nil || len(losses) != 3 {
		t.Fatalf("%d ranks: %v\n%s", ranks, err, &printed)
	}
	return losses
}

func TestOneAndFourRanksReachTheSameLoss(t *testing.T) {
	one, four := trainOn(t, 1), trainOn(t, 4)
	if first, last := one[0], one[len(one)-1]; !(last < 0.65*first) {
		t.Errorf("the loss went from %v to %v", first, last)
	}
	for i := range one {
		// The sums are taken in another order, so the last bits differ.
		if !(math.Abs(one[i]-four[i]) < 1e-3) {
			t.Fatalf("1 rank gives %v, 4 ranks give %v", one, four)
		}
	}
}

func TestBadFilesAreExplained(t *testing.T) {
	dir := t.TempDir()
	for name, content := range map[string]string{"empty": "", "binary": "\x7fELF\x02\x01\x01\x00\x00\x00"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for name, want := range map[string]string{
		"empty": "at least 9", "binary": "plain text", "missing": "no such file", ".": "not a regular file",
	} {
		if _, err := readText(filepath.Join(dir, name)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", name, err, want)
		}
	}
}

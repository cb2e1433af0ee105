package launch

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// runScript runs a shell script as every rank of the job, and returns the lines of both streams, sorted.
func runScript(t *testing.T, job Job, script string) ([]string, error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	var printed bytes.Buffer
	job.Command, job.Stdout, job.Stderr = []string{"sh", "-c", script}, &printed, &printed
	err := Run(ctx, job)
	return slices.Sorted(strings.SplitSeq(strings.TrimSuffix(printed.String(), "\n"), "\n")), err
}

func wantFailure(t *testing.T, err error, rank, status int) {
	t.Helper()
	if failure, ok := errors.AsType[*Failure](err); !ok || failure.Rank != rank || failure.Status != status {
		t.Errorf("got %v, want status %d from rank %d", err, status, rank)
	}
}

func TestRanksLearnTheirPlace(t *testing.T) {
	t.Setenv("RANK", "7")
	lines, err := runScript(t, Job{Ranks: 3, Prefix: true},
		`echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR $MASTER_PORT $SHOAL_JOB`)
	if err != nil || len(lines) != 3 {
		t.Fatal(lines, err)
	}
	shared := regexp.MustCompile(`127\.0\.0\.1 \d+ [0-9a-f]{32}$`).FindString(lines[0])
	for rank, line := range lines {
		if want := fmt.Sprintf("[%d] %[1]d %[1]d 3 3 %s", rank, shared); line != want {
			t.Errorf("got %q, want %q", line, want)
		}
	}
}

func TestLinesStayWhole(t *testing.T) {
	lines, err := runScript(t, Job{Ranks: 3, Prefix: true},
		`head -c 300000 /dev/zero | tr '\0' $RANK; echo; printf un >&2; sleep 0.05; printf ended >&2`)
	var want []string
	for _, rank := range []string{"0", "1", "2"} {
		want = append(want, "["+rank+"] "+strings.Repeat(rank, 300000), "["+rank+"] unended")
	}
	if err != nil || !slices.Equal(lines, want) {
		t.Errorf("got %.20q, %v", lines, err)
	}
}

func TestOnlyRankZeroReadsInput(t *testing.T) {
	path := filepath.Join(t.TempDir(), "input")
	if err := os.WriteFile(path, []byte("hello\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	input, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer input.Close()
	lines, err := runScript(t, Job{Ranks: 2, Stdin: input}, `echo "$RANK:$(cat)"`)
	if err != nil || !slices.Equal(lines, []string{"0:hello", "1:"}) {
		t.Error(lines, err)
	}
}

func TestFirstFailureEndsTheJob(t *testing.T) {
	lines, err := runScript(t, Job{Ranks: 3, Grace: 700 * time.Millisecond}, `case $RANK in
		0) sleep 0.2; echo diagnosis; exit 1;;
		1) exit 5;;
		2) trap '' TERM; sleep 60;;
	esac`)
	wantFailure(t, err, 1, 5)
	if !slices.Equal(lines, []string{"diagnosis"}) {
		t.Errorf("the survivor printed %q", lines)
	}
}

func TestStatusFollowsTheShell(t *testing.T) {
	_, err := runScript(t, Job{Ranks: 2}, `[ $RANK = 0 ] || kill -KILL $$`)
	wantFailure(t, err, 1, 137)
	err = Run(t.Context(), Job{Ranks: 2, Command: []string{filepath.Join(t.TempDir(), "missing")}})
	wantFailure(t, err, 0, 127)
}

func TestCancellingEndsTheJob(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if err := Run(ctx, Job{Ranks: 2, Command: []string{"sleep", "60"}}); !errors.Is(err, context.DeadlineExceeded) {
		t.Error(err)
	}
}

func TestDaemonDoesNotHoldTheJobOpen(t *testing.T) {
	began := time.Now()
	lines, err := runScript(t, Job{Ranks: 1}, `setsid sleep 3 & sleep 0.1; printf done`)
	if err != nil || !slices.Equal(lines, []string{"done"}) || time.Since(began) > 2500*time.Millisecond {
		t.Error(lines, err, time.Since(began))
	}
}

func TestBindingSpreadsRanksOverCores(t *testing.T) {
	cores, err := Cores()
	if err != nil {
		t.Fatal(err)
	}
	lines, err := runScript(t, Job{Ranks: 3, Bind: true}, `grep Cpus_allowed_list /proc/self/status`)
	if err != nil || len(slices.Compact(lines)) != min(3, len(cores)) {
		t.Error(lines, err)
	}
}

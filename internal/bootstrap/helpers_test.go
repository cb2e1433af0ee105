package bootstrap

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/shoal/shoal/internal/config"
)

func TestMain(m *testing.M) {
	if role := os.Getenv(roleVariable); role != "" {
		os.Exit(playRole(role))
	}
	// A failed rendezvous leaves a diagnostic socket open for the ranks that never came.
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("github.com/shoal/shoal/internal/bootstrap/diagnostic.serve.func2"))
}

// waitLimit bounds waits that should end at once, on a busy machine too.
const waitLimit = 20 * time.Second

// settings keeps TCP on loopback.
func settings() *config.Config {
	cfg := config.Default()
	cfg.SocketIfname, cfg.Timeout = "=lo", waitLimit
	return cfg
}

func overTCP() *config.Config {
	cfg := settings()
	cfg.SHMDisable = true
	return cfg
}

func onBothTransports(t *testing.T, test func(*testing.T, *config.Config)) {
	t.Run("unix", func(t *testing.T) { test(t, settings()) })
	t.Run("tcp", func(t *testing.T) { test(t, overTCP()) })
}

func local(t testing.TB, cfg *config.Config, n int) []*Group {
	t.Helper()
	groups, err := Local(t.Context(), cfg, n)
	check(t, err)
	t.Cleanup(func() { closeAll(groups) })
	return groups
}

func closeAll(groups []*Group) {
	together(len(groups), func(i int) error {
		if groups[i] == nil {
			return nil
		}
		return groups[i].Close(nil)
	})
}

// together runs n calls at once and returns their errors.
func together(n int, call func(i int) error) []error {
	errs := make([]error, n)
	var calls sync.WaitGroup
	for i := range n {
		calls.Go(func() { errs[i] = call(i) })
	}
	calls.Wait()
	return errs
}

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func check(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func wantText(t *testing.T, err error, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("got error %v, want one with %q", err, text)
		}
	}
}

func wantError(t *testing.T, err, target error) {
	t.Helper()
	if !errors.Is(err, target) {
		t.Errorf("got error %v, want %v", err, target)
	}
}

func wantMissing(t *testing.T, err error, ranks ...int) {
	t.Helper()
	var missing *MissingError
	if !errors.As(err, &missing) || !slices.Equal(missing.Ranks, ranks) {
		t.Errorf("got error %v, want ranks %v missing", err, ranks)
	}
	wantError(t, err, context.DeadlineExceeded)
}

func wantDeparted(t *testing.T, err error, rank int) {
	t.Helper()
	var departed *DepartedError
	if !errors.As(err, &departed) || departed.Rank != rank {
		t.Errorf("got error %v, want rank %d departed", err, rank)
	}
}

func receive[T any](t *testing.T, c <-chan T) T {
	t.Helper()
	select {
	case value := <-c:
		return value
	case <-time.After(waitLimit):
		t.Fatal("nothing arrived")
		panic("unreachable")
	}
}

func processorTime(t *testing.T) time.Duration {
	var usage syscall.Rusage
	check(t, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func descriptors(t *testing.T) int {
	entries, err := os.ReadDir("/proc/self/fd")
	check(t, err)
	return len(entries)
}

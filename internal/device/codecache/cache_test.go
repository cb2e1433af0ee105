package codecache

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"sync"
	"sync/atomic"
	"testing"
	"testing/fstest"
	"time"

	"github.com/shoal/shoal/internal/device/driver"
)

var compiled = Entry{Code: []byte("code"), Log: "log", Generation: 13}

type compiler struct{ runs atomic.Int32 }

func (c *compiler) get(t *testing.T, cache Cache) {
	t.Helper()
	entry, err := cache.Get(Key{}, func() (Entry, error) {
		c.runs.Add(1)
		time.Sleep(2 * lockPoll)
		return compiled, nil
	})
	if entry.File, entry.Digest = "", (Digest{}); err != nil || !reflect.DeepEqual(entry, compiled) {
		t.Errorf("got %+v, %v", entry, err)
	}
}

func (c *compiler) expectRuns(t *testing.T, want int32) {
	t.Helper()
	if got := c.runs.Swap(0); got != want {
		t.Errorf("compiled %d times, want %d", got, want)
	}
}

// The lock belongs to an open file, so goroutines contend for it as processes do.
func TestContendersCompileOnce(t *testing.T) {
	cache := Cache{Dir: filepath.Join(t.TempDir(), "not", "there")}
	var c compiler
	var contenders sync.WaitGroup
	for range 8 {
		contenders.Go(func() { c.get(t, cache) })
	}
	contenders.Wait()
	c.expectRuns(t, 1)
	if files, _ := os.ReadDir(cache.Dir); len(files) != 1 {
		t.Errorf("the folder holds %v, want only the entry", files)
	}
}

func TestDamagedEntriesAreReplaced(t *testing.T) {
	cache := Cache{Dir: t.TempDir()}
	path := filepath.Join(cache.Dir, Key{}.String())
	var c compiler
	c.get(t, cache)
	c.expectRuns(t, 1)
	whole, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	cut := whole[: len(whole)-1 : len(whole)-1]
	for _, damaged := range [][]byte{nil, whole[:5], cut, append(cut, '!')} {
		if err := os.WriteFile(path, damaged, 0o600); err != nil {
			t.Fatal(err)
		}
		c.get(t, cache)
		c.get(t, cache)
		c.expectRuns(t, 1)
	}
}

func TestContendersCompileOnceWithoutAUsableFolder(t *testing.T) {
	file := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(file, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("HOME", "")
	t.Setenv("XDG_CACHE_HOME", "")
	temporary := []string{t.TempDir(), t.TempDir()}
	var c compiler
	for i, folder := range []string{file, ""} {
		t.Setenv("TMPDIR", temporary[i])
		var contenders sync.WaitGroup
		for range 4 {
			contenders.Go(func() { c.get(t, Cache{Dir: folder, Target: "sm_90"}) })
		}
		contenders.Wait()
		c.expectRuns(t, 1)
	}
	// Code that others could have written is not loaded.
	if err := os.Chmod(filepath.Dir(spare(false)), 0o777); err != nil {
		t.Fatal(err)
	}
	c.get(t, Cache{Dir: file, Target: "sm_90"})
	c.expectRuns(t, 1)
}

func TestTryDoesNotWait(t *testing.T) {
	cache := Cache{Dir: t.TempDir()}
	_, err := cache.Get(Key{}, func() (Entry, error) { return cache.Try(Key{}, nil) })
	if !errors.Is(err, ErrBusy) {
		t.Errorf("got %v while another compiles", err)
	}
}

func TestCarriedEntriesServeOnlyTheirKeyAndDriver(t *testing.T) {
	release := Cache{Dir: t.TempDir(), Target: "sm_90"}
	for _, generation := range []int{9, 12, 13} {
		if err := release.Put(Key{}, Entry{Code: []byte("code"), Generation: generation}); err != nil {
			t.Fatal(err)
		}
	}
	cache := Cache{Dir: t.TempDir(), Carried: release.Dir, Target: "sm_90"}
	for _, step := range []struct{ driver, want int }{{8, 0}, {12, 12}, {13, 13}, {14, 13}} {
		cache.MaxGeneration = step.driver
		if entry, _ := cache.Find(Key{}); entry.Generation != step.want {
			t.Errorf("a driver of generation %d got %d, want %d", step.driver, entry.Generation, step.want)
		}
	}
	latest, _ := cache.Find(Key{})
	if info, err := os.Stat(latest.File); err != nil || info.Mode().Perm() != 0o644 {
		t.Errorf("other users cannot read the entry: %v, %v", info, err)
	}
	cache.Refused = []Digest{latest.Digest}
	if entry, _ := cache.Find(Key{}); entry.Generation != 12 {
		t.Errorf("got generation %d after 13 was refused", entry.Generation)
	}
	other := Key{1}
	if err := os.Rename(latest.File, filepath.Join(filepath.Dir(latest.File), other.String())); err != nil {
		t.Fatal(err)
	}
	cache.Refused = nil
	if _, found := cache.Find(other); found {
		t.Error("a renamed file served another key")
	}
}

func TestOnlyAnInstallationCarriesKernels(t *testing.T) {
	if program, _ := os.Executable(); ownFile() != program {
		t.Errorf("this code is in %s, not in %s", program, ownFile())
	}
	for file, want := range map[string]string{
		"/opt/my tree/lib64/libshoal-core.so": "/opt/my tree/lib64/shoal-kernels",
		"/tmp/job/train":                      "",
		t.TempDir() + "/bin/shoal":            "",
	} {
		if got := carriedBy(file); got != want {
			t.Errorf("%s looks in %q, want %q", file, got, want)
		}
	}
}

func TestFailuresAndLaterGenerationsAreMisses(t *testing.T) {
	folder, failure := t.TempDir(), errors.New("no compiler")
	if _, err := (Cache{Dir: folder}).Get(Key{}, func() (Entry, error) { return Entry{}, failure }); !errors.Is(err, failure) {
		t.Errorf("got %v, want the compiler's error", err)
	}
	var c compiler
	for _, step := range []struct{ limit, runs int32 }{{0, 1}, {13, 0}, {12, 1}} {
		c.get(t, Cache{Dir: folder, MaxGeneration: int(step.limit)})
		c.expectRuns(t, step.runs)
	}
}

func TestKeyCoversWhatTheCompilerSees(t *testing.T) {
	key := func(main, header, define, flag string) Key {
		files := fstest.MapFS{"a.cu": {Data: []byte("a")}, "b.cu": {Data: []byte("a")}, "c.cuh": {Data: []byte(header)}}
		source, err := Read(driver.Module{Files: files, Main: main, Defines: []string{define}}, flag)
		if err != nil {
			t.Fatal(err)
		}
		return source.Key()
	}
	base := key("a.cu", "h", "N=1", "-x")
	if again := key("a.cu", "h", "N=1", "-x"); again != base {
		t.Error("one source has two keys")
	}
	for i, other := range []Key{
		key("b.cu", "h", "N=1", "-x"), key("a.cu", "H", "N=1", "-x"), key("a.cu", "h", "N=2", "-x"), key("a.cu", "h", "N=1", "-y"),
	} {
		if other == base {
			t.Errorf("change %d kept the key", i)
		}
	}
	if _, err := Read(driver.Module{Files: fstest.MapFS{}, Main: "a.cu"}); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing main file gave %v", err)
	}
}

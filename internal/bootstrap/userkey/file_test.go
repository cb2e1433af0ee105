package userkey

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

func newHome(t *testing.T) (keyFile string) {
	t.Setenv("HOME", t.TempDir())
	return filepath.Join(os.Getenv("HOME"), fileName)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestRacersGetOnePrivateKey(t *testing.T) {
	var earlier []string
	for range 10 {
		path, keys := newHome(t), make([]string, 32)
		var racers sync.WaitGroup
		for i := range keys {
			racers.Go(func() {
				var err error
				if _, keys[i], err = load(); err != nil {
					t.Error(err)
				}
			})
		}
		racers.Wait()
		if keys = slices.Compact(keys); len(keys) != 1 || slices.Contains(earlier, keys[0]) {
			t.Fatalf("got the keys %q after %q", keys, earlier)
		}
		earlier = append(earlier, keys[0])
		info, err := os.Stat(path)
		check(t, err)
		if files, _ := os.ReadDir(filepath.Dir(path)); len(files) != 1 || info.Mode() != 0o600 {
			t.Fatalf("the home has %v, and the key the mode %v", files, info.Mode())
		}
	}
}

const sample = "0123456789abcdef"

func TestEditorsDoNotChangeAKey(t *testing.T) {
	for _, text := range []string{sample, sample + "\n", sample + "\r\n", "\ufeff" + sample + " \r\n\r\n"} {
		check(t, os.WriteFile(newHome(t), []byte(text), 0o400))
		if _, key, err := load(); key != sample || err != nil {
			t.Errorf("%q gave %q, %v", text, key, err)
		}
	}
}

func TestBadFilesAreRefusedWithTheFix(t *testing.T) {
	write := func(text string, mode os.FileMode) func(string) error {
		return func(path string) error {
			check(t, os.WriteFile(path, []byte(text), 0o600))
			return os.Chmod(path, mode)
		}
	}
	for name, c := range map[string]struct {
		prepare func(path string) error
		fix     string
	}{
		"readable": {write(sample, 0o640), "chmod 600"},
		"empty":    {write("\n", 0o600), "remove it"},
		"huge":     {write(strings.Repeat("x", longest+1), 0o600), "remove it"},
		"pipe":     {func(path string) error { return unix.Mkfifo(path, 0o600) }, "remove it"},
		"endless":  {func(path string) error { return os.Symlink("/dev/zero", path) }, "remove it"},
		"no home":  {func(path string) error { return os.Remove(filepath.Dir(path)) }, "set HOME to a writable folder"},
		"planted": {func(path string) error {
			check(t, write(sample, 0o600)(path))
			return os.Chown(path, os.Geteuid()+1, -1)
		}, "belongs to user"},
	} {
		t.Run(name, func(t *testing.T) {
			path := newHome(t)
			if err := c.prepare(path); err != nil {
				t.Skip(err)
			}
			if _, _, err := load(); err == nil || !strings.Contains(err.Error(), c.fix) || !strings.Contains(err.Error(), path) {
				t.Errorf("got %v, want %q and the path", err, c.fix)
			}
		})
	}
}

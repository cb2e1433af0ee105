package launch

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestReplaceFindsTheHookAndKeepsTheUsersPath(t *testing.T) {
	for command, hook := range map[string]string{
		"site-packages/shoal/bin/shoal": "site-packages/shoal/_startup",
		"checkout/build/bin/shoal":      "checkout/python/shoal/_startup",
	} {
		root, err := filepath.EvalSymlinks(t.TempDir())
		if err != nil {
			t.Fatal(err)
		}
		command, hook = filepath.Join(root, command), filepath.Join(root, hook)
		for _, file := range []string{command, filepath.Join(hook, "sitecustomize.py")} {
			if os.MkdirAll(filepath.Dir(file), 0o700) != nil || os.WriteFile(file, nil, 0o600) != nil {
				t.Fatal("cannot make", file)
			}
		}
		t.Setenv("PYTHONPATH", "/mine:"+hook) // as under another shoal run
		t.Setenv("SHOAL_REPLACE", "rcclx")
		got, err := Replace(command, []string{"gloo"})
		if want := []string{"PYTHONPATH=" + hook + ":/mine", "SHOAL_REPLACE=gloo,rcclx"}; !slices.Equal(got, want) {
			t.Errorf("got %q and %v, want %q", got, err, want)
		}
	}
}

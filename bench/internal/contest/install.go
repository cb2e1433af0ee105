package contest

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// PeersDir is where peers are installed unless a flag names another copy.
const PeersDir = "build/peers"

// Install has micromamba install conda-forge packages in prefix, unless the file is already there
// below it. It returns the prefix as an absolute path.
func Install(ctx context.Context, prefix, file string, packages ...string) (string, error) {
	prefix, err := filepath.Abs(prefix)
	if err != nil {
		return "", err
	}
	if _, err := os.Stat(filepath.Join(prefix, file)); err == nil {
		return prefix, nil
	}
	// micromamba would replace whatever environment is there.
	if entries, _ := os.ReadDir(prefix); len(entries) > 0 {
		return "", fmt.Errorf("%s has no %s: name another prefix, or remove this one to install afresh", prefix, file)
	}
	fmt.Fprintln(os.Stderr, "installing", packages, "in", prefix)
	arguments := []string{"create", "--yes", "--quiet", "--prefix", prefix, "--override-channels", "--channel", "conda-forge"}
	cmd := exec.CommandContext(ctx, "micromamba", append(arguments, packages...)...)
	cmd.Stdout, cmd.Stderr = os.Stderr, os.Stderr
	if err := cmd.Run(); err != nil {
		return "", fmt.Errorf("%w: install micromamba, or name an existing copy of the peer (see --help)", err)
	}
	return prefix, nil
}

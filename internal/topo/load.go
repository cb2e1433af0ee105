package topo

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/shoal/shoal/internal/config"
)

// hypervisorFile is where a virtual machine's host may describe it, and where NCCL looks too.
const hypervisorFile = "/var/run/nvidia-topologyd/virtualTopology.xml"

// Configured reads the file that the settings name, or else the hypervisor's. It returns nil if there is none.
// A file that is wrong is an error, but one that is missing only earns a warning, because containers inherit the
// variable from hosts whose files they do not see.
func Configured(cfg *config.Config) (*Machine, error) {
	if cfg.TopoFile == "" {
		m, err := ReadFile(hypervisorFile)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			cfg.Logger().Warn("ignoring the hypervisor's topology file", "error", err)
		}
		return m, nil
	}
	variable := cfg.Spelling("SHOAL_TOPO_FILE")
	m, err := ReadFile(cfg.TopoFile)
	if errors.Is(err, fs.ErrNotExist) {
		cfg.Logger().Warn(variable+" names no file, so only discovery counts; correct or unset it", "path", cfg.TopoFile)
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("%s: %w", variable, err)
	}
	return m, nil
}

// ReadCopy reads a copy of /sys, of KFD's topology folder, or of the folder above that.
func ReadCopy(dir string) (*Machine, error) {
	switch copied := sysfsAt(dir); {
	case copied.names("class") != nil || copied.names("bus") != nil:
		return ReadSysfs(dir)
	case copied.names("topology", "nodes") != nil:
		return ReadKFD(copied.path("topology"))
	default:
		return ReadKFD(dir)
	}
}

// Save writes a dump or a drawing, unless that would replace the file that it was made from.
func Save(path string, data []byte, source string) error {
	target, _ := os.Stat(path)
	if original, _ := os.Stat(source); os.SameFile(target, original) {
		return fmt.Errorf("%s is the file that was read: write to another", path)
	}
	return os.WriteFile(path, data, 0o666)
}

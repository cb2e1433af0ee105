package tune

import (
	"fmt"
	"slices"

	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/msccl"
	"github.com/shoal/shoal/internal/plan/verify"
)

// LoadFiles verifies the MSCCL files that the settings name, and returns those for this many ranks.
func LoadFiles(cfg *config.Config, ranks int) ([]*msccl.Algorithm, error) {
	if !cfg.MSCCLEnable {
		return nil, nil
	}
	files, err := openFiles(cfg)
	if err != nil {
		return nil, err
	}
	files = slices.DeleteFunc(files, func(file *msccl.Algorithm) bool { return len(file.Plan.Programs) != ranks })
	if !cfg.Deterministic {
		return files, nil
	}
	var ordered []*msccl.Algorithm
	for _, file := range files {
		switch report, err := verify.Inspect(file.Plan); {
		case err != nil:
			return nil, err
		case report.RankOrder:
			ordered = append(ordered, file)
		case cfg.Algorithms.Allows(file.Plan.Collective, plan.MSCCL):
			return nil, fmt.Errorf("SHOAL_DETERMINISTIC is set, but %s does not add in rank order; remove the file, "+
				"or set NCCL_MSCCL_ENABLE=0", file.Path)
		}
	}
	return ordered, nil
}

// openFiles passes over a folder or a file that cannot be used, if the setting that names it excuses that.
func openFiles(cfg *config.Config) (files []*msccl.Algorithm, err error) {
	var found []string
	if cfg.MSCCLDir != "" {
		if found, err = msccl.InDir(cfg.MSCCLDir); cfg.Excuse(err, "SHOAL_MSCCL_DIR") != nil {
			return nil, err
		}
	}
	for i, path := range slices.Concat(cfg.MSCCLFiles, found) {
		setting := "SHOAL_MSCCL_DIR"
		if i < len(cfg.MSCCLFiles) {
			setting = "SHOAL_MSCCL_FILES"
		}
		if file, err := msccl.Open(path); err == nil {
			files = append(files, file)
		} else if cfg.Excuse(err, setting) != nil {
			return nil, err
		}
	}
	return files, nil
}

// DescribeFiles returns a setting by which ranks can tell that they have the same files.
func DescribeFiles(files []*msccl.Algorithm) config.Value {
	value := config.Value{Name: config.LoadedMSCCL}
	for _, file := range files {
		value.Text += fmt.Sprintf("[%s %x]", file.Name, file.Digest[:8])
	}
	return value
}

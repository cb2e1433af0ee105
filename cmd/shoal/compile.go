package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/device"
	"github.com/shoal/shoal/internal/device/codecache"
	"github.com/shoal/shoal/internal/device/cuda"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driverapi"
	"github.com/shoal/shoal/internal/device/hip"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
)

// usual stands for the targets that a release carries.
const usual = "usual"

var usualTargets = slices.Concat(cuda.UsualTargets, hip.UsualTargets)

func newCompileCommand() *cobra.Command {
	var targets []string
	var output string
	cmd := &cobra.Command{
		Use:   "compile",
		Short: "Compile the GPU kernels now, so that no job has to",
		Long: `Compile the GPU kernels now, so that no job has to. This needs NVRTC or ROCm, but no GPU.

The kernels go to SHOAL_CACHE_DIR if that is set. Otherwise they go into this installation,
where every user finds them, or, if it cannot be written, to this user's cache.

The target "usual" stands for those of these that a compiler on this machine can build:
  ` + strings.Join(usualTargets, "\n  "),
		Example: "  shoal compile\n  shoal compile --target sm_90,gfx942",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			cfg, err := config.Load()
			if err != nil {
				return err
			}
			if len(targets) == 0 {
				if targets, err = visibleTargets(); err != nil {
					return err
				}
			}
			folder := cmp.Or(output, kernelFolder(cfg))
			if err := checkWritable(folder); err != nil {
				return fmt.Errorf("cannot write to %q: %w; name another folder with --output or SHOAL_CACHE_DIR", folder, err)
			}
			return compileFor(cmd.OutOrStdout(), targets, driver.Options{Compiler: cfg.NVRTC, CacheDir: folder})
		},
	}
	cmd.Flags().StringSliceVarP(&targets, "target", "t", nil, "GPUs to compile for (default: the visible ones, or else usual)")
	cmd.Flags().StringVarP(&output, "output", "o", "", "folder to write to; jobs find it through SHOAL_CACHE_DIR")
	return cmd
}

func visibleTargets() (targets []string, err error) {
	d, err := device.OpenDriver()
	if errors.Is(err, driver.ErrNoGPU) {
		return []string{usual}, nil
	} else if err != nil {
		return nil, fmt.Errorf("%w; or name the GPUs with --target", err)
	}
	count, err := d.Count()
	for ordinal := range count {
		gpu, err := d.Open(ordinal)
		if err != nil {
			return nil, fmt.Errorf("%w; or name the GPUs with --target", err)
		}
		if target := gpu.Info().Target; !slices.Contains(targets, target) {
			targets = append(targets, target)
		}
	}
	return targets, err
}

func kernelFolder(cfg *config.Config) string {
	if carried := codecache.Carried(); os.Getenv("SHOAL_CACHE_DIR") == "" && checkWritable(carried) == nil {
		return carried
	}
	return cfg.CacheDir
}

func checkWritable(folder string) error {
	if err := os.MkdirAll(folder, 0o755); err != nil {
		return err
	}
	return unix.Access(folder, unix.W_OK)
}

func toolchainOf(target string) (driverapi.Toolchain, error) {
	switch {
	case strings.HasPrefix(target, "sm_"):
		return cuda.Toolchain(target)
	case strings.HasPrefix(target, "gfx"):
		return hip.Toolchain(target)
	}
	return driverapi.Toolchain{}, fmt.Errorf("%q is not a target: name one such as sm_90 or gfx942, or %s", target, usual)
}

// compileFor passes over a usual target that no compiler here can build, unless it is also named.
func compileFor(out io.Writer, named []string, options driver.Options) error {
	targets := slices.DeleteFunc(slices.Clone(named), func(target string) bool { return target == usual })
	for _, target := range targets {
		if _, err := toolchainOf(target); err != nil {
			return err
		}
	}
	if slices.Contains(named, usual) {
		targets = append(targets, usualTargets...)
	}
	ready := 0
	for _, target := range targets {
		tools, err := toolchainOf(target)
		unbuildable, summary := err != nil, ""
		if err == nil {
			summary, err = tools.Precompile(kernels.EveryModule(), options)
			unbuildable = errors.Is(err, cuda.ErrNoCompiler) || errors.Is(err, hip.ErrNoCompiler)
		}
		switch {
		case err == nil:
			ready++
		case unbuildable && !slices.Contains(named, target):
			reason, _, _ := strings.Cut(err.Error(), "\n")
			summary = "left out: " + reason
		default:
			return fmt.Errorf("%s: %w", target, err)
		}
		fmt.Fprintf(out, "%s: %s\n", target, summary)
	}
	if ready == 0 {
		return errors.New("nothing was compiled: install NVRTC or ROCm, as the lines above say")
	}
	folder, err := filepath.Abs(options.CacheDir)
	fmt.Fprintln(out, "Output folder:", folder)
	return err
}

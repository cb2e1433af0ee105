package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/tools/launch"
)

const preloadedSuffix = "+shoal"

// untuned returns the MPIs as they are installed, which is how most programs meet them.
func untuned(openMPI, mpich peer) []peer {
	openMPI.name, openMPI.env, openMPI.flags = "openmpi-default", nil, openMPIFlags
	mpich.name, mpich.env = tunedMPICH+"-default", nil
	return []peer{openMPI, mpich}
}

// buildPreload has make build libshoal-mpi.so for the peer's MPI, and the core beside it.
func (p *peer) buildPreload(ctx context.Context, dir string) error {
	family, _, _ := strings.Cut(p.name, "-")
	p.preload = filepath.Join(dir, "libshoal-"+family+".so")
	if _, err := os.Stat(p.preload); err == nil {
		return nil // built for another tuning
	}
	cmd := exec.CommandContext(ctx, "make", "--silent", "mpi", "MPICC="+filepath.Join(p.prefix, "bin", "mpicc"),
		"MPI_LIBRARY="+p.preload, "CORE="+filepath.Join(dir, "libshoal-core.so"))
	cmd.Stdout, cmd.Stderr = os.Stderr, os.Stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("build libshoal-mpi.so for %s (run this from the repository's root): %w", p.name, err)
	}
	return nil
}

// preloaded returns the job with libshoal-mpi.so in its ranks: the same program, with the same tuning.
func (p *peer) preloaded(job launch.Job) launch.Job {
	job.Command = slices.Insert(job.Command, len(job.Command)-1, "env", "LD_PRELOAD="+p.preload)
	return job
}

package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/shoal/shoal/bench/internal/contest"
	"github.com/shoal/shoal/internal/tools/launch"
)

const preloadedSuffix = "+shoal"

// untuned returns the MPIs as they are installed, which is how most programs meet them.
func untuned(openMPI, mpich peer) []peer {
	openMPI.name, openMPI.env, openMPI.flags = "openmpi-default", nil, "--allow-run-as-root"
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

// comparePreloaded times each MPI against itself with libshoal-mpi.so: the same program, with the same tuning.
func comparePreloaded(ctx context.Context, s *settings, peers []*peer, ranks int) (*contest.Table, error) {
	cores, err := launch.Cores()
	if err != nil {
		return nil, err
	}
	var names []string
	jobs := map[string]launch.Job{}
	for _, p := range s.runnable(peers, ranks, len(cores)) {
		own := p.job(ranks, len(cores))
		preloaded := own
		preloaded.Env = slices.Clone(own.Env)
		preloaded.Command = slices.Insert(slices.Clone(own.Command), len(own.Command)-1, "env", "LD_PRELOAD="+p.preload)
		jobs[p.name], jobs[p.name+preloadedSuffix] = own, preloaded
		names = append(names, p.name, p.name+preloadedSuffix)
	}
	if len(names) == 0 {
		return nil, fmt.Errorf("--preload needs an MPI that can run %d ranks: name one with --peers", ranks)
	}
	table, err := race(ctx, s, names, jobs, ranks)
	if err != nil {
		return nil, err
	}
	for pair := range slices.Chunk(names, 2) {
		table.Compare(pair[1], pair[0], pair[0])
	}
	return table, nil
}

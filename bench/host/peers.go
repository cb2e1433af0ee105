package main

import (
	"cmp"
	"context"
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/shoal/shoal/bench/internal/contest"
	"github.com/shoal/shoal/internal/launch"
)

const (
	openMPIWithUCX = "openmpi-ucx"
	openMPIWithUCC = "openmpi-ucc"
	tunedMPICH     = "mpich"
)

//go:embed mpi/rank.c
var rankSource string

// peer is an MPI with one tuning.
type peer struct {
	name, prefix string
	packages     []string
	env          []string
	flags        string // of mpiexec
	// Binding, for at most a rank per core and for more.
	spread, oversubscribed string

	program string
}

func knownPeers(s *settings) []peer {
	// Without these, malloc returns MPI's temporary buffers to the kernel after every large call.
	keepHeap := []string{"MALLOC_MMAP_MAX_=0", "MALLOC_TRIM_THRESHOLD_=4000000000"}

	ucx := peer{
		name: openMPIWithUCX, prefix: s.openMPI, packages: []string{"openmpi=5", "ucx", "ucc"}, env: keepHeap,
		flags:          "--allow-run-as-root --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any",
		spread:         "--map-by core --bind-to core",
		oversubscribed: "--map-by core:OVERSUBSCRIBE --bind-to core:overload-allowed --mca mpi_yield_when_idle 1",
	}
	ucc := ucx
	ucc.name, ucc.env = openMPIWithUCC, slices.Concat(keepHeap, []string{"UCC_TLS=ucp,self"})
	ucc.flags += " --mca coll_ucc_enable 1 --mca coll_ucc_priority 100"

	return []peer{ucx, ucc, {
		name: tunedMPICH, prefix: s.mpich, packages: []string{"mpich=5"}, flags: "-bind-to core",
		env: slices.Concat(keepHeap, []string{
			"MPIR_CVAR_ALLREDUCE_COMPOSITION=3",
			"MPIR_CVAR_ALLREDUCE_POSIX_INTRA_ALGORITHM=release_gather",
			"MPIR_CVAR_REDUCE_INTRANODE_BUFFER_TOTAL_SIZE=524288",
			"MPIR_CVAR_BCAST_INTRANODE_BUFFER_TOTAL_SIZE=524288",
		}),
	}}
}

func installPeers(ctx context.Context, s *settings) (peers []*peer, err error) {
	known := knownPeers(s)
	for _, name := range s.peers {
		i := slices.IndexFunc(known, func(p peer) bool { return p.name == name })
		if i < 0 {
			return nil, fmt.Errorf("unknown peer %q: use %s, %s or %s", name, openMPIWithUCX, openMPIWithUCC, tunedMPICH)
		}
		p := &known[i]
		if p.prefix, err = contest.Install(ctx, p.prefix, "bin/mpiexec", p.packages...); err != nil {
			return nil, err
		}
		peers = append(peers, p)
	}
	return peers, nil
}

// compile builds the rank's program. It skips mpicc, which in conda-forge's builds wants conda's compiler.
func (p *peer) compile(ctx context.Context, dir string) error {
	p.program = filepath.Join(dir, p.name)
	lib := filepath.Join(p.prefix, "lib")
	cmd := exec.CommandContext(ctx, cmp.Or(os.Getenv("CC"), "cc"), "-O2", "-falign-loops=32", "-Wall", "-Wextra", "-o", p.program,
		"-I", filepath.Join(p.prefix, "include"), "-x", "c", "-",
		"-L", lib, "-Wl,-rpath,"+lib, "-Wl,--allow-shlib-undefined", "-lmpi")
	cmd.Stdin, cmd.Stderr = strings.NewReader(rankSource), os.Stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("compile the ranks of %s (CC names the compiler): %w", p.name, err)
	}
	return nil
}

// job runs the peer's own launcher.
func (p *peer) job(ranks, cores int) launch.Job {
	binding := p.spread
	if ranks > cores {
		binding = p.oversubscribed
	}
	return launch.Job{Ranks: 1, Env: slices.Clone(p.env), Command: slices.Concat(
		[]string{filepath.Join(p.prefix, "bin", "mpiexec"), "-n", fmt.Sprint(ranks)},
		strings.Fields(p.flags), strings.Fields(binding), []string{p.program},
	)}
}

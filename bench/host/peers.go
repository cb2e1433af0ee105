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
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/bench/internal/contest"
	"github.com/shoal/shoal/internal/tools/launch"
)

const (
	openMPIWithUCX = "openmpi-ucx"
	openMPIWithUCC = "openmpi-ucc"
	openMPIAlone   = "openmpi-sm"
	tunedMPICH     = "mpich"

	// The ranks bind themselves, since mpiexec would also use processors that this program may not.
	openMPIFlags = "--allow-run-as-root --map-by :OVERSUBSCRIBE --bind-to none --mca mpi_yield_when_idle 0"
)

//go:embed mpi/rank.c
var rankSource string

// peer is a library with one tuning.
type peer struct {
	name, prefix string
	packages     []string
	env          []string
	flags        string // of mpiexec
	// leastRanks keeps a tuning out of jobs that are too small for it to differ from the others.
	leastRanks int
	// script is the ranks' Python source, for a peer that is no MPI, and bound pins those ranks to cores.
	script string
	bound  bool

	program, preload string
}

// Without these, malloc returns a peer's temporary buffers to the kernel after every large call.
var keepHeap = []string{"MALLOC_MMAP_MAX_=0", "MALLOC_TRIM_THRESHOLD_=4000000000"}

func knownPeers(s *settings) []peer {
	ucx := peer{
		name: openMPIWithUCX, prefix: s.openMPI, packages: []string{"openmpi=5", "ucx", "ucc"}, env: keepHeap,
		flags: openMPIFlags + " --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any",
	}
	ucc := ucx
	ucc.name, ucc.env = openMPIWithUCC, slices.Concat(keepHeap, []string{"UCC_TLS=ucp,self"})
	ucc.flags += " --mca coll_ucc_enable 1 --mca coll_ucc_priority 100"

	own := ucx
	own.name, own.flags = openMPIAlone, openMPIFlags+" --mca pml ob1 --mca btl self,vader"

	mpich := peer{
		name: tunedMPICH, prefix: s.mpich, packages: []string{"mpich=5"},
		env: slices.Concat(keepHeap, []string{
			"MPIR_CVAR_ALLREDUCE_COMPOSITION=3",
			"MPIR_CVAR_ALLREDUCE_POSIX_INTRA_ALGORITHM=release_gather",
			"MPIR_CVAR_BCAST_POSIX_INTRA_ALGORITHM=release_gather",
			"MPIR_CVAR_REDUCE_POSIX_INTRA_ALGORITHM=release_gather",
			"MPIR_CVAR_REDUCE_INTRANODE_BUFFER_TOTAL_SIZE=524288",
			"MPIR_CVAR_BCAST_INTRANODE_BUFFER_TOTAL_SIZE=524288",
		}),
	}
	if s.tcp {
		return overTCP(s, ucx, ucc, mpich)
	}
	if s.preload {
		return append(untuned(ucx, mpich), ucx, ucc, mpich)
	}
	return slices.Concat([]peer{ucx, ucc, own, mpich}, forcedAlgorithms(ucx), forcedAlgorithms(own))
}

// forcedAlgorithms returns an Open MPI with each of the all-reduce algorithms that can beat its own choice.
func forcedAlgorithms(base peer) (all []peer) {
	for _, algorithm := range []string{"recursive_doubling", "ring", "rabenseifner"} {
		p := base
		p.name, p.leastRanks = base.name+"-"+strings.TrimPrefix(algorithm, "recursive_"), 3
		p.flags += " --mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm " + algorithm
		all = append(all, p)
	}
	return all
}

func installPeers(ctx context.Context, s *settings) (peers []*peer, err error) {
	known := knownPeers(s)
	var names []string
	for _, p := range known {
		names = append(names, p.name)
	}
	if !s.peersNamed {
		s.peers = names
	}
	for _, name := range s.peers {
		i := slices.Index(names, name)
		if i < 0 {
			return nil, fmt.Errorf("unknown peer %q: use any of %s", name, strings.Join(names, ", "))
		}
		p := &known[i]
		if p.prefix, err = contest.Install(ctx, p.prefix, p.launcher(), p.packages...); err != nil {
			return nil, err
		}
		peers = append(peers, p)
	}
	return peers, nil
}

func (p *peer) launcher() string {
	if p.script != "" {
		return "bin/python"
	}
	return "bin/mpiexec"
}

// compile builds the rank's program. It skips mpicc, which in conda-forge's builds wants conda's compiler.
func (p *peer) compile(ctx context.Context, dir string) error {
	p.program = filepath.Join(dir, p.name)
	if p.script != "" {
		return os.WriteFile(p.program, []byte(p.script), 0o600)
	}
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

// job runs an MPI's own launcher.
func (p *peer) job(ranks int, cores []unix.CPUSet) launch.Job {
	launcher := filepath.Join(p.prefix, p.launcher())
	if p.script != "" {
		return launch.Job{Ranks: ranks, Env: slices.Clone(p.env), Command: []string{launcher, p.program}, Bind: p.bound}
	}
	flags := p.flags
	if ranks > threads(cores) {
		flags = strings.Replace(flags, "mpi_yield_when_idle 0", "mpi_yield_when_idle 1", 1)
	}
	return launch.Job{
		Ranks: 1, Env: append(slices.Clone(p.env), "BENCH_CORES="+describeCores(cores)),
		Command: slices.Concat([]string{launcher, "-n", fmt.Sprint(ranks)}, strings.Fields(flags), []string{p.program}),
	}
}

func threads(cores []unix.CPUSet) (total int) {
	for _, core := range cores {
		total += core.Count()
	}
	return total
}

// describeCores lists each core's hardware threads, as in "0,8,;1,9,;".
func describeCores(cores []unix.CPUSet) string {
	var text strings.Builder
	for _, core := range cores {
		for cpu := range 8 * int(unsafe.Sizeof(core)) {
			if core.IsSet(cpu) {
				fmt.Fprintf(&text, "%d,", cpu)
			}
		}
		text.WriteByte(';')
	}
	return text.String()
}

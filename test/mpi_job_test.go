package test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// mpi is an MPI, with libshoal-mpi.so and the scenarios of testdata/mpi built for it.
type mpi struct {
	name, launcher   string
	library, program string
}

func (m *mpi) isOpenMPI() bool { return m.name == "Open MPI" }

func (m *mpi) compiler() string {
	folder, name := filepath.Split(m.launcher)
	return folder + "mpicc" + strings.Replace(filepath.Ext(name), "hydra", "mpich", 1)
}

func absolute(t *testing.T, path string) string {
	t.Helper()
	path, err := filepath.Abs(path)
	must(t, err)
	return path
}

// compile uses the system's compiler, as make mpi does.
func (m *mpi) compile(t *testing.T, arguments ...string) {
	t.Helper()
	lib := filepath.Join(filepath.Dir(m.launcher), "..", "lib")
	cmd := exec.Command(m.compiler(), append(arguments, "-O1", "-Wall", "-Wextra", "-rdynamic", "-pthread", "-ldl", "-lm",
		"-Wl,-rpath,"+lib, "-Wl,--allow-shlib-undefined")...)
	cmd.Env = append(os.Environ(), "MPICH_CC=cc", "OMPI_CC=cc")
	outputOf(t, cmd)
}

// buildMPI builds in the folder, beside a link to the core, which may be a build for the emulator.
func buildMPI(t *testing.T, name, core, folder string) *mpi {
	t.Helper()
	must(t, os.MkdirAll(folder, 0o700))
	m := &mpi{name: name, library: filepath.Join(folder, "libshoal-mpi.so"), program: filepath.Join(folder, "scenarios")}
	if m.isOpenMPI() {
		m.launcher = launcherPath(t, "SHOAL_TEST_OPENMPI", "Open MPI", "mpirun.openmpi", "mpirun")
	} else {
		m.launcher = launcherPath(t, "SHOAL_TEST_HYDRA", "Hydra", "mpiexec.hydra", "mpiexec")
	}
	if _, err := exec.LookPath(m.compiler()); err != nil {
		t.Skip(err)
	}
	must(t, os.Symlink(core, filepath.Join(folder, "libshoal-core.so")))
	outputOf(t, exec.Command("make", "-C", "..", "mpi", "CORE=", "MPICC="+m.compiler(), "MPI_LIBRARY="+m.library))
	sources, err := filepath.Glob("testdata/mpi/*.c")
	must(t, err)
	m.compile(t, append(sources, "-o", m.program)...)
	return m
}

// builtLibrary returns one of make's libraries. SHOAL_BUILD names a finished build, for a machine without Go.
func builtLibrary(t *testing.T, name string) string {
	t.Helper()
	if build := os.Getenv("SHOAL_BUILD"); build != "" {
		return absolute(t, filepath.Join(build, "lib", name))
	}
	outputOf(t, exec.Command("make", "-C", "..", "build/lib/"+name))
	return absolute(t, "../build/lib/"+name)
}

const mpiRanks = 3

// mpiHosts makes the launcher's command for three ranks, less the program.
type mpiHosts func(t *testing.T, m *mpi) *exec.Cmd

func (m *mpi) words(more ...string) []string {
	words := []string{m.launcher, "-n", fmt.Sprint(mpiRanks)}
	if m.isOpenMPI() {
		words = append(words, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1")
	}
	return append(words, more...)
}

func onOneHost(t *testing.T, m *mpi) *exec.Cmd {
	return newSandbox(t, "localhost").command(m.words()...)
}

// remoteShell stands in for ssh. It hands its command to a shell that waits on the other machine.
const remoteShell = `#!/bin/sh
	while [ "$1" != node2 ]; do shift; done
	shift
	echo "$*" >"$0.command"
	cat "$0.done"`

// onTwoHosts puts ranks 0 and 1 on the first.
func onTwoHosts(t *testing.T, m *mpi) *exec.Cmd {
	nodes := newSandboxPair(t)
	for _, node := range nodes {
		// UCX looks there for interfaces that are running, which a new one is not at once.
		outputOf(t, node.command("sh", "-ec",
			"mount -t sysfs sysfs /sys; until grep -q up /sys/class/net/fabric/operstate; do sleep 0.05; done"))
	}
	shell := filepath.Join(t.TempDir(), "ssh")
	must(t, os.WriteFile(shell, []byte(remoteShell), 0o700))
	outputOf(t, exec.Command("mkfifo", shell+".command", shell+".done"))
	// The machines share a kernel, so UCX would try shared memory between them.
	const transports = "UCX_TLS=tcp,self"
	remote := nodes[1].command("env", transports, "sh", "-c", `sh -c "$(cat "$0.command")"; : >"$0.done"`, shell)
	must(t, remote.Start())
	go remote.Wait() //nolint:errcheck // it ends with its sandbox
	words := m.words("-launcher", "ssh", "-launcher-exec", shell, "-hosts", "node1:2,node2:1")
	if m.isOpenMPI() {
		words = m.words("--prtemca", "plm_ssh_agent", shell, "--host", "node1:2,node2:1")
	}
	return nodes[0].command(append([]string{"env", transports}, words...)...)
}

// launch runs the words, which may start with variables, as every rank.
func (m *mpi) launch(t *testing.T, hosts mpiHosts, words ...string) (string, error) {
	t.Helper()
	cmd := hosts(t, m)
	cmd.Args = slices.Concat(cmd.Args,
		[]string{"env", "LD_PRELOAD=" + m.library, "NCCL_DEBUG=INFO", "SHOAL_TIMEOUT=" + processPatience.String()}, words)
	output, err := cmd.CombinedOutput()
	return string(output), err
}

// run wants every rank to succeed, and returns all that they wrote.
func (m *mpi) run(t *testing.T, hosts mpiHosts, words ...string) string {
	t.Helper()
	output, err := m.launch(t, hosts, words...)
	if err != nil || strings.Count(output, " is right\n") != mpiRanks {
		t.Fatalf("%v: %v\n%s", words, err, output)
	}
	return output
}

// wantFromEachRank counts a text in the output.
func wantFromEachRank(t *testing.T, output, text string) {
	t.Helper()
	if strings.Count(output, text) != mpiRanks {
		t.Errorf("want %q %d times:\n%s", text, mpiRanks, output)
	}
}

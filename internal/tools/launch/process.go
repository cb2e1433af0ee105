package launch

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
	"golang.org/x/term"
)

// Failure reports a rank that did not end with status 0.
type Failure struct {
	Rank   int
	Status int // as a shell gives it: 128 plus the signal, 127 for no such command
	reason string
}

func (f *Failure) Error() string { return fmt.Sprintf("rank %d %s", f.Rank, f.reason) }

// process is one rank, which leads a process group.
type process struct {
	rank   int
	cmd    *exec.Cmd
	tether []int
}

func start(job Job, rank int, env []string, output *output) (*process, error) {
	cmd := exec.Command(job.Command[0], job.Command[1:]...)
	if cmd.Env = env; !job.Bare {
		cmd.Env = append(slices.Clip(env), fmt.Sprint("RANK=", rank), fmt.Sprint("LOCAL_RANK=", rank))
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	if rank == 0 && job.Stdin != nil {
		cmd.Stdin = job.Stdin
		if term.IsTerminal(int(job.Stdin.Fd())) {
			// A background group is stopped when it reads its terminal; another session is not.
			cmd.SysProcAttr.Setpgid, cmd.SysProcAttr.Setsid = false, true
		}
	}
	started, err := output.connect(cmd, rank)
	defer started()
	if err != nil {
		return nil, fmt.Errorf("rank %d: %w", rank, err)
	}
	if err := cmd.Start(); err != nil {
		return nil, notStarted(rank, err)
	}
	return &process{rank, cmd, tether(cmd.Process.Pid)}, nil
}

func notStarted(rank int, err error) *Failure {
	status := 126
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, syscall.ENOENT) {
		status = 127
	}
	return &Failure{rank, status, fmt.Sprint("did not start: ", err)}
}

// Become replaces this process with a Bare job's command, which so keeps the terminal and the pid.
func Become(job Job) error {
	cmd := exec.Command(job.Command[0], job.Command[1:]...)
	if cmd.Env = append(os.Environ(), job.Env...); cmd.Err != nil {
		return notStarted(0, cmd.Err)
	}
	return notStarted(0, &os.PathError{Op: "exec", Path: cmd.Path, Err: syscall.Exec(cmd.Path, cmd.Args, cmd.Environ())})
}

// tether has the kernel kill a process group when the launcher dies, however it dies; the
// parent-death signal reaches only the leader. Each socket of a pair is set to raise SIGKILL in the
// group on any event, and the only event there can be is that the other one closes.
func tether(group int) []int {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	for _, socket := range pair {
		for _, setting := range [][2]int{
			{unix.F_SETOWN, -group}, {unix.F_SETSIG, int(unix.SIGKILL)}, {unix.F_SETFL, unix.O_ASYNC},
		} {
			if _, err := unix.FcntlInt(uintptr(socket), setting[0], setting[1]); err != nil {
				break // sandboxes that refuse this still have the parent-death signal
			}
		}
	}
	return pair[:]
}

func (p *process) wait() error {
	err := p.cmd.Wait()
	exit, ok := errors.AsType[*exec.ExitError](err)
	if !ok {
		return err
	}
	if status := exit.Sys().(syscall.WaitStatus); status.Signaled() {
		return &Failure{p.rank, 128 + int(status.Signal()), "was killed by " + unix.SignalName(status.Signal())}
	}
	return &Failure{p.rank, exit.ExitCode(), fmt.Sprint("exited with status ", exit.ExitCode())}
}

func (p *process) signal(sig syscall.Signal) {
	_ = syscall.Kill(-p.cmd.Process.Pid, sig) // the group may be gone already
}

// release kills whatever the rank left behind in its group.
func (p *process) release() {
	p.signal(syscall.SIGKILL)
	for _, socket := range p.tether {
		_ = unix.Close(socket)
	}
}

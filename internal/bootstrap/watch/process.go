package watch

import (
	"bytes"
	"errors"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Process identifies a process on this machine, even after its number has been reused. It is watched through
// /proc, which unlike pidfd exists in every sandbox.
type Process struct {
	PID       int
	Started   string // in the kernel's ticks
	Namespace string // of its PID
}

// Self returns the calling process.
func Self() Process {
	namespace, _ := os.Readlink("/proc/self/ns/pid")
	status, _ := readStatus("self")
	return Process{os.Getpid(), status.started, namespace}
}

// visible reports whether ended will tell the truth when the observer calls it.
func (p *Process) visible(observer Process) bool {
	if p.PID == 0 {
		return false
	}
	if status, ok := readStatus(strconv.Itoa(p.PID)); ok {
		return status.started == p.Started
	}
	return p.Namespace != "" && p.Namespace == observer.Namespace
}

func (p *Process) ended() bool {
	status, ok := readStatus(strconv.Itoa(p.PID))
	if !ok {
		return errors.Is(unix.Kill(p.PID, 0), unix.ESRCH)
	}
	return status.dying || status.started != p.Started
}

type status struct {
	started string
	dying   bool
}

func readStatus(pid string) (status, bool) {
	line, err := os.ReadFile("/proc/" + pid + "/stat")
	if err != nil {
		return status{}, false
	}
	return parseStatus(line)
}

func parseStatus(line []byte) (status, bool) {
	// Fields of proc_pid_stat(5), counted from the end of the command's name, which may contain anything.
	const state, flags, threads, started = 0, 6, 17, 19
	// The kernel's PF_SIGNALED shows a fatal signal at once; freeing a large process can take seconds.
	const killed = 0x400
	fields := strings.Fields(string(line[bytes.LastIndexByte(line, ')')+1:]))
	if len(fields) <= started {
		return status{}, false
	}
	bits, _ := strconv.ParseUint(fields[flags], 10, 64)
	threadCount, _ := strconv.Atoi(fields[threads])
	// A process whose first thread has returned looks like a zombie, while the others run on.
	zombie := fields[state] == "Z" && threadCount <= 1
	return status{fields[started], zombie || bits&killed != 0}, true
}

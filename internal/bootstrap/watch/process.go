package watch

import (
	"bytes"
	"context"
	"errors"
	"os"
	"strconv"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/pulse"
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
	status, _ := newStatusFile("self").read()
	return Process{os.Getpid(), string(status.started), namespace}
}

// visible reports whether ended will tell the truth when the observer calls it.
func (p *Process) visible(observer Process) bool {
	if p.PID == 0 {
		return false
	}
	if status, ok := p.follow().read(); ok {
		return string(status.started) == p.Started
	}
	return p.Namespace != "" && p.Namespace == observer.Namespace
}

// followed is a process that is looked at again and again, which allocates nothing.
type followed struct {
	*Process
	*statusFile
}

func (p *Process) follow() *followed { return &followed{p, newStatusFile(strconv.Itoa(p.PID))} }

func (f *followed) ended() bool {
	status, ok := f.read()
	if !ok {
		return errors.Is(unix.Kill(f.PID, 0), unix.ESRCH)
	}
	return status.dying || string(status.started) != f.Started
}

// processInterval is how often neighbouring processes on this machine are looked at.
const processInterval = 200 * time.Millisecond

// vigils has one entry for each process that any group watches.
var vigils = struct {
	sync.Mutex
	of    map[Process]*vigil
	looks pulse.Set
}{of: map[Process]*vigil{}}

type vigil struct {
	users int
	ended chan struct{}
	stop  func()
}

// awaitEnd reports false if the context ended first.
func (p *Process) awaitEnd(ctx context.Context) bool {
	vigils.Lock()
	v := vigils.of[*p]
	if v == nil {
		v = &vigil{ended: make(chan struct{})}
		followed, over := p.follow(), false
		v.stop, vigils.of[*p] = vigils.looks.Every(processInterval, func() {
			if !over && followed.ended() {
				over = true
				close(v.ended)
			}
		}), v
	}
	v.users++
	vigils.Unlock()
	defer func() {
		vigils.Lock()
		defer vigils.Unlock()
		if v.users--; v.users == 0 {
			delete(vigils.of, *p)
			v.stop()
		}
	}()
	select {
	case <-v.ended:
		return true
	case <-ctx.Done():
		return false
	}
}

type status struct {
	started []byte // valid until the next read
	dying   bool
}

// statusFile is opened for each read, to hold no descriptor in between.
type statusFile struct {
	path []byte // ends in a zero
	line [1024]byte
}

func newStatusFile(pid string) *statusFile {
	return &statusFile{path: []byte("/proc/" + pid + "/stat\x00")}
}

func (f *statusFile) read() (status, bool) {
	// unix.Open would copy the path. An absolute one needs no directory.
	fd, _, errno := unix.Syscall(unix.SYS_OPENAT, 0, uintptr(unsafe.Pointer(&f.path[0])), unix.O_RDONLY|unix.O_CLOEXEC)
	if errno != 0 {
		return status{}, false
	}
	n, err := unix.Read(int(fd), f.line[:])
	_ = unix.Close(int(fd))
	if err != nil {
		return status{}, false
	}
	return parseStatus(f.line[:n])
}

func parseStatus(line []byte) (status, bool) {
	// Fields of proc_pid_stat(5), counted from the end of the command's name, which may contain anything.
	const state, flags, threads, started = 0, 6, 17, 19
	// The kernel's PF_SIGNALED shows a fatal signal at once; freeing a large process can take seconds.
	const killed = 0x400
	var fields [started + 1][]byte
	rest := bytes.TrimSpace(line[bytes.LastIndexByte(line, ')')+1:])
	for i := range fields {
		fields[i], rest, _ = bytes.Cut(rest, []byte(" "))
	}
	if len(fields[started]) == 0 {
		return status{}, false
	}
	bits, _ := strconv.ParseUint(string(fields[flags]), 10, 64)
	threadCount, _ := strconv.Atoi(string(fields[threads]))
	// A process whose first thread has returned looks like a zombie, while the others run on.
	zombie := string(fields[state]) == "Z" && threadCount <= 1
	return status{fields[started], zombie || bits&killed != 0}, true
}

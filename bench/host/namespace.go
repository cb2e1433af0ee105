package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/bench/internal/contest"
)

// isolatedVariable marks the copy of the referee that runs inside the namespace.
const isolatedVariable = "BENCH_ISOLATED"

func isolated() bool { return os.Getenv(isolatedVariable) != "" }

// rerunIsolated runs this program again in a new network namespace, if it may make one. There UCX
// finds no other interface to poll.
func rerunIsolated(ctx context.Context) (started bool, err error) {
	self, err := contest.Self()
	if err != nil {
		return false, err
	}
	runtime.LockOSThread() // for the parent-death signal
	defer runtime.UnlockOSThread()
	for _, attributes := range []*syscall.SysProcAttr{
		{Cloneflags: syscall.CLONE_NEWNET},
		{
			Cloneflags:  syscall.CLONE_NEWNET | syscall.CLONE_NEWUSER,
			UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
			GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
		},
	} {
		attributes.Pdeathsig = syscall.SIGTERM
		cmd := exec.CommandContext(ctx, self[0], self[1:]...)
		cmd.Env, cmd.SysProcAttr = append(os.Environ(), isolatedVariable+"=1"), attributes
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
		if err = cmd.Start(); err != nil {
			continue
		}
		if err = cmd.Wait(); cmd.ProcessState.ExitCode() == 1 {
			err = contest.ErrReported
		}
		return true, err
	}
	return false, err
}

func raiseLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP | unix.IFF_LOOPBACK | unix.IFF_RUNNING)
	if err := unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request); err != nil {
		return fmt.Errorf("bring up the namespace's loopback interface: %w: try --isolate=false", err)
	}
	return nil
}

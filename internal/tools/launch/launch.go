// Package launch runs the ranks of a job as processes of this host, and sees that none outlives it.
package launch

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"syscall"
	"time"
)

// DefaultGrace is long enough for a rank to notice that a peer is gone and to say so.
const DefaultGrace = 2 * time.Second

// Job describes the processes to start.
type Job struct {
	Ranks   int
	Command []string
	Env     []string // NAME=VALUE, on top of the launcher's own
	Bind    bool     // pin the ranks to cores, in turn
	Prefix  bool     // start each line of output with its rank
	Bare    bool     // set no RANK and its like: the command is a launcher, or needs none
	// Grace is how long the other ranks may run on after a failure, and again after SIGTERM.
	Grace time.Duration

	Stdin          *os.File // read by rank 0; nil for none
	Stdout, Stderr io.Writer
	Signals        <-chan os.Signal // passed on to every rank
}

// Run starts the job and returns once all its processes are gone. If a rank fails, the error is the
// first *Failure. Cancelling ctx ends the ranks.
func Run(ctx context.Context, job Job) error {
	if job.Ranks < 1 {
		return fmt.Errorf("a job needs at least 1 rank, not %d", job.Ranks)
	}
	if len(job.Command) == 0 {
		return errors.New("a job needs a command")
	}
	env, err := job.environment()
	if err != nil {
		return err
	}

	// The kernel ties a child's parent-death signal to the thread that started it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	output := &output{job: job}
	var ranks []*process
	exits := make(chan error, job.Ranks)
	err = onCores(job, func(rank int) error {
		p, err := start(job, rank, env, output)
		if err != nil {
			return err
		}
		ranks = append(ranks, p)
		go func() { exits <- p.wait() }()
		return nil
	})
	if err != nil {
		signalAll(ranks, syscall.SIGKILL)
	}
	failure := supervise(ctx, job, ranks, exits)
	output.awaitEnd(job.Grace)
	for _, p := range ranks {
		p.release()
	}
	output.close()
	if err != nil {
		return err
	}
	return failure
}

// environment returns the variables that all ranks share.
func (job Job) environment() ([]string, error) {
	if job.Bare {
		return append(os.Environ(), job.Env...), nil
	}
	listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return nil, fmt.Errorf("find a free port on the loopback interface: %w", err)
	}
	defer listener.Close()
	var name [16]byte
	rand.Read(name[:])
	return append(append(os.Environ(), job.Env...),
		fmt.Sprint("WORLD_SIZE=", job.Ranks),
		fmt.Sprint("LOCAL_WORLD_SIZE=", job.Ranks),
		"MASTER_ADDR=127.0.0.1",
		fmt.Sprint("MASTER_PORT=", listener.Addr().(*net.TCPAddr).Port),
		fmt.Sprintf("SHOAL_JOB=%x", name),
	), nil
}

// supervise waits for every rank and returns the first reason to end the job.
func supervise(ctx context.Context, job Job, ranks []*process, exits <-chan error) error {
	var (
		first       error
		escalate    <-chan time.Time
		next        = syscall.SIGTERM
		cancelled   = ctx.Done()
		interrupted bool
	)
	for running := len(ranks); running > 0; {
		select {
		case err := <-exits:
			running--
			if err != nil && first == nil {
				first, escalate = err, time.After(job.Grace)
			}
		case <-cancelled:
			cancelled = nil
			if first == nil {
				first, escalate = context.Cause(ctx), time.After(0)
			}
		case <-escalate:
			signalAll(ranks, next)
			next, escalate = syscall.SIGKILL, time.After(job.Grace)
		case received := <-job.Signals:
			sig := received.(syscall.Signal)
			if sig == syscall.SIGINT && interrupted {
				sig = syscall.SIGKILL
			}
			interrupted = interrupted || sig == syscall.SIGINT
			forward(ranks, sig)
		}
	}
	return first
}

package launch

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// output merges what the ranks print, a whole line at a time.
type output struct {
	job     Job
	writing sync.Mutex // one for both streams, which often lead to the same place
	copiers sync.WaitGroup
	pipes   []*os.File
}

// connect sets a command's output. Call started once the command holds its own ends of the pipes.
func (o *output) connect(cmd *exec.Cmd, rank int) (started func(), err error) {
	var ends []*os.File
	started = func() {
		for _, end := range ends {
			end.Close()
		}
	}
	prefix := ""
	if o.job.Prefix {
		prefix = fmt.Sprintf("[%*d] ", len(fmt.Sprint(o.job.Ranks-1)), rank)
	}
	for stream, to := range map[*io.Writer]io.Writer{&cmd.Stdout: o.job.Stdout, &cmd.Stderr: o.job.Stderr} {
		if _, isFile := to.(*os.File); to == nil || isFile && !o.job.Prefix {
			*stream = to
			continue
		}
		from, end, err := os.Pipe()
		if err != nil {
			return started, err
		}
		*stream, ends, o.pipes = end, append(ends, end), append(o.pipes, from)
		o.copiers.Go(func() { o.copyLines(to, &drainingReader{pipe: from}, prefix) })
	}
	return started, nil
}

func (o *output) copyLines(to io.Writer, from io.Reader, prefix string) {
	lines := bufio.NewReaderSize(from, 64<<10)
	for {
		line, err := lines.ReadString('\n')
		if line == "" {
			return
		}
		if err != nil {
			line += "\n"
		}
		o.writing.Lock()
		_, _ = io.WriteString(to, prefix+line) // keep reading, or the rank would block
		o.writing.Unlock()
	}
}

// awaitEnd gives the ranks' own children, such as a tee, a while to finish printing.
func (o *output) awaitEnd(patience time.Duration) {
	ended := make(chan struct{})
	go func() {
		o.copiers.Wait()
		close(ended)
	}()
	select {
	case <-ended:
	case <-time.After(patience):
	}
}

// close copies what has been printed so far, without waiting for a daemon that inherited a pipe.
func (o *output) close() {
	for _, pipe := range o.pipes {
		_ = pipe.SetReadDeadline(time.Now())
	}
	o.copiers.Wait()
	for _, pipe := range o.pipes {
		pipe.Close()
	}
}

// drainingReader reads a pipe, and ends with the bytes that it holds when its deadline passes.
type drainingReader struct {
	pipe *os.File
	rest io.Reader
}

func (r *drainingReader) Read(p []byte) (int, error) {
	if r.rest == nil {
		n, err := r.pipe.Read(p)
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return n, err
		}
		held, _ := unix.IoctlGetUint32(int(r.pipe.Fd()), unix.TIOCINQ)
		_ = r.pipe.SetReadDeadline(time.Time{})
		r.rest = io.LimitReader(r.pipe, int64(held))
	}
	return r.rest.Read(p)
}

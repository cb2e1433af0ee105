package test

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

// The test binary runs itself to play a role in a process of its own. A test and its processes talk in
// JSON values: the test with tell and hear, the role with listen and say.
//
//	var greeter = defineRole("greeter", func() error { say(os.Getenv("RANK")); return nil })
//
//	for _, p := range greeter.startJob(t, 2) {
//		t.Log(hear[string](p))
//		p.finish()
//	}
type role string

const (
	roleVariable = "SHOAL_TEST_ROLE"
	// processPatience is how long a process may take to answer before it counts as hung.
	processPatience = 60 * time.Second
)

var roles = map[role]func() error{}

// defineRole is for package-level variables.
func defineRole(name role, play func() error) role {
	roles[name] = play
	return name
}

func playRole(name string) int {
	if err := roles[role(name)](); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return 0
}

var fromTest = json.NewDecoder(os.Stdin)

// listen returns the next value that the test tells this process, or false once there are no more.
func listen[T any]() (value T, ok bool) {
	err := fromTest.Decode(&value)
	return value, err == nil
}

// say sends a value to the test.
func say(value any) {
	if err := json.NewEncoder(os.Stdout).Encode(value); err != nil {
		panic(err)
	}
}

// process is a role being played. It is killed when the test ends.
type process struct {
	t      testing.TB
	cmd    *exec.Cmd
	input  io.WriteCloser
	said   chan json.RawMessage
	ended  chan struct{}
	stderr lockedBuffer
}

type lockedBuffer struct {
	mu     sync.Mutex
	buffer bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.Write(p)
}

func (b *lockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.String()
}

// start runs the role in one process. The prefix is a command that executes its arguments in its own
// place, such as nsenter.
func (r role) start(t testing.TB, prefix []string, env ...string) *process {
	t.Helper()
	self, err := os.Executable()
	must(t, err)
	return r.startCommand(t, append(slices.Clone(prefix), self), env...)
}

func (r role) startCommand(t testing.TB, words []string, env ...string) *process {
	t.Helper()
	p := &process{t: t, cmd: exec.Command(words[0], words[1:]...), said: make(chan json.RawMessage, 1024), ended: make(chan struct{})}
	p.cmd.Env = slices.Concat(os.Environ(),
		[]string{roleVariable + "=" + string(r), "GORACE=atexit_sleep_ms=0 halt_on_error=1", "SHOAL_SOCKET_IFNAME==lo"}, env)
	p.cmd.Stderr = &p.stderr
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	output, err := p.cmd.StdoutPipe()
	must(t, err)
	p.input, err = p.cmd.StdinPipe()
	must(t, err)

	started := make(chan error)
	go p.run(output, started)
	must(t, <-started)
	t.Cleanup(func() {
		p.kill()
		if text := p.stderr.String(); strings.Contains(text, "DATA RACE") || t.Failed() && text != "" {
			t.Errorf("process %d wrote:\n%s", p.pid(), text)
		}
	})
	return p
}

func (p *process) run(output io.Reader, started chan<- error) {
	runtime.LockOSThread() // Pdeathsig follows the thread that started the process
	defer runtime.UnlockOSThread()
	err := p.cmd.Start()
	if started <- err; err != nil {
		return
	}
	for values := json.NewDecoder(output); ; {
		var value json.RawMessage
		if values.Decode(&value) != nil {
			break
		}
		p.said <- value
	}
	close(p.said)
	_ = p.cmd.Wait() // finish reads the status
	close(p.ended)
}

// startJob starts ranks that shoal.Init brings together, as under shoal run.
func (r role) startJob(t testing.TB, size int, env ...string) []*process {
	t.Helper()
	job := make([]*process, size)
	for rank, place := range jobEnvironments(size) {
		job[rank] = r.start(t, nil, append(place, env...)...)
	}
	return job
}

// jobEnvironments returns the variables of each rank of a new job on this machine.
func jobEnvironments(size int) [][]string {
	name, environments := rand.Text(), make([][]string, size)
	for rank := range environments {
		environments[rank] = []string{
			"SHOAL_JOB=" + name, "MASTER_ADDR=127.0.0.1", "MASTER_PORT=29500", fmt.Sprint("RANK=", rank),
			fmt.Sprint("LOCAL_RANK=", rank), fmt.Sprint("WORLD_SIZE=", size), fmt.Sprint("LOCAL_WORLD_SIZE=", size),
		}
	}
	return environments
}

func (p *process) pid() int { return p.cmd.Process.Pid }

func (p *process) tell(value any) {
	p.t.Helper()
	must(p.t, json.NewEncoder(p.input).Encode(value))
}

// hear returns the next value that the process says.
func hear[T any](p *process) (value T) {
	p.t.Helper()
	select {
	case encoded, ok := <-p.said:
		if !ok {
			p.t.Fatalf("process %d ended without an answer", p.pid())
		}
		must(p.t, json.Unmarshal(encoded, &value))
	case <-time.After(processPatience):
		p.signal(syscall.SIGQUIT) // for its stacks
		time.Sleep(time.Second)
		p.t.Fatalf("process %d hangs", p.pid())
	}
	return value
}

func (p *process) signal(s syscall.Signal) {
	p.t.Helper()
	must(p.t, p.cmd.Process.Signal(s))
}

// kill returns once the process is gone.
func (p *process) kill() {
	_ = p.cmd.Process.Kill() // it may have ended already
	<-p.ended
}

// finish ends the process's input, and wants its role to succeed.
func (p *process) finish() {
	p.t.Helper()
	p.finishWithin(processPatience)
}

func (p *process) finishWithin(patience time.Duration) {
	p.t.Helper()
	_ = p.input.Close() // as above
	select {
	case <-p.ended:
	case <-time.After(patience):
		p.t.Fatalf("process %d does not end", p.pid())
	}
	if !p.cmd.ProcessState.Success() {
		p.t.Fatalf("process %d: %v", p.pid(), p.cmd.ProcessState)
	}
}

package bootstrap

import (
	"bufio"
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/config"
)

// The test binary runs itself as a rank, with one of the roles below in this variable.
const roleVariable = "SHOAL_TEST_ROLE"

func playRole(role string) int {
	cfg, err := config.Load()
	if err == nil {
		err = map[string]func(*config.Config) error{"report": report, "obey": obey}[role](cfg)
	}
	if err != nil {
		fmt.Println("error:", strings.ReplaceAll(err.Error(), "\n", "; "))
		return 1
	}
	return 0
}

// report joins twice and prints what it found, for launchers that start the ranks themselves.
func report(cfg *config.Config) error {
	var line string
	for range 2 {
		g, err := FromLauncher(context.Background(), cfg)
		if err != nil {
			return err
		}
		line = fmt.Sprintf("rank %d of %d on %d hosts", g.Rank(), g.Size(), hostCount(g))
		if err := errors.Join(gatherRanks(context.Background(), g), g.Close(nil)); err != nil {
			return err
		}
	}
	fmt.Println(line)
	return nil
}

func hostCount(g *Group) int {
	return 1 + slices.MaxFunc(g.Peers(), func(a, b Peer) int { return a.Host - b.Host }).Host
}

// obey joins, prints departures, and does what it reads, a line at a time.
func obey(cfg *config.Config) error {
	ctx := context.Background()
	var g *Group
	var err error
	for commands := bufio.NewScanner(os.Stdin); err == nil && commands.Scan(); {
		switch command, argument, _ := strings.Cut(commands.Text(), " "); command {
		case "id":
			var id ID
			id, err = NewID(cfg)
			fmt.Printf("%x\n", id)
		case "join":
			if g, err = joinAsTold(ctx, cfg, argument); err == nil {
				fmt.Printf("joined %d hosts\n", hostCount(g))
				go printDepartures(g)
			}
		case "crowd":
			if err = joinAsCrowd(ctx, cfg, argument); err == nil {
				fmt.Println("done")
			}
		case "fail": // gives up joining, and lives on
			brief, cancel := context.WithTimeout(ctx, 300*time.Millisecond)
			_, failure := joinAsTold(brief, cfg, argument)
			cancel()
			fmt.Println(failure)
		case "gather":
			if err = gatherRanks(ctx, g); err == nil {
				fmt.Println("gathered")
			}
		case "squat": // stands for a PyTorch store on MASTER_PORT
			var listener net.Listener
			if listener, err = net.Listen("tcp", ":"+os.Getenv("MASTER_PORT")); err == nil {
				defer func() { _ = listener.Close() }()
				fmt.Println("listening")
			}
		case "fork":
			fmt.Println(forkSleeper())
		case "close":
			return g.Close(nil)
		}
	}
	return err
}

func joinAsTold(ctx context.Context, cfg *config.Config, hexID string) (*Group, error) {
	id, _ := hex.DecodeString(hexID)
	if len(id) == 0 {
		return FromLauncher(ctx, cfg)
	}
	rank, _ := strconv.Atoi(os.Getenv("RANK"))
	size, _ := strconv.Atoi(os.Getenv("WORLD_SIZE"))
	return Join(ctx, cfg, ID(id), rank, size)
}

func printDepartures(g *Group) {
	for d := range g.Departures() {
		switch {
		case d.Closed:
			fmt.Println(d.Rank, "closed")
		case d.Silent:
			fmt.Println(d.Rank, "silent")
		default:
			fmt.Println(d.Rank, "died")
		}
	}
}

// forkSleeper makes a child that has a copy of every descriptor, as a data loader's worker does.
// The child ends with the test, which closes its standard input.
//
//go:norace
func forkSleeper() uintptr {
	input := []unix.PollFd{{Fd: 0}}
	pid, _, _ := syscall.RawSyscall6(unix.SYS_CLONE, uintptr(unix.SIGCHLD), 0, 0, 0, 0, 0)
	if pid == 0 {
		_, _, _ = syscall.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&input[0])), 1, 0, 0, 0, 0)
		_, _, _ = syscall.RawSyscall(unix.SYS_EXIT_GROUP, 0, 0, 0)
	}
	return pid
}

// rankCommand inherits no launcher's variables, and has the test's folder as its home.
// The prefix is a launcher, or enters a namespace.
func rankCommand(t *testing.T, role string, prefix []string, env ...string) *exec.Cmd {
	self, err := os.Executable()
	check(t, err)
	words := append(slices.Clone(prefix), self)
	cmd := exec.CommandContext(within(t, 2*waitLimit), words[0], words[1:]...)
	cmd.Env = append([]string{
		roleVariable + "=" + role, "PATH=" + os.Getenv("PATH"), "HOME=" + filepath.Dir(t.TempDir()),
		"SHOAL_TIMEOUT=" + waitLimit.String(), "GORACE=atexit_sleep_ms=0",
	}, env...)
	cmd.WaitDelay = time.Second
	return cmd
}

type rankProcess struct {
	t     *testing.T
	rank  int
	cmd   *exec.Cmd
	input io.Writer
	lines chan string // of standard output and standard error
}

func startRank(t *testing.T, rank, size int, prefix []string, env ...string) *rankProcess {
	cmd := rankCommand(t, "obey", prefix, append(env, fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", size))...)
	input, err := cmd.StdinPipe()
	check(t, err)
	output, err := cmd.StdoutPipe()
	cmd.Stderr = cmd.Stdout
	check(t, err, cmd.Start())
	p := &rankProcess{t, rank, cmd, input, make(chan string, 1000)}
	var reading sync.WaitGroup
	reading.Go(func() {
		for lines := bufio.NewScanner(output); lines.Scan(); {
			p.lines <- lines.Text()
		}
	})
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		reading.Wait()
	})
	return p
}

func (p *rankProcess) tell(command string) {
	_, err := fmt.Fprintln(p.input, command)
	check(p.t, err)
}

func (p *rankProcess) signal(s syscall.Signal) { check(p.t, p.cmd.Process.Signal(s)) }

type rankProcesses []*rankProcess

// startJob starts ranks as shoal run does, and lets them join.
func startJob(t *testing.T, size int, env ...string) rankProcesses {
	env = append(env, "SHOAL_JOB="+rand.Text(), fmt.Sprint("LOCAL_WORLD_SIZE=", size),
		"MASTER_ADDR=127.0.0.1", "MASTER_PORT=29500", "SHOAL_SOCKET_IFNAME==lo")
	var job rankProcesses
	for rank := range size {
		job = append(job, startRank(t, rank, size, nil, env...))
	}
	job.tell("join")
	return job
}

func (job rankProcesses) tell(command string) {
	for _, p := range job {
		p.tell(command)
	}
}

// expect wants these lines next from every rank, in any order.
func (job rankProcesses) expect(lines ...string) {
	t := job[0].t
	t.Helper()
	slices.Sort(lines)
	for _, p := range job {
		var got []string
		for range lines {
			got = append(got, receive(t, p.lines))
		}
		if slices.Sort(got); !slices.Equal(got, lines) {
			t.Fatalf("rank %d said %q, want %q", p.rank, got, lines)
		}
	}
}

// expectPromptly is expect, within the second that is promised for a rank that has ended.
func (job rankProcesses) expectPromptly(lines ...string) {
	t, start := job[0].t, time.Now()
	t.Helper()
	job.expect(lines...)
	if took := time.Since(start); took > time.Second && !raceDetector {
		t.Errorf("%q took %v", lines, took)
	} else {
		t.Logf("%q took %v", lines, took)
	}
}

func (job rankProcesses) expectNothing(d time.Duration) {
	t := job[0].t
	t.Helper()
	time.Sleep(d)
	for _, p := range job {
		if len(p.lines) > 0 {
			t.Fatalf("rank %d said %q", p.rank, <-p.lines)
		}
	}
}

func (job rankProcesses) without(ranks ...int) rankProcesses {
	return slices.DeleteFunc(slices.Clone(job), func(p *rankProcess) bool { return slices.Contains(ranks, p.rank) })
}

package contest

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/shoal/shoal/internal/tools/launch"
)

// refereeVariable holds the path of the socket on which a rank says its number and then takes
// requests. Messages are structs in the machine's byte order, so that ranks may be written in C.
const refereeVariable = "BENCH_REFEREE"

// leaveTime is how long ranks get to end by themselves once their sockets are closed.
const leaveTime = 10 * time.Second

// Team is a running job whose ranks sleep until they get a request.
type Team struct {
	name  string
	ranks []net.Conn
	dir   string

	running context.Context // ends with the job or the caller's context, and says why
	cancel  context.CancelCauseFunc
	ended   chan struct{}
}

// Self returns the command line of this program, for a job of its own ranks.
func Self() ([]string, error) {
	path, err := os.Executable()
	return append([]string{path}, os.Args[1:]...), err
}

// Start runs the job and waits until that many ranks have reported. Cancelling ctx ends them.
func Start(ctx context.Context, name string, ranks int, job launch.Job) (*Team, error) {
	dir, err := os.MkdirTemp("", "shoal-bench")
	if err != nil {
		return nil, err
	}
	path := filepath.Join(dir, "referee")
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, errors.Join(err, os.Remove(dir))
	}
	defer listener.Close()

	team := &Team{name: name, ranks: make([]net.Conn, ranks), dir: dir, ended: make(chan struct{})}
	team.running, team.cancel = context.WithCancelCause(ctx)
	job.Env = append(job.Env, refereeVariable+"="+path)
	job.Stdout, job.Stderr, job.Grace = os.Stderr, os.Stderr, launch.DefaultGrace
	go func() {
		team.cancel(cmp.Or(launch.Run(team.running, job), errors.New("the ranks ended early")))
		close(team.ended)
	}()
	context.AfterFunc(team.running, func() { listener.Close() })
	for range ranks {
		if err := team.admit(listener); err != nil {
			err = team.explain(err)
			team.Close()
			return nil, err
		}
	}
	return team, nil
}

func (t *Team) admit(listener net.Listener) error {
	conn, err := listener.Accept()
	if err != nil {
		return err
	}
	context.AfterFunc(t.running, func() { conn.Close() })
	var rank uint64
	if err := binary.Read(conn, binary.NativeEndian, &rank); err != nil {
		return err
	}
	if rank >= uint64(len(t.ranks)) || t.ranks[rank] != nil {
		return fmt.Errorf("rank %d is not expected: the processes did not form one job", rank)
	}
	t.ranks[rank] = conn
	return nil
}

// explain prefers the reason that the job ended to the broken socket that follows from it.
func (t *Team) explain(err error) error {
	select {
	case <-t.running.Done():
		err = context.Cause(t.running)
	case <-time.After(3 * launch.DefaultGrace):
	}
	return fmt.Errorf("%s: %w", t.name, err)
}

// Close dismisses the ranks and waits until they are gone.
func (t *Team) Close() {
	for _, conn := range t.ranks {
		if conn != nil {
			conn.Close()
		}
	}
	impatience := time.AfterFunc(leaveTime, func() { t.cancel(nil) })
	defer impatience.Stop()
	<-t.ended
	_ = os.RemoveAll(t.dir)
}

// Ask sends each rank its messages, and returns a reply from each.
func Ask[Reply any](t *Team, messages func(rank int) []any) ([]Reply, error) {
	for rank, conn := range t.ranks {
		for _, message := range messages(rank) {
			if err := binary.Write(conn, binary.NativeEndian, message); err != nil {
				return nil, t.explain(err)
			}
		}
	}
	replies := make([]Reply, len(t.ranks))
	for rank, conn := range t.ranks {
		if err := binary.Read(conn, binary.NativeEndian, &replies[rank]); err != nil {
			return nil, t.explain(err)
		}
	}
	return replies, nil
}

// Same is the messages of a request that is alike for all ranks.
func Same(request any) func(int) []any { return func(int) []any { return []any{request} } }

// Serve answers the referee's requests until it hangs up.
func Serve[Request, Reply any](rank int, answer func(Request) (Reply, error)) error {
	conn, err := net.Dial("unix", os.Getenv(refereeVariable))
	if err != nil {
		return err
	}
	defer conn.Close()
	var message any = uint64(rank)
	for {
		if err := binary.Write(conn, binary.NativeEndian, message); err != nil {
			return err
		}
		var request Request
		if err := binary.Read(conn, binary.NativeEndian, &request); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if message, err = answer(request); err != nil {
			return err
		}
	}
}

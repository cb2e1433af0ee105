package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/bootstrap/socket"
)

const sharedFileName = "shoal-shared"

// ShareFile gives every rank of a Host its own descriptor of one file. They all call it: the lowest with the
// file, which stays the caller's to close, and the others with nil. If the lowest passes nil, all get an error.
func (g *Group) ShareFile(ctx context.Context, f *os.File) (*os.File, error) {
	var ranks []int
	for rank, peer := range g.peers {
		if peer.Host == g.peers[g.rank].Host {
			ranks = append(ranks, rank)
		}
	}
	tag := g.count("file")
	switch {
	case g.open.Err() != nil:
		return nil, ErrClosed
	case ranks[0] != g.rank:
		return g.receiveFile(ctx, ranks[0], tag)
	}

	own, err := duplicate(f)
	if err != nil {
		return nil, errors.Join(err, g.sendRights(ctx, ranks[1:], tag, nil))
	}
	if err := g.sendRights(ctx, ranks[1:], tag, unix.UnixRights(own)); err != nil {
		_ = unix.Close(own)
		return nil, err
	}
	return os.NewFile(uintptr(own), sharedFileName), nil
}

func duplicate(f *os.File) (copied int, err error) {
	if f == nil {
		return 0, errors.New("the lowest rank of a host must pass the file to share")
	}
	err = socket.Control(f, func(fd int) (err error) {
		copied, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		return err
	})
	return copied, socket.Explain(err)
}

// sendRights serves each rank as it comes, so that one that is late delays no other.
func (g *Group) sendRights(ctx context.Context, ranks []int, tag uint64, rights []byte) error {
	errs := make([]error, len(ranks))
	var sends sync.WaitGroup
	for i, rank := range ranks {
		sends.Go(func() {
			var conn net.Conn
			if conn, errs[i] = g.await(ctx, request{forFile, rank, tag}); errs[i] != nil {
				return
			}
			defer func() { _ = conn.Close() }()
			local, ok := conn.(*net.UnixConn)
			if !ok {
				errs[i] = fmt.Errorf("rank %d asked for a file over TCP", rank)
			} else if _, _, err := local.WriteMsgUnix([]byte{1}, rights, nil); errors.Is(err, unix.EPIPE) {
				errs[i] = &DepartedError{Rank: rank}
			} else if err != nil {
				errs[i] = fmt.Errorf("passing a file to rank %d: %w", rank, err)
			}
		})
	}
	sends.Wait()

	var missing MissingError
	for i, err := range errs {
		if errors.Is(err, context.DeadlineExceeded) {
			missing.Ranks = append(missing.Ranks, ranks[i])
		} else if err != nil {
			return err
		}
	}
	if len(missing.Ranks) > 0 {
		return &missing
	}
	return nil
}

func (g *Group) receiveFile(ctx context.Context, owner int, tag uint64) (*os.File, error) {
	ctx, end := g.beginWith(ctx, owner)
	defer end()
	conn, err := g.reach(ctx, owner, forFile, tag)
	if err != nil {
		return nil, err
	}
	defer socket.CloseWith(ctx, conn)()
	switch files, err := readFiles(conn.(*net.UnixConn)); {
	case socket.OutOfDescriptors(err):
		return nil, err
	case err != nil:
		return nil, g.blame(ctx, owner)
	case len(files) > 0:
		return files[0], nil
	}
	return nil, fmt.Errorf("rank %d had no file to share: look for the cause in its output", owner)
}

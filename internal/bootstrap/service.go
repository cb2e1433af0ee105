package bootstrap

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// maxFiles is what the kernel passes in one message.
const maxFiles = 253

// Service is something that a rank does for the ranks of its Machine, whether or not it is in a call. A request
// and an answer are each a value, which travels as JSON, and open files.
type Service[Request, Answer any] uint64

// Handler answers one request, in a goroutine of its own. The request's files are closed when it returns, and those
// of the answer stay its own. The context ends when the group is closed, which waits for the handler.
type Handler[Request, Answer any] func(ctx context.Context, from int, request Request, files []*os.File) (Answer, []*os.File, error)

type serviceFunc func(ctx context.Context, from int, conn *net.UnixConn)

// Serve starts to answer requests. No rank may make one before that.
func (s Service[Request, Answer]) Serve(g *Group, handle Handler[Request, Answer]) {
	g.services.Store(uint64(s), serviceFunc(func(ctx context.Context, from int, conn *net.UnixConn) {
		var request Request
		var answer Answer
		var attached []*os.File
		files, err := readMessage(conn, &request)
		if err == nil {
			answer, attached, err = handle(ctx, from, request, files)
		}
		closeFiles(files)
		_ = writeMessage(conn, answer, attached, err) // the rank that asked has gone
	}))
}

// Call returns a peer's answer. The caller closes its files.
func (s Service[Request, Answer]) Call(ctx context.Context, g *Group, peer int, request Request, files []*os.File,
) (answer Answer, attached []*os.File, err error) {
	ctx, end := g.beginWith(ctx, peer)
	defer end()
	conn, err := g.reach(ctx, peer, forService, uint64(s))
	if err != nil {
		return answer, nil, err
	}
	defer socket.CloseWith(ctx, conn)()
	if err = writeMessage(conn.(*net.UnixConn), request, files, nil); err == nil {
		attached, err = readMessage(conn.(*net.UnixConn), &answer)
	}
	if refused, ok := errors.AsType[refusal](err); ok {
		return answer, nil, fmt.Errorf("%s: %w", g.describe(peer), refused)
	}
	if err != nil && !socket.OutOfDescriptors(err) {
		err = g.blame(ctx, peer)
	}
	return answer, attached, err
}

func (g *Group) serveRequest(ctx context.Context, r request, conn net.Conn) {
	defer socket.CloseWith(ctx, conn)()
	serve, known := g.services.Load(r.tag)
	if local, ok := conn.(*net.UnixConn); ok && known {
		serve.(serviceFunc)(ctx, r.from, local)
	}
}

// refusal is the text of a handler's error.
type refusal string

func (r refusal) Error() string { return string(r) }

// writeMessage sends one byte that carries the files, and then a frame.
func writeMessage(conn *net.UnixConn, value any, files []*os.File, failure error) error {
	body, err := json.Marshal(value)
	if err != nil {
		return err
	}
	frame := wire.Frame(contentFrame, body)
	if failure != nil {
		frame, files = wire.Frame(refusalFrame, []byte(failure.Error())), nil
	}
	var rights []byte
	if len(files) > 0 {
		descriptors := make([]int, len(files))
		for i, file := range files {
			descriptors[i] = int(file.Fd())
		}
		rights = unix.UnixRights(descriptors...)
	}
	if _, _, err = conn.WriteMsgUnix([]byte{1}, rights, nil); err == nil {
		_, err = conn.Write(frame)
	}
	return err
}

func readMessage(conn *net.UnixConn, value any) (_ []*os.File, err error) {
	files, lost := readFiles(conn)
	kind, body, err := wire.ReadFrame(conn, MaxMessage)
	switch {
	case lost != nil:
		err = lost
	case err != nil:
	case kind == refusalFrame:
		err = refusal(body)
	default:
		err = json.Unmarshal(body, value)
	}
	if err != nil {
		closeFiles(files)
		return nil, err
	}
	return files, nil
}

// readFiles reads one byte, and returns the files that came with it.
func readFiles(conn *net.UnixConn) (files []*os.File, err error) {
	control := make([]byte, unix.CmsgSpace(4*maxFiles))
	n, controlSize, flags, _, err := conn.ReadMsgUnix(make([]byte, 1), control)
	if err != nil || n == 0 {
		return nil, errors.Join(net.ErrClosed, err)
	}
	if messages, _ := unix.ParseSocketControlMessage(control[:controlSize]); len(messages) == 1 {
		descriptors, _ := unix.ParseUnixRights(&messages[0])
		for _, fd := range descriptors {
			files = append(files, os.NewFile(uintptr(fd), sharedFileName))
		}
	}
	if flags&unix.MSG_CTRUNC != 0 {
		closeFiles(files)
		return nil, socket.Explain(fmt.Errorf("receiving a file from another rank: %w", unix.EMFILE))
	}
	return files, nil
}

func closeFiles(files []*os.File) {
	for _, file := range files {
		_ = file.Close() // nothing was written through it
	}
}

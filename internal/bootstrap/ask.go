package bootstrap

import (
	"context"
	"fmt"
	"net"

	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// The kinds of frame after a request forQuestion.
const (
	contentFrame = iota + 1
	refusalFrame
)

// Serve sets the function that answers other ranks' questions. It runs in a new goroutine for each, and Close
// waits for it, so it must neither block nor call Close.
func (g *Group) Serve(answer func(question []byte) []byte) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.answer = answer
}

func (g *Group) serving() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.answer != nil
}

// Ask returns the peer's answer to a question. The peer need not be in any call.
func (g *Group) Ask(ctx context.Context, peer int, question []byte) ([]byte, error) {
	if len(question) > MaxMessage {
		return nil, fmt.Errorf("a question of %d bytes is too long: send at most %d", len(question), MaxMessage)
	}
	ctx, end := g.beginWith(ctx, peer)
	defer end()
	conn, err := g.reach(ctx, peer, forQuestion, 0)
	if err != nil {
		return nil, err
	}
	defer socket.CloseWith(ctx, conn)()
	if _, err := conn.Write(wire.Frame(contentFrame, question)); err != nil {
		return nil, g.blame(ctx, peer)
	}
	kind, answer, err := wire.ReadFrame(conn, MaxMessage)
	if err != nil {
		return nil, g.blame(ctx, peer)
	}
	if kind != contentFrame {
		return nil, fmt.Errorf("rank %d cannot answer: %s", peer, answer)
	}
	return answer, nil
}

func (g *Group) reply(ctx context.Context, conn net.Conn) {
	defer socket.CloseWith(ctx, conn)()
	_, question, err := wire.ReadFrame(conn, MaxMessage)
	if err != nil {
		return
	}
	g.mu.Lock()
	answer := g.answer
	g.mu.Unlock()
	kind, body := byte(refusalFrame), []byte("it takes no questions yet")
	if answer != nil {
		kind, body = contentFrame, answer(question)
	}
	if len(body) > MaxMessage {
		kind, body = refusalFrame, fmt.Appendf(nil, "its answer has more than %d bytes", MaxMessage)
	}
	_, _ = conn.Write(wire.Frame(kind, body))
}

// Package status shows running jobs, and writes their recent calls as traces.
//
// A process that has a communicator listens on one abstract Unix socket, which is no file and vanishes with
// it. Both ends refuse other users.
package status

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/health"
)

// question asks for the survey of a communicator and its verdict, or for what a process knows by itself: its counters,
// its calls, or with nothing set the names of its communicators.
type question struct {
	Name            string
	Counters, Calls bool
}

// judgingTime is what a process gets, beyond the time for a survey, to follow a wait through other communicators.
const judgingTime = 10 * time.Second

type answer struct {
	Version int
	Names   []string `json:",omitempty"`
	// Largest is the size of the largest of those communicators.
	Largest int             `json:",omitempty"`
	Survey  *health.Survey  `json:",omitempty"`
	Verdict health.Verdict  `json:",omitzero"`
	Process *Process        `json:",omitempty"`
	Own     []health.Survey `json:",omitempty"`
}

// socketPrefix is followed by the pid and a random part, since containers can have equal pids.
func socketPrefix() string { return fmt.Sprintf("@shoal-status-%d-", os.Geteuid()) }

var server struct {
	sync.Mutex
	users int
	stop  func()
}

// Publish shows this process's communicators until withdraw has been called for every call of it.
func Publish() (withdraw func(), err error) {
	server.Lock()
	defer server.Unlock()
	if server.users == 0 {
		address := fmt.Sprintf("%s%d-%s", socketPrefix(), os.Getpid(), rand.Text())
		listener, err := socket.Endpoint{Network: "unix", Address: address}.Listen()
		if err != nil {
			return nil, err
		}
		server.stop = serve(listener)
	}
	server.users++
	return func() {
		server.Lock()
		defer server.Unlock()
		if server.users--; server.users == 0 {
			server.stop()
		}
	}, nil
}

func serve(listener net.Listener) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		for {
			conn, err := listener.Accept()
			switch {
			case errors.Is(err, net.ErrClosed):
				return
			case err != nil: // out of descriptors
				time.Sleep(50 * time.Millisecond)
			default:
				running.Go(func() { attend(ctx, conn) })
			}
		}
	})
	return func() {
		cancel()
		_ = listener.Close()
		running.Wait()
	}
}

func attend(ctx context.Context, conn net.Conn) {
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, health.SurveyTime(largest())+judgingTime)
	defer cancel()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	var q question
	if socket.CheckUser(conn) != nil || json.NewDecoder(io.LimitReader(conn, 1024)).Decode(&q) != nil {
		return
	}
	a := answer{Version: bootstrap.WireVersion, Largest: largest()}
	for _, m := range health.Monitors() {
		switch name := m.Name(); {
		case q.Name == "" && !slices.Contains(a.Names, name):
			a.Names = append(a.Names, name)
		case q.Name == name && a.Survey == nil:
			a.Survey = new(m.Survey(ctx))
			a.Verdict = m.Judge(ctx, *a.Survey)
		}
	}
	if q.Counters {
		a.Process = new(OwnProcess())
	}
	if q.Calls {
		a.Own = OwnSurveys()
	}
	_ = json.NewEncoder(conn).Encode(a) // the asker may have gone
}

func largest() (ranks int) {
	for _, m := range health.Monitors() {
		ranks = max(ranks, m.Size())
	}
	return ranks
}

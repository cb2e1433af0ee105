package userkey

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"

	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// Check is a wire.Check that asks connections from other machines for the key. A Unix socket shows its user
// without one, and the file is left alone until a connection needs it.
type Check struct {
	Name string // of the rendezvous
	Who  string // describes this process in errors
	// Nearby reports whether the listener has a Unix socket here, which a dialler then waits for.
	Nearby func() bool
	// Doomed is called if the listener has no key when a process of the same user connects, since that process can never
	// join.
	Doomed func(error)

	loading sync.Once
	key     wire.Key
	own     identity
}

// identity is what each end says of itself, so that both can explain a refusal. It decides nothing else.
type identity struct {
	Who, Path, Problem string
	User               int
}

// refusal is a wire.ErrSecret with a better explanation.
type refusal string

func (r refusal) Error() string      { return string(r) }
func (refusal) Is(target error) bool { return target == wire.ErrSecret }

// Introduce runs the dialling side.
func (c *Check) Introduce(conn io.ReadWriter) error {
	if _, local := conn.(*net.UnixConn); local {
		return nil
	}
	if c.Nearby() {
		return errors.New("it is on this machine")
	}
	if err := c.show(conn); err != nil {
		return err
	}
	var theirs identity
	if err := wire.ReadNote(conn, &theirs); err != nil {
		return err
	}
	return c.compare(conn, theirs, wire.Introduce)
}

// Admit runs the listening side.
func (c *Check) Admit(conn io.ReadWriter) error {
	if _, local := conn.(*net.UnixConn); local {
		return nil
	}
	var theirs identity
	if err := wire.ReadNote(conn, &theirs); err != nil {
		return err
	}
	if err := c.show(conn); err != nil {
		return err
	}
	err := c.compare(conn, theirs, wire.Admit)
	if c.own.Problem != "" && theirs.User == c.own.User {
		c.Doomed(err)
	}
	return err
}

func (c *Check) show(conn io.Writer) error {
	c.loading.Do(func() {
		path, key, err := load()
		c.key, c.own = wire.NewKey(c.Name, key), identity{Who: c.Who, Path: path, User: os.Geteuid()}
		if err != nil {
			c.own.Problem = err.Error()
		}
	})
	return wire.WriteNote(conn, c.own)
}

func (c *Check) compare(conn io.ReadWriter, theirs identity, prove func(io.ReadWriter, wire.Key) error) error {
	var reason string
	switch {
	case c.own.Problem != "":
		reason = fmt.Sprintf("a job on several hosts needs a key, and %s has none: %s", c.own.Who, c.own.Problem)
	case theirs.Problem != "":
		reason = fmt.Sprintf("a job on several hosts needs a key, and %s has none: %s", theirs.Who, theirs.Problem)
	default:
		if err := prove(conn, c.key); !errors.Is(err, wire.ErrSecret) {
			return err
		}
		reason = fmt.Sprintf("%s has one key in %s and %s another in %s: copy one of these files to every host with scp -p",
			c.own.Who, c.own.Path, theirs.Who, theirs.Path)
	}
	if theirs.User != c.own.User {
		reason = wire.OtherUser(theirs.Who, theirs.User) + "; if both users are you: " + reason
	}
	return refusal(wire.Printable(reason + ", or give every rank the same long random SHOAL_SECRET"))
}

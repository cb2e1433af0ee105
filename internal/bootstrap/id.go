package bootstrap

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"os"

	"golang.org/x/sync/errgroup"

	"github.com/shoal/shoal/internal/bootstrap/launcher"
	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/wire"
	"github.com/shoal/shoal/internal/config"
)

// ID tells ranks where to meet, and holds the secret that lets them in.
type ID [128]byte

const idMagic = "shoal"

// idContents is what an ID says: either commID, or all the rest.
type idContents struct {
	commID       string
	name, secret string
	machine      string
	addresses    []netip.AddrPort
}

// encode reports false if the contents do not fit.
func (i idContents) encode() (id ID, ok bool) {
	e := wire.Encoder(idMagic)
	e.Int(WireVersion)
	for _, text := range []string{i.commID, i.name, i.secret, i.machine} {
		e.Text(text)
	}
	encodeAddresses(&e, i.addresses)
	ok = copy(id[:], e) == len(e)
	return id, ok
}

func decodeID(id ID) (idContents, error) {
	body, ok := bytes.CutPrefix(id[:], []byte(idMagic))
	d := wire.NewDecoder(body)
	version := d.Int(math.MaxUint16)
	if ok && d.Err() == nil && version != WireVersion {
		return idContents{}, &VersionError{Theirs: uint16(version)}
	}
	i := idContents{d.Text(), d.Text(), d.Text(), d.Text(), decodeAddresses(d)}
	if !ok || d.Err() != nil || i.commID == "" && i.name == "" {
		return idContents{}, errors.New("this is not an ID from Shoal: make one in one process, and send all its 128 bytes to every rank")
	}
	return i, nil
}

func (i idContents) point() rendezvousPoint {
	p := rendezvousPoint{
		key: wire.NewKey(i.name, i.secret), local: socket.Local(i.name),
		hint: "that process must stay until all ranks have joined, and an ID serves once, within SHOAL_TIMEOUT; " +
			"between hosts, set SHOAL_SOCKET_IFNAME to an interface that they share",
	}
	if i.machine != thisMachine() {
		p.remote = socket.TCP(i.addresses...)
	}
	p.diagnostics = idDiagnostics(i.name, p.remote)
	return p
}

// NewID opens a rendezvous and returns its ID. The caller need not be a rank, but its process must live until all
// have joined: it serves the rendezvous until then, or until cfg.Timeout has passed. With cfg.CommID set, every
// process gets the same ID, and rank 0 opens the rendezvous when it joins.
func NewID(cfg *config.Config) (ID, error) {
	if cfg.CommID != "" {
		id, ok := idContents{commID: cfg.CommID}.encode()
		if !ok {
			return ID{}, fmt.Errorf("%s is too long for an ID: write the host's address instead of its name", cfg.Spelling("SHOAL_COMM_ID"))
		}
		return id, nil
	}
	listeners, err := socket.ListenTCP(cfg, socket.Reach{OtherMachines: true})
	// A machine with no network can still hold a rendezvous of its own ranks.
	if err != nil && (cfg.SocketIfname != "" || cfg.SocketFamily != "") {
		return ID{}, err
	}
	return openRendezvous(cfg, listeners)
}

// openRendezvous takes over the listeners, and keeps as many as an ID has room for.
func openRendezvous(cfg *config.Config, listeners []net.Listener) (ID, error) {
	i := idContents{name: randomBytes(12), secret: randomBytes(16), machine: thisMachine(), addresses: listenerAddresses(listeners)}
	id, ok := i.encode()
	for ; !ok; id, ok = i.encode() {
		i.addresses = i.addresses[:len(i.addresses)-1]
	}
	socket.CloseAll(listeners[len(i.addresses):])
	listeners = listeners[:len(i.addresses)]

	p := i.point()
	local, err := p.local.Listen()
	if err != nil {
		socket.CloseAll(listeners)
		return ID{}, err
	}
	r := p.serve(cfg, append(listeners, local))
	ctx, cancel := context.WithTimeout(context.Background(), cfg.Timeout)
	go func() {
		defer cancel()
		select {
		case <-r.ranks.Ended():
		case <-ctx.Done():
		}
		if r.close(ctx); r.ranks.Relays() { // latecomers go on to the first ID, whose process knows who they are
			return
		}
		p.diagnostics.serveFailure(r, func() []net.Listener {
			return append(p.diagnostics.failed.listen(), listenOnEach(socket.TCP(i.addresses...), len(i.addresses))...)
		})
	}()
	return id, nil
}

func randomBytes(n int) string {
	b := make([]byte, n)
	rand.Read(b)
	return string(b)
}

// Join connects to the rendezvous that the ID names, and returns once all ranks have.
func Join(ctx context.Context, cfg *config.Config, id ID, rank, size int) (*Group, error) {
	return JoinScalable(ctx, cfg, []ID{id}, rank, size)
}

// JoinScalable is Join with the work shared among the processes that made the IDs. Every rank passes the same list,
// which must not be empty.
func JoinScalable(ctx context.Context, cfg *config.Config, ids []ID, rank, size int) (*Group, error) {
	ids, err := distinctIDs(ids)
	if err := errors.Join(err, checkPlace(rank, size)); err != nil {
		return nil, err
	}
	ctx, cancel := withTimeout(ctx, cfg)
	defer cancel()
	i, _ := decodeID(ids[0]) // it has been checked
	if i.commID == "" {
		p := i.point()
		if len(ids) > 1 {
			p.ids = ids
		}
		return p.join(ctx, cfg, rank, size)
	}
	job, err := launcher.AtAddress(os.Getenv, i.commID, rank, size)
	if err != nil {
		return nil, err
	}
	return joinJob(ctx, cfg, job, "id")
}

// Local makes a group of n ranks in this process, and returns them in order.
func Local(ctx context.Context, cfg *config.Config, n int) ([]*Group, error) {
	if err := checkPlace(0, n); err != nil {
		return nil, err
	}
	ctx, cancel := withTimeout(ctx, cfg)
	defer cancel()
	p := rendezvousPoint{key: wire.NewKey(rand.Text(), rand.Text()), local: socket.Local(rand.Text())}
	listener, err := p.local.Listen()
	if err != nil {
		return nil, err
	}
	r := p.serve(cfg, []net.Listener{listener})
	ctx, release := r.sockets.Needing(ctx)
	defer release()
	defer r.close(ctx)

	groups := make([]*Group, n)
	joins, joining := errgroup.WithContext(ctx)
	for rank := range groups {
		joins.Go(func() (err error) {
			groups[rank], err = p.join(joining, cfg, rank, n)
			return err
		})
	}
	if err := joins.Wait(); err != nil {
		for _, g := range groups {
			if g != nil {
				_ = g.Close(nil)
			}
		}
		return nil, err
	}
	return groups, nil
}

package launcher

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/bootstrap/rendezvous"
	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/wire"
	"github.com/shoal/shoal/internal/config"
)

// Hydra's variables name neither the job nor a host; its PMI protocol does. A process gets one PMI session,
// and must end it or have its job killed. So Shoal uses it only when it must, and remembers what it learnt.
var hydraSession struct {
	sync.Mutex
	learnt *launch
}

func underHydra(env *environment) bool {
	return env.has("MPI_LOCALNRANKS") && (env.has("PMI_RANK") || env.has("PMI_PORT"))
}

func hydra(ctx context.Context, env *environment, cfg *config.Config) *launch {
	if !env.has("PMI_RANK") { // mpiexec -pmi-port, which does not even give the size
		l, err := askHydra(ctx, env, cfg)
		env.fail(err)
		return l
	}
	l := env.read("Hydra", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
	if l.oneHost {
		if fd, err := inheritedSocket(env); err == nil {
			l.Name = "hydra " + strconv.Itoa(creatorOf(fd))
		}
		return l
	}
	l.findHolder = func(ctx context.Context, job *Job) error {
		learnt, err := askHydra(ctx, env, cfg)
		if err != nil {
			return err
		}
		return learnt.findHolder(ctx, job)
	}
	return l
}

// inheritedSocket makes sure that PMI_FD was not closed on the way here, and its number reused.
func inheritedSocket(env *environment) (int, error) {
	fd, err := strconv.Atoi(env.get("PMI_FD"))
	flags, _ := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
	domain, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_DOMAIN)
	if err != nil || flags&unix.FD_CLOEXEC != 0 || domain != unix.AF_UNIX {
		return 0, fmt.Errorf("PMI_FD=%q is not open in this process", env.get("PMI_FD"))
	}
	return fd, nil
}

// creatorOf returns the pid of Hydra's proxy, of which each job has one on each host.
func creatorOf(fd int) int {
	peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil || int(peer.Pid) == os.Getpid() { // gVisor reports the caller
		return os.Getppid()
	}
	return int(peer.Pid)
}

func askHydra(ctx context.Context, env *environment, cfg *config.Config) (*launch, error) {
	hydraSession.Lock()
	defer hydraSession.Unlock()
	if hydraSession.learnt == nil {
		session, err := openPMI(ctx, env)
		if err != nil {
			return nil, fmt.Errorf("cannot ask mpiexec where rank 0 is: %w: %s", err, nameTheHost)
		}
		defer session.close()
		if hydraSession.learnt, err = session.learn(ctx, env, cfg); err != nil {
			return nil, err
		}
	}
	learnt := *hydraSession.learnt
	return &learnt, nil
}

// pmi is a session of version 1 of the protocol: lines of key=value words. It keeps the first error.
type pmi struct {
	conn  net.Conn
	lines *bufio.Scanner
	err   error
}

func openPMI(ctx context.Context, env *environment) (*pmi, error) {
	if !env.has("PMI_RANK") {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", env.get("PMI_PORT"))
		return &pmi{conn: conn, lines: bufio.NewScanner(conn)}, err
	}
	if maps, _ := os.ReadFile("/proc/self/maps"); bytes.Contains(maps, []byte("/libmpi")) {
		return nil, errors.New("the MPI library in this process needs the only connection to it")
	}
	fd, err := inheritedSocket(env)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), "PMI_FD")
	defer func() { _ = file.Close() }()
	conn, err := net.FileConn(file)
	return &pmi{conn: conn, lines: bufio.NewScanner(conn)}, err
}

func (p *pmi) learn(ctx context.Context, env *environment, cfg *config.Config) (*launch, error) {
	place := map[string]string{"rank": env.get("PMI_RANK"), "size": env.get("PMI_SIZE"), "local size": env.get("MPI_LOCALNRANKS")}
	if !env.has("PMI_RANK") {
		p.call(fmt.Sprintf("initack pmiid=%d", env.number("PMI_ID", 0, math.MaxInt32)))
		place["size"], place["rank"] = p.read()["size"], p.read()["rank"]
		p.read() // a debugging flag
	}
	p.call("init pmi_version=1 pmi_subversion=1")
	answers := &environment{get: func(name string) string { return place[name] }}
	l := answers.read("Hydra", "rank", "size", "local size")
	l.Name = p.call("get_my_kvsname")["kvsname"]
	if err := errors.Join(p.err, answers.err); err != nil {
		return nil, fmt.Errorf("talking to mpiexec: %w", err)
	}
	if l.oneHost {
		return l, nil
	}

	// Unlike PMI's key-value store, its name service needs no barrier, at which a missing rank has no name.
	service := fmt.Sprintf("service=shoal-%x", wire.DigestOf(l.Name))
	if l.Rank == 0 {
		if err := p.publish(service, cfg); err != nil {
			return nil, err
		}
	}
	published, err := p.lookUp(ctx, service)
	if err != nil {
		return nil, err
	}
	secret, hosts, _ := strings.Cut(published, ",")
	l.findHolder = func(_ context.Context, job *Job) error {
		job.Name, job.Labels, job.Secret, job.Hosts = service, nil, secret, strings.Split(hosts, ",")
		job.Hint = "check that it is running, and set SHOAL_SOCKET_IFNAME to an interface that all hosts share"
		return nil
	}
	return l, nil
}

func (p *pmi) publish(service string, cfg *config.Config) error {
	const mostHosts = 5 // MPI allows a published name 256 characters
	addresses, err := socket.Addresses(cfg, socket.Reach{OtherMachines: true})
	if err != nil {
		return err
	}
	published := rand.Text()
	for _, address := range addresses[:min(len(addresses), mostHosts)] {
		published += "," + address.String()
	}
	if rc := p.call("publish_name " + service + " port=" + published)["rc"]; rc != "0" && rc != "" {
		return fmt.Errorf("mpiexec refuses to publish rank 0's address: %s", nameTheHost)
	}
	return nil
}

func (p *pmi) lookUp(ctx context.Context, service string) (string, error) {
	for pause := time.Millisecond; ; pause = min(2*pause, 250*time.Millisecond) {
		if published := p.call("lookup_name " + service)["port"]; published != "" {
			return published, nil
		}
		if p.err != nil {
			return "", fmt.Errorf("talking to mpiexec: %w", p.err)
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			if errors.Is(ctx.Err(), context.Canceled) {
				return "", context.Cause(ctx)
			}
			return "", &rendezvous.MissingError{Ranks: []int{0}, Hint: "it has not told mpiexec its address"}
		}
	}
}

func (p *pmi) close() {
	p.call("finalize")
	_ = p.conn.Close()
}

func (p *pmi) call(command string) map[string]string {
	const answerTime = 30 * time.Second
	if p.err == nil {
		_ = p.conn.SetDeadline(time.Now().Add(answerTime))
		_, p.err = fmt.Fprintf(p.conn, "cmd=%s\n", command)
	}
	return p.read()
}

func (p *pmi) read() map[string]string {
	if p.err != nil {
		return nil
	}
	if !p.lines.Scan() {
		p.err = errors.Join(errors.New("no answer"), p.lines.Err())
		return nil
	}
	words := map[string]string{}
	for word := range strings.FieldsSeq(p.lines.Text()) {
		key, value, _ := strings.Cut(word, "=")
		words[key] = value
	}
	return words
}

package bootstrap

import (
	"crypto/rand"
	"fmt"
	"math"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"sync"

	"github.com/shoal/shoal/internal/bootstrap/watch"
	"github.com/shoal/shoal/internal/bootstrap/wire"
	"github.com/shoal/shoal/internal/config"
)

// Peer says where a rank runs. Hosts, machines and processes are numbered from 0 in the order of their lowest ranks.
type Peer struct {
	Hostname string
	PID      int
	// Host is equal for ranks that can share memory: those with the same kernel, network namespace, user and
	// SHOAL_HOSTID. A rank with SHOAL_SHM_DISABLE has a Host of its own.
	Host int
	// Machine is what Host would be without SHOAL_SHM_DISABLE. Ranks of one Machine can map each other's GPU memory.
	Machine int
	// Process is equal for ranks in one process, even if their Hosts differ.
	Process int
}

// member is what a rank tells the others about itself.
type member struct {
	hostname     string
	process      watch.Process
	processToken string // tells processes apart where PIDs cannot
	machine      string // equal for ranks that reach each other's abstract sockets
	nearRoot     int    // 1 + the index of the ID whose abstract socket it reached, or 0
	hostID       string
	alone        bool
	station      string // the name of its process's Unix socket
	nonce        string // makes each group's key unique
	place        jobPlace
	worker       string // empty for a rank that stands for its whole process; see Group.Worker
	realm        int    // keeps apart the jobs of its process that have different secrets
}

var processToken = sync.OnceValue(rand.Text)

func describeSelf(cfg *config.Config) member {
	hostname, _ := os.Hostname()
	return member{
		hostname: hostname, process: watch.Self(), processToken: processToken(),
		machine: thisMachine(), hostID: cfg.HostID, alone: cfg.SHMDisable, realm: realmOf(cfg.Secret),
	}
}

var realms struct {
	sync.Mutex
	secrets []wire.Digest
}

// realmOf returns a secret's number among those that the process has used. Sending a digest instead would let other ranks
// test guesses of the secret.
func realmOf(secret string) int {
	realms.Lock()
	defer realms.Unlock()
	digest := wire.DigestOf(secret)
	if !slices.Contains(realms.secrets, digest) {
		realms.secrets = append(realms.secrets, digest)
	}
	return slices.Index(realms.secrets, digest)
}

func thisMachine() string {
	// Machines that were cloned while running share a boot id, and only their names differ.
	hostname, _ := os.Hostname()
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	network, _ := os.Readlink("/proc/thread-self/ns/net")
	digest := wire.DigestOf(hostname, string(boot), network, strconv.Itoa(os.Geteuid()))
	return string(digest[:8])
}

func (m member) describe(rank int) string {
	return fmt.Sprintf("rank %d (%v)", rank, m)
}

func (m member) String() string { return fmt.Sprintf("pid %d on %s", m.process.PID, m.hostname) }

func (m member) encode() []byte {
	var e wire.Encoder
	e.Text(m.hostname)
	e.Int(m.process.PID)
	e.Text(m.process.Started)
	e.Text(m.process.Namespace)
	e.Text(m.processToken)
	e.Text(m.machine)
	e.Int(m.nearRoot)
	e.Text(m.hostID)
	e.Bool(m.alone)
	e.Text(m.station)
	e.Text(m.nonce)
	e.Text(m.place.job)
	e.Int(m.place.rank)
	e.Text(m.worker)
	e.Int(m.realm)
	return e
}

func decodeMember(body []byte) (member, error) {
	d := wire.NewDecoder(body)
	return member{
		hostname:     d.Text(),
		process:      watch.Process{PID: d.Int(math.MaxInt32), Started: d.Text(), Namespace: d.Text()},
		processToken: d.Text(),
		machine:      d.Text(),
		nearRoot:     d.Int(MaxRanks),
		hostID:       d.Text(),
		alone:        d.Bool(),
		station:      d.Text(),
		nonce:        d.Text(),
		place:        jobPlace{d.Text(), d.Int(MaxJobRanks)},
		worker:       d.Text(),
		realm:        d.Int(math.MaxInt32),
	}, d.Err()
}

// mergeMachines gives one name to the machine of each rendezvous. Reaching the same abstract socket proves what
// names only suggest: containers may differ in host name, and sandboxes make up their namespaces' numbers.
func mergeMachines(members []member) {
	aliases, ofRoot := map[string]string{}, map[int]string{}
	resolve := func(machine string) string {
		for aliases[machine] != "" {
			machine = aliases[machine]
		}
		return machine
	}
	for _, m := range members {
		if first, seen := ofRoot[m.nearRoot]; !seen {
			ofRoot[m.nearRoot] = m.machine
		} else if own, common := resolve(m.machine), resolve(first); m.nearRoot != 0 && own != common {
			aliases[own] = common
		}
	}
	for i := range members {
		members[i].nearRoot, members[i].machine = 0, resolve(members[i].machine)
	}
}

func locate(members []member) []Peer {
	type host struct {
		machine, id string
		loner       int
	}
	hosts, machines, processes := map[host]int{}, map[host]int{}, map[string]int{}
	peers := make([]Peer, len(members))
	for rank, m := range members {
		h := host{m.machine, m.hostID, -1}
		machine := number(machines, h)
		if m.alone {
			h.loner = rank
		}
		peers[rank] = Peer{m.hostname, m.process.PID, number(hosts, h), machine, number(processes, m.processToken)}
	}
	return peers
}

// number counts keys in the order in which they first appear.
func number[K comparable](seen map[K]int, key K) int {
	if _, ok := seen[key]; !ok {
		seen[key] = len(seen)
	}
	return seen[key]
}

func encodeAddresses(e *wire.Encoder, addresses []netip.AddrPort) {
	e.Int(len(addresses))
	for _, address := range addresses {
		e.Text(string(address.Addr().AsSlice()))
		e.Int(int(address.Port()))
	}
}

func decodeAddresses(d *wire.Decoder) []netip.AddrPort {
	const most = 16
	var addresses []netip.AddrPort
	for range d.Int(most) {
		ip, ok := netip.AddrFromSlice([]byte(d.Text()))
		if port := d.Int(math.MaxUint16); ok {
			addresses = append(addresses, netip.AddrPortFrom(ip, uint16(port)))
		}
	}
	return addresses
}

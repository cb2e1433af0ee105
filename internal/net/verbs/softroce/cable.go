package softroce

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// Address returns what an adapter has at a GID index, which is 1 or 2. Index 0 is link-local.
func Address(adapter, index int) netip.Addr {
	return netip.MustParseAddr([]string{1: "192.0.2.", 2: "198.51.100."}[index] + strconv.Itoa(adapter+1))
}

// ip changes the guest's network, and never the host's.
func ip(t *testing.T, format string, values ...any) {
	t.Helper()
	if !Inside() {
		t.Fatal("faults are only for the guest")
	}
	if out, err := exec.Command("ip", strings.Fields(fmt.Sprintf(format, values...))...).CombinedOutput(); err != nil {
		t.Fatalf("ip: %v: %s", err, out)
	}
}

// Unplug takes both ports down, until the test ends or calls the result.
func Unplug(t *testing.T) (plugIn func()) {
	set := func(state string) {
		ip(t, "link set end1 %s", state)
		for start := time.Now(); ; time.Sleep(10 * time.Millisecond) {
			first, _ := os.ReadFile("/sys/class/infiniband/rxe0/ports/1/state")
			second, _ := os.ReadFile("/sys/class/infiniband/rxe1/ports/1/state")
			if active := strings.Count(string(first)+string(second), "ACTIVE"); active == map[string]int{"up": 2}[state] {
				return
			}
			if time.Since(start) > 30*time.Second {
				t.Fatalf("the ports are not %s: %s, %s", state, first, second)
			}
		}
	}
	plugIn = func() {
		set("up")
		ip(t, "route replace default dev end1 table 11")
	}
	t.Cleanup(plugIn)
	set("down")
	return plugIn
}

// Cut loses every packet between the adapters until the test ends, as a fault beyond the first switch does. The
// ports stay up.
func Cut(t *testing.T) {
	for end := range 2 {
		ip(t, "neighbour replace %v dev end%d lladdr 02:00:00:00:00:99", Address(1-end, 1), end)
		t.Cleanup(func() { ip(t, "neighbour delete %v dev end%d", Address(1-end, 1), end) })
	}
}

// Container returns a command that runs its arguments with one adapter's device file, as a container would.
func Container(adapter int) []string {
	script := fmt.Sprintf("cp -a /dev/infiniband/uverbs%d /tmp/$$ && mount -t tmpfs none /dev/infiniband && cp -a /tmp/$$ /dev/infiniband/uverbs%[1]d", adapter)
	return []string{"/boot/unshare", "-m", "/boot/sh", "-c", script + ` && exec "$@"`, "container"}
}

// LimitLockedMemory returns a command that runs its arguments under ulimit -l, which root is otherwise above.
func LimitLockedMemory(bytes uint64) []string {
	return []string{"/usr/bin/prlimit", fmt.Sprint("--memlock=", bytes), "setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock"}
}

// Flow is what the headers of RoCE's packets say of their origin.
type Flow struct {
	From         netip.Addr
	TrafficClass int
}

// Traffic is what has been sent since a tap was set.
type Traffic struct {
	// Cable and Loopback count bytes. TCP between the guest's processes takes the latter.
	Cable, Loopback int
	// The rest describes the first few thousand packets on the cable.
	Flows map[Flow]bool
	// Opcodes counts the packets of each kind, and Writes the RDMA writes of several packets by their queue pair.
	Opcodes map[byte]int
	Writes  map[uint32]int
}

// The opcodes of the last packet of an RDMA write that has several, without and with an immediate.
const (
	WriteLast          = 8
	WriteLastImmediate = 9
)

// Tap starts to watch the cable. Call the result once.
func Tap(t *testing.T) (read func() Traffic) {
	t.Helper()
	end, err := net.InterfaceByName("end0")
	must(t, err)
	tap, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	must(t, err)
	closeTap := sync.OnceFunc(func() { must(t, unix.Close(tap)) })
	t.Cleanup(closeTap)
	must(t, unix.SetsockoptInt(tap, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 16<<20))
	must(t, unix.Bind(tap, &unix.SockaddrLinklayer{Ifindex: end.Index, Protocol: unix.ETH_P_ALL << 8}))
	cable, loopback := sent(t, "end0")+sent(t, "end1"), sent(t, "lo")
	return func() Traffic {
		defer closeTap()
		seen := Traffic{
			Cable: sent(t, "end0") + sent(t, "end1") - cable, Loopback: sent(t, "lo") - loopback,
			Flows: map[Flow]bool{}, Opcodes: map[byte]int{}, Writes: map[uint32]int{},
		}
		var packet [40]byte
		for {
			if n, err := unix.Read(tap, packet[:]); err != nil {
				return seen
			} else if n == len(packet) {
				seen.note(packet)
			}
		}
	}
}

// note reads the headers of IPv4, UDP and InfiniBand's transport.
func (s *Traffic) note(packet [40]byte) {
	const plainIPv4, rocePort, firstWrite = 0x45, 4791, 6
	if packet[0] != plainIPv4 || packet[9] != unix.IPPROTO_UDP || binary.BigEndian.Uint16(packet[22:]) != rocePort {
		return
	}
	s.Flows[Flow{netip.AddrFrom4([4]byte(packet[12:])), int(packet[1])}] = true
	opcode := packet[28]
	if s.Opcodes[opcode]++; opcode == firstWrite {
		s.Writes[binary.BigEndian.Uint32(packet[32:])&(1<<24-1)]++
	}
}

// WantFlows fails the test unless each adapter sent from its GID of that index, with that class, and from nowhere else.
func (s Traffic) WantFlows(t *testing.T, index int, trafficClasses [2]int) {
	t.Helper()
	if len(s.Flows) != 2 || !s.Flows[Flow{Address(0, index), trafficClasses[0]}] || !s.Flows[Flow{Address(1, index), trafficClasses[1]}] {
		t.Errorf("the cable carried %v, want GID %d and the traffic classes %v", s.Flows, index, trafficClasses)
	}
}

func sent(t *testing.T, device string) int {
	text, err := os.ReadFile("/sys/class/net/" + device + "/statistics/tx_bytes")
	must(t, err)
	bytes, err := strconv.Atoi(strings.TrimSpace(string(text)))
	must(t, err)
	return bytes
}

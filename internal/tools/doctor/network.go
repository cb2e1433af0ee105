package doctor

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/shoal/shoal/internal/textfile"
)

var (
	netChannel = regexp.MustCompile(`^(?:Channel|Ring) \d+(?:/\d+)? : (\d+)\[\w+\] -> (\d+)\[\w+\] \[(send|receive)\] via NET/([^/]+)/\d+(?:\(\d+\))?(.*)`)
	// plainEnd tells a line that says nothing of GDRDMA from one that was torn before it could.
	plainEnd = regexp.MustCompile(`^(/Shared|/flush=?\w*)*( comm 0x.*)?$`)
	rdmaPort = regexp.MustCompile(`\] ?([\w.+-]+:\d+)/(?:IB|RoCE)`)
	portRate = regexp.MustCompile(`^NET/IB ?: \[\d+\] .* speed=(\d{4,7}) `)
	gpuIndex = regexp.MustCompile(`busId ([0-9a-f]+) .*Init START`)
)

// channels counts those that cross the network.
type channels struct {
	hostOnly                map[process]bool
	direct, staged, sockets int

	// These describe the staged ones.
	first    message
	ranks    map[int]bool
	receives bool
}

func (c *channels) take(m message) {
	if strings.Contains(m.text, " cudaDev -1 ") {
		c.hostOnly[m.process] = true
	}
	if !strings.Contains(m.text, " via NET/") {
		return
	}
	parts := netChannel.FindStringSubmatch(m.text)
	switch {
	case parts == nil || c.hostOnly[m.process]:
	case strings.Contains(parts[5], "/GDRDMA"):
		c.direct++
	case plainEnd.MatchString(parts[5]):
		own := parts[1]
		if parts[3] == "receive" {
			own, c.receives = parts[2], true
		}
		if parts[4] == "Socket" {
			c.sockets++
		}
		if c.staged++; c.staged == 1 {
			c.first = m
		}
		rank, _ := strconv.Atoi(own)
		c.ranks[rank] = true
	}
}

func (r *Report) checkChannels(c *channels) {
	if c.staged == 0 {
		if c.direct > 0 {
			r.state("%s over the network, all with GDRDMA", counted(c.direct, "channel"))
		}
		return
	}
	how, fix := "through host memory", "load nvidia-peermem, or use a driver with DMA-BUF; check that NCCL_NET_GDR_LEVEL allows the "+
		"distance from GPU to NIC, and run shoal doctor on that host"
	switch {
	case c.sockets == c.staged:
		how, fix = "over TCP sockets", "if the hosts have RDMA NICs, unset NCCL_IB_DISABLE and NCCL_NET, and give the job "+
			"/dev/infiniband and its libraries"
	case !c.receives && c.direct > 0:
		fix = "only sends lack it, so set NCCL_NET_GDR_READ=1; if that is set, " + fix
	}
	r.Add(Problem, "no-gdrdma", fmt.Sprintf("%d of %s over the network have no GDRDMA and go %s, on rank %s; the first is at %s:%d",
		c.staged, counted(c.direct+c.staged, "channel"), how, spans(slices.Collect(maps.Keys(c.ranks))), c.first.path, c.first.line), fix)
}

// nics holds the RDMA ports and the GPUs of each host.
type nics struct {
	ports, gpus map[string][]string
	tracked     int
	// fastestGbps is the best rate of any port, where the log gives rates.
	fastestGbps int
}

func (n *nics) mostPorts() (most int) {
	for _, ports := range n.ports {
		most = max(most, len(ports))
	}
	return most
}

func (n *nics) take(m message) {
	host := m.process.host
	include := func(sets map[string][]string, item string) {
		const most = 1024 // more than a host has, so that the search stays short
		if len(sets[host]) < most && !slices.Contains(sets[host], item) {
			sets[host] = append(sets[host], textfile.Keep(item))
			n.tracked++
		}
	}
	switch {
	case host == "":
	case strings.HasPrefix(m.text, "NET/IB : No device found"):
		n.ports[host] = slices.Clip(n.ports[host])
	case strings.HasPrefix(m.text, "NET/IB : Using") && strings.Contains(m.text, "; OOB"):
		for _, match := range rdmaPort.FindAllStringSubmatch(m.text, -1) {
			include(n.ports, match[1])
		}
	case strings.HasPrefix(m.text, "NET/IB"):
		if match := portRate.FindStringSubmatch(m.text); match != nil {
			mbps, _ := strconv.Atoi(match[1])
			n.fastestGbps = max(n.fastestGbps, mbps/1000)
		}
	case strings.Contains(m.text, initStart):
		if match := gpuIndex.FindStringSubmatch(m.text); match != nil {
			include(n.gpus, match[1][:len(match[1])-1]) // partitions differ in the last digit
		}
	}
}

// checkNICs compares the hosts with each other and with their GPUs, since a log does not say what is installed.
func (r *Report) checkNICs(ports, gpus map[string][]string) {
	hosts := slices.Sorted(maps.Keys(ports))
	if len(hosts) == 0 {
		return
	}
	const fix = "on that host, see that ibstat shows every port as Active, that NCCL_IB_HCA names them all, and that the container has them"
	fullest := slices.MaxFunc(hosts, func(a, b string) int { return len(ports[a]) - len(ports[b]) })
	most := len(ports[fullest])
	r.state("Up to %s on a host", counted(most, "RDMA port"))
	for _, host := range hosts {
		if len(ports[host]) < most {
			missing := slices.DeleteFunc(slices.Clone(ports[fullest]), func(port string) bool { return slices.Contains(ports[host], port) })
			r.Add(Problem, "nic-missing", fmt.Sprintf("%s uses %s and %s uses %d: it misses %s",
				host, counted(len(ports[host]), "RDMA port"), fullest, most, some(missing)), fix)
		}
	}
	// Hosts have a power of two of GPUs, so another count means that lines are missing.
	if count := len(gpus[fullest]); count&(count-1) == 0 && 0 < most && most < count && count%most != 0 {
		r.Add(Problem, "nic-missing", fmt.Sprintf("%s has %d GPUs but uses %s, which cannot serve them evenly: some seem to be missing beside %s",
			fullest, count, counted(most, "RDMA port"), some(ports[fullest])), fix)
	}
}

package doctor

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

var (
	netChannel = regexp.MustCompile(`^(?:Channel|Ring) \d+(?:/\d+)? : (\d+)\[\w+\] -> (\d+)\[\w+\] \[(send|receive)\] via NET/([^/]+)/\d+(?:\(\d+\))?(.*)`)
	// plainEnd tells a line that says nothing of GDRDMA from one that was torn before it could.
	plainEnd = regexp.MustCompile(`^(/Shared|/flush=?\w*)*( comm 0x.*)?$`)
	rdmaPort = regexp.MustCompile(`\] ?([\w.+-]+:\d+)/(?:IB|RoCE)`)
	gpuIndex = regexp.MustCompile(`busId ([0-9a-f]+) .*Init START`)
)

func (r *Report) checkChannels(messages []message) {
	hostOnly := map[process]bool{}
	var direct, sockets int
	var staged []message
	var ranks []int
	onlySends := true
	for _, m := range messages {
		if strings.Contains(m.text, " cudaDev -1 ") {
			hostOnly[m.process] = true
		}
		parts := netChannel.FindStringSubmatch(m.text)
		switch {
		case parts == nil || hostOnly[m.process]:
		case strings.Contains(parts[5], "/GDRDMA"):
			direct++
		case plainEnd.MatchString(parts[5]):
			own := parts[1]
			if parts[3] == "receive" {
				own, onlySends = parts[2], false
			}
			if parts[4] == "Socket" {
				sockets++
			}
			rank, _ := strconv.Atoi(own)
			staged, ranks = append(staged, m), append(ranks, rank)
		}
	}
	if staged == nil {
		if direct > 0 {
			r.state("%s over the network, all with GDRDMA", counted(direct, "channel"))
		}
		return
	}
	how, fix := "through host memory", "load nvidia-peermem, or use a driver with DMA-BUF; check that NCCL_NET_GDR_LEVEL allows the "+
		"distance from GPU to NIC, and run shoal doctor on that host"
	switch {
	case sockets == len(staged):
		how, fix = "over TCP sockets", "if the hosts have RDMA NICs, unset NCCL_IB_DISABLE, set NCCL_NET=IB, and give the job "+
			"/dev/infiniband and its libraries"
	case onlySends && direct > 0:
		fix = "only sends lack it, so set NCCL_NET_GDR_READ=1; if that is set, " + fix
	}
	r.Add(Problem, "no-gdrdma", fmt.Sprintf("%d of %s over the network have no GDRDMA and go %s, on rank %s; the first is at %s:%d",
		len(staged), counted(direct+len(staged), "channel"), how, spans(ranks), staged[0].path, staged[0].line), fix)
}

// checkNICs compares the hosts with each other and with their GPUs, since a log does not say what is installed.
func (r *Report) checkNICs(messages []message) {
	ports, gpus := map[string][]string{}, map[string][]string{}
	include := func(sets map[string][]string, host, item string) {
		if !slices.Contains(sets[host], item) {
			sets[host] = append(sets[host], item)
		}
	}
	for _, m := range messages {
		host := m.process.host
		switch {
		case host == "":
		case strings.HasPrefix(m.text, "NET/IB : No device found"):
			ports[host] = slices.Clip(ports[host])
		case strings.HasPrefix(m.text, "NET/IB : Using") && strings.Contains(m.text, "; OOB"):
			for _, match := range rdmaPort.FindAllStringSubmatch(m.text, -1) {
				include(ports, host, match[1])
			}
		case strings.Contains(m.text, initStart):
			if match := gpuIndex.FindStringSubmatch(m.text); match != nil {
				include(gpus, host, match[1][:len(match[1])-1]) // partitions differ in the last digit
			}
		}
	}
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
	if count := len(gpus[fullest]); 0 < most && most < count && count%most != 0 {
		r.Add(Problem, "nic-missing", fmt.Sprintf("%s has %d GPUs but uses %s, which cannot serve them evenly: some seem to be missing beside %s",
			fullest, count, counted(most, "RDMA port"), some(ports[fullest])), fix)
	}
}

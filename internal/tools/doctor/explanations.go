package doctor

import (
	"regexp"
	"strings"
)

// quotedBytes is how much of an error a finding shows.
const quotedBytes = 400

// stage says how far an error is from its cause. One fault gives errors of every stage, on different ranks.
type stage int

const (
	origin stage = iota
	// A peer's error follows from a fault in another process.
	peersError
	// A summary is what a program prints after any of those.
	summary
)

// explanation is a fatal error that NCCL, RCCL, Shoal or their callers print.
type explanation struct {
	// A line must have the words, which are quick to look for, and then match the pattern if there is one.
	words   string
	pattern *regexp.Regexp

	stage               stage
	check, meaning, fix string
}

func (e *explanation) matches(text string) bool {
	return strings.Contains(text, e.words) && (e.pattern == nil || e.pattern.MatchString(text))
}

// completion matches libibverbs' status numbers in each of the spellings that NCCL has had.
func completion(statuses string) *regexp.Regexp {
	return regexp.MustCompile(`with (?:error |status=(?:\w+\()?)(?:` + statuses + `)\b`)
}

const (
	completed   = "Got completion "
	lookAtPeer  = "look for an earlier error, a crash or the OOM killer in the output and dmesg of the other end"
	checkRoutes = "set NCCL_SOCKET_IFNAME on every host to an interface that joins them all, and not docker0 or lo; open the ports between them"
)

// explanations are tried in order, so the narrower of two comes first.
var explanations = []explanation{
	{completed, completion("12"), origin, "rdma-error", "an RDMA connection broke, because its packets got no answer (retries exceeded)",
		"the likely causes are a cable, port or switch that is down or flapping (ibstat and dmesg on both hosts), a peer process that had died, " +
			"congestion (raise NCCL_IB_TIMEOUT to 22), and on RoCE a wrong NCCL_IB_GID_INDEX, MTU or traffic class, or rails with no route between " +
			"them (NCCL_CROSS_NIC=0); run shoal doctor --selftest on both hosts under a launcher"},
	{completed, completion("13"), origin, "rdma-error", "an RDMA connection broke, because the receiver was not ready",
		"the other end is stopped or far behind: " + lookAtPeer},
	{completed, completion("4|10|11"), origin, "rdma-error", "an adapter could not read or write the memory of an RDMA transfer",
		"if NCCL_NET_GDR_LEVEL=LOC cures it, GPUDirect is blocked: turn off ACS on the PCIe switches, and run shoal doctor on both hosts for the IOMMU"},
	{completed, completion("5"), peersError, "rdma-error", "RDMA transfers were flushed, because their connection had broken already",
		"find the first completion with another status, on either host"},
	{completed, regexp.MustCompile(`with (error|status)`), origin, "rdma-error", "an RDMA transfer failed",
		"look up its status among libibverbs' ibv_wc_status; check that both hosts run the same version of the library, and read dmesg on both"},
	{"async fatal event", nil, origin, "rdma-error", "an RDMA adapter reported a fatal event", "read dmesg on that host, and check the adapter's firmware and PCIe link"},
	{"ibv_modify_qp failed", nil, origin, "rdma-error", "an RDMA connection could not be set up",
		"on RoCE, unset NCCL_IB_GID_INDEX or set it to a v2 entry that show_gids lists, and check that the adapters can reach each other's addresses"},
	{"Call to ibv_", regexp.MustCompile(`ibv_(reg_\w+|create_(qp|cq)) failed`), origin, "rdma-memory", "memory could not be registered with an RDMA adapter",
		"set ulimit -l unlimited for the job (docker: --ulimit memlock=-1); for a GPU's memory, load nvidia-peermem or use a driver with DMA-BUF"},
	{"Attempted to connect incompatible devices", nil, origin, "rdma-error", "an InfiniBand port was to connect to a RoCE port", "name ports of one kind in NCCL_IB_HCA"},

	{"Error", regexp.MustCompile(`(Error while \w+|failed to (create|extend)) .*(shared memory|/dev/shm)`), origin, "shared-memory", "shared memory could not be had",
		"give the container a larger /dev/shm (docker: --shm-size=1g or --ipc=host); under systemd, set RemoveIPC=no"},
	{"Failed to CUDA ", nil, origin, "gpu-memory", "the library could not allocate memory", leaveMemory},
	{" failure ", regexp.MustCompile(`(?i)(cuda|hip) failure .*out of memory`), origin, "gpu-memory", "the library could not allocate memory", leaveMemory},
	{" failure ", regexp.MustCompile(`(?i)(cuda|hip) failure .*driver version is insufficient`), origin, "gpu-error", "the GPU's driver is older than the library needs",
		"update the driver, or install a build of the library for an older CUDA"},
	{" failure ", regexp.MustCompile(`(?i)(cuda|hip) failure .*(illegal|launch failure|ECC|NVLink error|device-side assert)`), origin, "gpu-error", "a kernel faulted on the GPU",
		"any kernel of the process may be the one, so run with CUDA_LAUNCH_BLOCKING=1; an Xid in dmesg on that host points to the hardware"},
	{"Duplicate GPU detected", nil, origin, "duplicate-gpu", "two ranks of a communicator chose the same GPU",
		"select the GPU by the local rank before the first call, as with torch.cuda.set_device, and start no more ranks on a host than it has GPUs"},
	{"Failed to bind NVLink SHARP", nil, origin, "nvls", "NVLink SHARP could not be set up", "restart the Fabric Manager and reset the GPUs; NCCL_NVLS_ENABLE=0 runs without it"},
	{"Mismatched NCCL version", nil, origin, "version", "the ranks run different versions of the library", "install the same one on every host"},
	{"Message truncated", nil, origin, "mismatch", "the ranks did not agree on a message's length",
		"give every rank the same NCCL_ variables and version of the library, and make the same calls with the same sizes"},
	{"interface found", regexp.MustCompile(`(?i)no (socket|IP|usable listening) interface found`), origin, "no-interface", "no network interface could be used", checkRoutes},
	{"onnect", regexp.MustCompile(`(?i)connect.*<\d+>.*(no route|unreachable|timed out)`), origin, "unreachable", "one rank could not reach another's address", checkRoutes},

	{"onnect", regexp.MustCompile(`(?i)connect.*<\d+>.*(refused|connection abort|retry count)`), peersError, "peer-gone", "nothing was listening at a rank's address",
		lookAtPeer + "; if there is none, " + checkRoutes},
	{"Connection ", regexp.MustCompile(`Connection closed by remote peer|<\d+>.*Connection reset by peer`), peersError, "peer-gone", "a rank's process went away", lookAtPeer},
	{"Watchdog caught collective operation timeout", nil, peersError, "timeout", "PyTorch gave up on a collective",
		"the ranks that did not log this are the suspects: they were late, stuck or in another call; on Shoal, the error and shoal status name them"},

	{"shoal: ", regexp.MustCompile(`shoal: (the ranks' calls do not match|a rank is gone|timed out|GPU error): `), origin, "shoal-error", "Shoal failed a communicator",
		"the error names the rank at fault: read that rank's output"},
	{"shoal: aborted: ", nil, summary, "shoal-error", "a rank aborted a communicator of Shoal's",
		"the error starts with the rank that the trouble began with: read that rank's output"},
	{"NCCL ", regexp.MustCompile(`NCCL error( in)?:|Test NCCL failure|NCCL communicator was aborted`), summary, "nccl-error", "a call to the library failed",
		"if no other finding explains it, run the job with NCCL_DEBUG=INFO and give the output of every rank"},
}

const leaveMemory = "leave the library a few GiB on each GPU, or make each communicator and each kind of call once before the program fills the GPU"

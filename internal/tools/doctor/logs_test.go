package doctor

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/topo/topotest"
)

// healthyLog has two hosts with two ranks and two NICs each.
func healthyLog() (log string) {
	for rank := range 4 {
		identity := fmt.Sprintf("comm 0x55 rank %d nranks 4 cudaDev %d nvmlDev 0 busId %d000 commId 0xabc", rank, rank%2, 1+rank%2)
		for _, line := range []string{
			"NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/RoCE [RO]; OOB eth0:192.0.2.1<0>", "Using network IB",
			"ncclCommInitRank " + identity + " - Init START",
			fmt.Sprintf("comm 0x55 rank %d nRanks 4 nNodes 2 localRanks 2 localRank 0 MNNVL 0", rank),
			fmt.Sprintf("Channel 00/0 : %d[0] -> %d[0] [send] via NET/IB/0/GDRDMA", rank, (rank+2)%4),
			"ncclCommInitRank " + identity + " - Init COMPLETE",
		} {
			log += fmt.Sprintf("node%d:%d:9%d [%d] NCCL INFO %s\n", rank/2, 10+rank, rank, rank%2, line)
		}
	}
	return log
}

func examineLog(t *testing.T, name, text string, h Hardware) *Report {
	t.Helper()
	r, err := ExamineLogs([]string{writeFile(t, name, text)}, h)
	if err != nil {
		t.Fatal(err)
	}
	return r
}

type edit struct{ pattern, replacement, checks, mention string }

func (e edit) check(t *testing.T, log string) {
	t.Helper()
	changed := regexp.MustCompile("(?m)"+e.pattern).ReplaceAllString(log, e.replacement)
	if e.pattern != "" && changed == log {
		t.Fatalf("%q changes nothing", e.pattern)
	}
	wantProblems(t, examineLog(t, "job.log", changed, Hardware{}), e.checks, e.mention)
}

func TestDebugLogs(t *testing.T) {
	for _, e := range []edit{
		{"", "", "", "4 channels over the network, all with GDRDMA"},
		{`^node`, "[1,0]<stdout>:node", "", "24 log messages from 2 hosts"},
		{`^(.*)\n`, " 3: \x1b[0m$1\r\n", "", "24 log messages from 2 hosts"},
		{`^node1:12`, "\x1b[32mnode1:12", "", "24 log messages from 2 hosts"},
		{` `, "\u00a0", "", "24 log messages from 2 hosts"},
		{`^node1.*\n`, "", "", "1 host"},

		{`(3\[0\] -> .*)/GDRDMA`, "$1", "no-gdrdma", "1 of 4 channels over the network have no GDRDMA and go through host memory, on rank 3"},
		{`IB/0/GDRDMA`, "Socket/0", "no-gdrdma", "NCCL_IB_DISABLE"},
		{`IB/0/GDRDMA`, "AWS Libfabric/0(1)/Shared comm 0x55 nRanks 04", "no-gdrdma", "nvidia-peermem"},
		{`RDMA$`, "step 1: loss 2", "", ""},

		{`^(node1.*) \[1\]mlx5_1:1/RoCE`, "$1", "nic-missing", "node1 uses 1 RDMA port and node0 uses 2: it misses mlx5_1:1"},
		{`^(node0.*NET/IB : ).*`, "${1}No device found.", "nic-missing", "node0 uses 0"},
		{`^(node1.*\[0\]mlx5_0:1/IB).*`, "$1", "", ""},

		{`^.*rank 2 .*COMPLETE\n`, "", "", `is seen to finish on rank 2 of 4 (commId 0xabc); node1:12 last said "Channel 00/0`},
		{`^(node1:13.*|.*COMPLETE)\n`, "", "init-unfinished", "rank 0-2 of 4 (commId 0xabc); rank 3 logged no start"},
		{`^node1:13.*(comm|Channel).*\n`, "", "", "in node1:13, which gave no rank"},
		{`^(node1:13.*(comm|Channel).*|.*COMPLETE)\n`, "", "init-unfinished", "in node1:13, which gave no rank"},
		{`ncclCommInitRank.*COMPLETE`, "AllReduce: opCount 0 sendbuff 0x7f", "", "lines may merely be missing"},
		{`^.*START\n`, "", "", "1 communicator, of up to 4 ranks"},
		{`rank 2 .*COMPLETE`, "rankstep 1", "", "torn"},
		{`^node1:12:92( .*COMPLETE)`, "2$1", "", ""},
		{`\n(node1:12.*COMPLETE)`, "$1", "", "from 2 hosts"},
		{`^(node1:12.*INFO ).*rank 2 .*COMPLETE`, "${1}nccstep 1\n0xabc - Init COMPLETE", "", "NOTE [init-unfinished]"},
		{`\z`, "[2025-01-01 10:00:00] node0:10:90 [0] misc/socket.cc:49 (poll) NCCL WARN reset by peer", "", `warned "reset by peer"`},
	} {
		e.check(t, healthyLog())
	}
}

func TestHostsAreMendedThroughoutALongLog(t *testing.T) {
	const rounds = 3 * windowMessages / 24
	torn := strings.ReplaceAll(healthyLog(), "\nnode1:12:92 [0] NCCL INFO ncclComm", "\nloss0.5node1:12:92 [0] NCCL INFO ncclComm")
	wantProblems(t, examineLog(t, "job.log", strings.Repeat(torn, rounds), Hardware{}), "", fmt.Sprint(24*rounds, " log messages from 2 hosts"))
}

func TestRealDebugLog(t *testing.T) {
	log, err := os.ReadFile(topotest.Shared(t, "logs/nccl-debug-info-2x8xh100.log"))
	if err != nil {
		t.Fatal(err)
	}
	for _, e := range []edit{
		{"", "", "", "1 communicator, of up to 16 ranks"},
		{`^(worker-1:19401.*)/GDRDMA$`, "$1", "no-gdrdma", "on rank 9;"},
		{`^(worker-1.*) \[3\]mlx5_3:1/IB/SHARP`, "$1", "nic-missing", "misses mlx5_3:1"},
		{` \[3\]mlx5_3:1/IB/SHARP`, "", "nic-missing", "8 GPUs but uses 7 RDMA ports"},
		{`^.*rank 13 .*COMPLETE\n`, "", "", "on rank 13 of 16"},
	} {
		e.check(t, string(log))
	}
}

// benchmarkLog has one all-reduce of 1 GiB.
func benchmarkLog(device string, hosts, local int, busbw float64, wrong int) (log string) {
	ranks := hosts * local
	for rank := range ranks {
		log += fmt.Sprintf("#  Rank %2d Group  0 Pid 1 on node%d device  %d [0000:19:00] %s\n", rank, rank/local, rank%local, device)
	}
	algbw := busbw * float64(ranks) / float64(2*ranks-2)
	timing := fmt.Sprintf("%.1f %.2f %.2f %d", (1<<30)/algbw/1000, algbw, busbw, wrong)
	return log + "#  size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n" +
		"1073741824 268435456 float sum -1 " + timing + " " + timing + "\n"
}

func TestBenchmarks(t *testing.T) {
	const amd, nvidia = "AMD Instinct MI300X", "NVIDIA H100 80GB HBM3"
	const slowPort = "node0:10:90 [0] NCCL INFO NET/IB: [0] mlx5_0:uverbs0:1/IB provider=Mlx5 speed=100000 context=0x55\n"
	// byRail is 4 hosts under NCCL_TESTS_SPLIT_MASK=7.
	byRail := func(busbw float64) (log string) {
		for rank := range 32 {
			log += fmt.Sprintf("#  Rank %2d Group %2d Pid 1 on node%d device  %[2]d [0000:1%[2]d:00] %[4]s\n", rank, rank%8, rank/8, nvidia)
		}
		_, rows, _ := strings.Cut(benchmarkLog(nvidia, 4, 1, busbw, 0), "#  size")
		return log + "#  size" + rows
	}
	for _, c := range []struct {
		log             string
		hardware        Hardware
		checks, mention string
	}{
		{benchmarkLog(amd, 1, 8, 310, 0), Hardware{}, "", "310 GB/s at 1 GiB"},
		{benchmarkLog(amd, 1, 8, 200, 0), Hardware{}, "bandwidth", "8 MI300X should reach"},
		{benchmarkLog(amd, 1, 8, 30, 0), Hardware{}, "bandwidth", "speed of PCIe"},
		{benchmarkLog(amd, 1, 2, 45, 0), Hardware{}, "", "2 MI300X"},
		{benchmarkLog(amd, 1, 8, 310, 5), Hardware{}, "wrong-results", "elements were wrong"},
		{benchmarkLog(amd, 1, 8, 310, 5) + "\n16 4 float sum -1 9.50", Hardware{}, "wrong-results", "elements were wrong"},
		{benchmarkLog(nvidia, 4, 8, 340, 0), Hardware{}, "", "4 hosts with 3200 Gb/s each"},
		{benchmarkLog(nvidia, 4, 8, 90, 0), Hardware{}, "bandwidth", "GDRDMA"},
		{benchmarkLog(nvidia, 4, 8, 90, 0), Hardware{NetworkGbps: 800}, "", "800 Gb/s"},
		{benchmarkLog(nvidia, 2, 8, 450, 0), Hardware{}, "", "2 hosts"},
		{benchmarkLog(nvidia, 2, 8, 225, 0), Hardware{}, "bandwidth", "2 hosts"},
		{benchmarkLog("NVIDIA B200", 2, 8, 620, 0), Hardware{}, "", "2 hosts"},
		{benchmarkLog("NVIDIA B200", 2, 8, 310, 0), Hardware{}, "bandwidth", "2 hosts"},
		{benchmarkLog("NVIDIA B200", 4, 8, 350, 0), Hardware{}, "", "4 hosts"},
		{benchmarkLog("NVIDIA A100-SXM4-80GB", 2, 8, 187, 0), Hardware{}, "", "1600 Gb/s"},
		{benchmarkLog(nvidia, 128, 8, 210, 0), Hardware{}, "", "128 hosts"},
		{benchmarkLog(nvidia, 128, 8, 105, 0), Hardware{}, "bandwidth", "128 hosts"},
		{healthyLog() + benchmarkLog(nvidia, 4, 8, 85, 0), Hardware{}, "", "800 Gb/s each"},
		{healthyLog() + slowPort + benchmarkLog(nvidia, 4, 8, 22, 0), Hardware{}, "", "200 Gb/s each"},
		{healthyLog() + slowPort + benchmarkLog(nvidia, 4, 8, 11, 0), Hardware{}, "bandwidth", "200 Gb/s each"},

		{byRail(45), Hardware{}, "", "4 H100 on 4 hosts with 400 Gb/s each, in each of 8 groups"},
		{byRail(22), Hardware{}, "bandwidth", "8 groups"},
		{"NCCL_PROTO=LL\n" + benchmarkLog(amd, 1, 8, 120, 0), Hardware{}, "", "made with the protocol ll"},
		{"NCCL_ALGO=Ring\n" + benchmarkLog(amd, 1, 8, 120, 0), Hardware{}, "bandwidth", "should reach"},
		{"NCCL_P2P_DISABLE=0\n" + benchmarkLog(amd, 1, 8, 120, 0), Hardware{}, "bandwidth", "should reach"},
		{"h:1:1 [0] NCCL INFO NCCL_MAX_NCHANNELS set by environment to 2.\n" + benchmarkLog(amd, 1, 8, 40, 0), Hardware{}, "", "NCCL_MAX_NCHANNELS=2"},
		{"# nThread 1 nGpus 1 minBytes 8 maxBytes 8 warmup iters: 0 iters: 1 validation: 0\n" + benchmarkLog(amd, 1, 8, 90, 0), Hardware{}, "", "no warm-up"},
		{regexp.MustCompile(`device  \d`).ReplaceAllString(benchmarkLog(nvidia, 1, 4, 90, 0), "device 0"), Hardware{}, "", "ranks share GPUs"},
		{benchmarkLog("NVIDIA H100 PCIe", 1, 8, 20, 0), Hardware{}, "", "no figure for its GPUs"},
		{benchmarkLog("GPU", 1, 8, 20, 0), Hardware{GPU: "a100"}, "bandwidth", "8 A100"},
		{healthyLog() + benchmarkLog(amd, 1, 8, 200, 0), Hardware{}, "bandwidth", "all with GDRDMA"},
	} {
		wantProblems(t, examineLog(t, "all_reduce.log", c.log, c.hardware), c.checks, c.mention)
	}
}

func TestRealBenchmarksAreHealthy(t *testing.T) {
	files, _ := filepath.Glob(filepath.Join(topotest.Shared(t, "logs"), "*-tests-*.log"))
	for _, file := range files {
		r, err := ExamineLogs([]string{file}, Hardware{})
		if err != nil {
			t.Fatal(err)
		}
		wantProblems(t, r, "", "should reach")
	}
}

func FuzzLogs(f *testing.F) {
	f.Add(healthyLog())
	f.Add(benchmarkLog("MI300X", 2, 1, 10, 1))
	f.Add(nvidiaMatrix(2, func(int, int) string { return "NV18" }))
	f.Add("h:1:1 [0] NCCL INFO rank 7 nranks 0 - Init STARTNCCL WARN - Init COMPLETE")
	f.Fuzz(func(t *testing.T, text string) {
		var reports [2]*Report
		path := writeFile(t, "allreduce", text)
		for i := range reports {
			j := newJob()
			reports[i] = newReport()
			_ = reports[i].takeLog(path, j)
			reports[i].checkJob(j)
		}
		if first, second := reports[0].String(), reports[1].String(); first != second || strings.Contains(first, "%!") && !strings.Contains(text, "%") {
			t.Errorf("got\n%s\nand then\n%s", first, second)
		}
	})
}

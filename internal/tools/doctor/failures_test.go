package doctor

import (
	"fmt"
	"strings"
	"testing"
)

func TestFatalErrorsAreExplained(t *testing.T) {
	const completion = "NET/IB: Got completion from peer 192.0.2.2<4000> with "
	for _, c := range [][3]string{
		{completion + "status=12 opcode=0 len=0 vendor err 129 (Recv) hca mlx5_0", "rdma-error", "between node0:10 (adapter mlx5_0) and node1 (192.0.2.2)"},
		{completion + "error 12, opcode 0, len 0, vendor err 129", "rdma-error", "flapping"},
		{completion + "status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_SEND(0) vendor_err=129 hca mlx5_0", "rdma-error", "NCCL_IB_TIMEOUT"},
		{completion + "status=4 opcode=0 len=0 vendor err 81", "rdma-error", "ACS"},
		{completion + "status=1 opcode=0 len=0", "rdma-error", "an RDMA transfer failed"},
		{"Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", "rdma-memory", "ulimit -l"},
		{"Call to ibv_modify_qp failed with 110 Connection timed out, on dev mlx5_3:1", "rdma-error", "adapter mlx5_3"},
		{"Error while creating shared memory segment /dev/shm/nccl-a (size 9637888)", "shared-memory", "--shm-size"},
		{"Error: failed to extend /dev/shm/nccl-a to 9637892 bytes", "shared-memory", "--shm-size"},
		{"shoal: aborted: rank 3 exited. After that, rank 2 aborted this communicator", "shoal-error", "rank 3 exited"},
		{"Cuda failure 2 'out of memory'", "gpu-memory", "in node0:10"},
		{"Cuda failure 'an illegal memory access was encountered'", "gpu-error", "Xid"},
		{"Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000", "duplicate-gpu", "set_device"},
		{"Bootstrap : no socket interface found", "no-interface", "NCCL_SOCKET_IFNAME"},
		{"socketStartConnect: Connect to 172.17.0.1<51234> failed : No route to host", "unreachable", "and 172.17.0.1"},
		{"socketProgress: Connection closed by remote peer node1<40000>", "peer-gone", "between node0:10 and node1"},
		{"Cuda failure 'driver shutting down'", "", "warned"},
		{"NET/IB : mlx5_0:1 Got non-fatal async event: client reregistration(17)", "", "warned"},
	} {
		log := healthyLog() + "node1:12:12 [0] NCCL INFO Bootstrap : Using eth0:192.0.2.2<0>\nnode0:10:90 [0] net.cc:1 NCCL WARN " + c[0] + "\n"
		wantProblems(t, examineLog(t, "job.log", log, Hardware{}), c[1], c[2])
	}
}

func TestOnlyTheErrorNearestTheCauseIsAProblem(t *testing.T) {
	const closed = "socketProgress: Connection closed by remote peer 192.0.2.9<1>\n"
	log := "[rank3]: torch.distributed.DistBackendError: NCCL error in: ProcessGroupNCCL.cpp:3356, remote process exited\n"
	wantProblems(t, examineLog(t, "job.log", log, Hardware{}), "nccl-error", "NCCL_DEBUG=INFO")
	log += closed + closed + strings.Replace(closed, ".9", ".1", 1)
	wantProblems(t, examineLog(t, "job.log", log, Hardware{}), "peer-gone", "3 lines have this error, and 2 of them name 192.0.2.9")
	log += "[rank7]: Last error:\n[rank7]: Failed to CUDA calloc async 608 bytes\n"
	wantProblems(t, examineLog(t, "job.log", log, Hardware{}), "gpu-memory", "NOTE [peer-gone]")
}

func TestLinesThatRayHasFolded(t *testing.T) {
	line := func(rank int, id, end string) string {
		return fmt.Sprintf("(Worker pid=%d) node0:%[1]d:%[1]d [0] NCCL INFO ncclCommInitRank comm 0x55 rank %[1]d nranks 4 commId %s - Init %s\n", rank, id, end)
	}
	const others = " [repeated 3x across cluster]"
	started := line(0, "0xa", "START") + line(3, "0xa", "START"+others)
	wantProblems(t, examineLog(t, "job.log", started, Hardware{}), "init-unfinished", "never finished")
	for log, mention := range map[string]string{
		started + line(1, "0xa", "COMPLETE") + line(2, "0xa", "COMPLETE"+others): "as many inits ended as began",
		started + line(1, "0xb", "COMPLETE"):                                     "lines may merely be missing",
	} {
		wantProblems(t, examineLog(t, "job.log", log, Hardware{}), "", mention)
	}
}

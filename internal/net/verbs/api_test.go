package verbs

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"unsafe"
)

func TestDeclarationsMatchTheHeader(t *testing.T) {
	cmd := exec.Command("cc", "-fsyntax-only", "-x", "c", "-")
	if _, err := os.Stat("/usr/include/infiniband/verbs.h"); err != nil || cmd.Err != nil {
		t.Skip("needs a C compiler and verbs.h, from libibverbs-dev")
	}
	source := "#include <infiniband/verbs.h>\n"
	assert := func(expression string, want uintptr) {
		source += fmt.Sprintf("_Static_assert(%s %d, %[1]q);\n", expression, want)
	}
	for expression, want := range map[string]uintptr{
		"IBV_PORT_ACTIVE": portActive, "IBV_QPF_GRH_REQUIRED": portNeedsGlobal, "IBV_QPT_RC": reliableConnection,
		"IBV_ACCESS_LOCAL_WRITE": accessLocalWrite, "IBV_ACCESS_REMOTE_WRITE": accessRemoteWrite,
		"IBV_ACCESS_REMOTE_READ": accessRemoteRead, "IBV_ACCESS_RELAXED_ORDERING": accessRelaxed,
		"IBV_QPS_INIT": stateInit, "IBV_QPS_RTR": stateReadyToReceive, "IBV_QPS_RTS": stateReadyToSend,
		"IBV_WR_RDMA_WRITE": opWrite, "IBV_WR_RDMA_WRITE_WITH_IMM": opWriteImmediate, "IBV_WR_SEND": opSend,
		"IBV_WR_RDMA_READ": opRead, "IBV_SEND_SIGNALED": signalled,
		"IBV_WC_LOC_PROT_ERR": statusLocalProtection, "IBV_WC_WR_FLUSH_ERR": statusFlushed, "IBV_WC_REM_ACCESS_ERR": statusRemoteAccess,
		"IBV_WC_REM_OP_ERR": statusRemoteOperation, "IBV_WC_RETRY_EXC_ERR": statusRetriesExceeded,
		"IBV_EVENT_CQ_ERR": eventCQError, "IBV_EVENT_QP_FATAL": eventQPFatal, "IBV_EVENT_QP_REQ_ERR": eventQPRequest,
		"IBV_EVENT_QP_ACCESS_ERR": eventQPAccess, "IBV_EVENT_DEVICE_FATAL": eventDeviceFatal,
		"IBV_EVENT_PORT_ACTIVE": eventPortActive, "IBV_EVENT_PORT_ERR": eventPortDown,

		"IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS": fieldsInit,

		"IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER": fieldsReadyToReceive,

		"IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC": fieldsReadyToSend,
	} {
		assert("("+expression+") ==", want)
	}

	var (
		context verbsContext
		region  memoryRegion
		port    portAttributes
		initial qpInitAttributes
		address addressAttributes
		qp      qpAttributes
		data    piece
		send    sendRequest
		receive receiveRequest
		done    completion
		event   asyncEvent
	)
	assert("sizeof(struct ibv_port_attr) <=", unsafe.Sizeof(port))
	for name, size := range map[string]uintptr{
		"qp_init_attr": unsafe.Sizeof(initial), "ah_attr": unsafe.Sizeof(address), "qp_attr": unsafe.Sizeof(qp), "sge": unsafe.Sizeof(data),
		"send_wr": unsafe.Sizeof(send), "recv_wr": unsafe.Sizeof(receive), "wc": unsafe.Sizeof(done), "async_event": unsafe.Sizeof(event),
		"ece": unsafe.Sizeof(extensions{}),
	} {
		assert("sizeof(struct ibv_"+name+") ==", size)
	}
	for name, fields := range map[string]map[string]uintptr{
		"context": {
			"ops.poll_cq": unsafe.Offsetof(context.pollCQ), "ops.req_notify_cq": unsafe.Offsetof(context.notifyCQ),
			"ops.post_send": unsafe.Offsetof(context.postSend), "ops.post_recv": unsafe.Offsetof(context.postRecv),
			"async_fd": unsafe.Offsetof(context.asyncFD),
		},
		"comp_channel": {"fd": unsafe.Offsetof(completionChannel{}.fd)},
		"qp":           {"send_cq": unsafe.Offsetof(queuePair{}.cq), "qp_num": unsafe.Offsetof(queuePair{}.number)},
		"mr":           {"lkey": unsafe.Offsetof(region.localKey), "rkey": unsafe.Offsetof(region.remoteKey)},
		"port_attr": {
			"state": unsafe.Offsetof(port.state), "active_mtu": unsafe.Offsetof(port.activeMTU), "lid": unsafe.Offsetof(port.lid),
			"flags": unsafe.Offsetof(port.flags),
		},
		"qp_init_attr": {
			"send_cq": unsafe.Offsetof(initial.sendCQ), "recv_cq": unsafe.Offsetof(initial.recvCQ), "qp_type": unsafe.Offsetof(initial.kind),
			"cap.max_send_wr": unsafe.Offsetof(initial.sends), "cap.max_recv_wr": unsafe.Offsetof(initial.receives),
			"cap.max_send_sge": unsafe.Offsetof(initial.sendPieces), "cap.max_recv_sge": unsafe.Offsetof(initial.receivePieces),
		},
		"ah_attr": {
			"grh.dgid": unsafe.Offsetof(address.gid), "grh.sgid_index": unsafe.Offsetof(address.gidIndex),
			"grh.hop_limit": unsafe.Offsetof(address.hopLimit), "grh.traffic_class": unsafe.Offsetof(address.trafficClass),
			"dlid": unsafe.Offsetof(address.lid), "sl": unsafe.Offsetof(address.serviceLevel),
			"is_global": unsafe.Offsetof(address.global), "port_num": unsafe.Offsetof(address.port),
		},
		"qp_attr": {
			"qp_state": unsafe.Offsetof(qp.state), "path_mtu": unsafe.Offsetof(qp.mtu), "rq_psn": unsafe.Offsetof(qp.receivePSN),
			"sq_psn": unsafe.Offsetof(qp.sendPSN), "dest_qp_num": unsafe.Offsetof(qp.peerQP), "qp_access_flags": unsafe.Offsetof(qp.access),
			"ah_attr": unsafe.Offsetof(qp.address), "pkey_index": unsafe.Offsetof(qp.keyIndex), "max_rd_atomic": unsafe.Offsetof(qp.reads),
			"max_dest_rd_atomic": unsafe.Offsetof(qp.peerReads), "min_rnr_timer": unsafe.Offsetof(qp.notReadyTimer),
			"port_num": unsafe.Offsetof(qp.port), "timeout": unsafe.Offsetof(qp.timeout), "retry_cnt": unsafe.Offsetof(qp.retries),
			"rnr_retry": unsafe.Offsetof(qp.notReadyTries),
		},
		"sge": {"addr": unsafe.Offsetof(data.address), "length": unsafe.Offsetof(data.bytes), "lkey": unsafe.Offsetof(data.key)},
		"send_wr": {
			"wr_id": unsafe.Offsetof(send.id), "next": unsafe.Offsetof(send.next), "sg_list": unsafe.Offsetof(send.pieces),
			"num_sge": unsafe.Offsetof(send.count), "opcode": unsafe.Offsetof(send.opcode), "send_flags": unsafe.Offsetof(send.flags),
			"imm_data": unsafe.Offsetof(send.immediate), "wr.rdma.remote_addr": unsafe.Offsetof(send.remoteAddress),
			"wr.rdma.rkey": unsafe.Offsetof(send.remoteKey),
		},
		"recv_wr": {
			"wr_id": unsafe.Offsetof(receive.id), "next": unsafe.Offsetof(receive.next), "sg_list": unsafe.Offsetof(receive.pieces),
			"num_sge": unsafe.Offsetof(receive.count),
		},
		"wc": {
			"wr_id": unsafe.Offsetof(done.id), "status": unsafe.Offsetof(done.status), "vendor_err": unsafe.Offsetof(done.vendorError),
			"imm_data": unsafe.Offsetof(done.immediate),
		},
		"async_event": {"element": unsafe.Offsetof(event.subject), "event_type": unsafe.Offsetof(event.kind)},
	} {
		for field, offset := range fields {
			assert("offsetof(struct ibv_"+name+", "+field+") ==", offset)
		}
	}
	cmd.Stdin = strings.NewReader(source)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}

package ucx

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"
	"unsafe"

	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/net/verbs"
)

func TestDeclarationsMatchTheHeaders(t *testing.T) {
	include := "/usr/include"
	if library := cmp.Or(os.Getenv("SHOAL_UCX"), os.Getenv("SHOAL_TEST_RDMA_UCX")); library != "" {
		include = filepath.Join(filepath.Dir(library), "..", "include")
	}
	if _, err := os.Stat(filepath.Join(include, "ucp/api/ucp.h")); err != nil {
		t.Skip("needs UCX's headers: in /usr/include, or beside the library that SHOAL_UCX names")
	}
	var endpoint endpointParams
	source := "#include <stddef.h>\n#include <ucp/api/ucp.h>\n"
	for expression, want := range map[string]any{
		"UCP_PARAM_FIELD_FEATURES ==": fieldFeatures, "UCP_FEATURE_TAG ==": featureTag, "UCP_FEATURE_WAKEUP ==": featureWakeup,
		"UCP_ATTR_FIELD_MEMORY_TYPES ==": fieldMemoryTypes, "1 << UCS_MEMORY_TYPE_CUDA ==": memoryCUDA,
		"1 << UCS_MEMORY_TYPE_ROCM ==": memoryROCm, "UCP_WORKER_PARAM_FIELD_THREAD_MODE ==": fieldThreadMode,
		"UCS_THREAD_MODE_SERIALIZED ==": threadSerialized, "UCP_EP_PARAM_FIELD_REMOTE_ADDRESS ==": fieldAddress,
		"UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE ==": fieldErrorMode, "UCP_EP_PARAM_FIELD_ERR_HANDLER ==": fieldErrorHandler,
		"UCP_ERR_HANDLING_MODE_PEER ==": errorModePeer, "UCP_OP_ATTR_FIELD_FLAGS ==": fieldFlags,
		"UCP_OP_ATTR_FLAG_NO_IMM_CMPL ==": neverImmediately, "UCP_EP_CLOSE_FLAG_FORCE ==": closeByForce,
		"UCS_INPROGRESS ==": inProgress, "UCS_ERR_BUSY ==": busy, "UCS_ERR_LAST ==": lastError,

		"sizeof(ucs_status_t) ==":        unsafe.Sizeof(busy),
		"sizeof(ucp_params_t) <=":        unsafe.Sizeof(contextParams{}),
		"sizeof(ucp_context_attr_t) <=":  unsafe.Sizeof(contextAttributes{}),
		"sizeof(ucp_worker_params_t) <=": unsafe.Sizeof(workerParams{}),
		"sizeof(ucp_ep_params_t) <=":     unsafe.Sizeof(endpoint),
		"sizeof(ucp_request_param_t) <=": unsafe.Sizeof(requestParams{}),
		"sizeof(ucp_tag_recv_info_t) ==": unsafe.Sizeof(receiveInfo{}),

		"offsetof(ucp_params_t, features) ==":           unsafe.Offsetof(contextParams{}.features),
		"offsetof(ucp_context_attr_t, memory_types) ==": unsafe.Offsetof(contextAttributes{}.memoryTypes),
		"offsetof(ucp_worker_params_t, thread_mode) ==": unsafe.Offsetof(workerParams{}.threadMode),
		"offsetof(ucp_ep_params_t, address) ==":         unsafe.Offsetof(endpoint.address),
		"offsetof(ucp_ep_params_t, err_mode) ==":        unsafe.Offsetof(endpoint.errorMode),
		"offsetof(ucp_ep_params_t, err_handler.cb) ==":  unsafe.Offsetof(endpoint.handler),
		"offsetof(ucp_ep_params_t, err_handler.arg) ==": unsafe.Offsetof(endpoint.argument),
		"offsetof(ucp_request_param_t, flags) ==":       unsafe.Offsetof(requestParams{}.flags),
		"offsetof(ucp_tag_recv_info_t, length) ==":      unsafe.Offsetof(receiveInfo{}.bytes),
	} {
		source += fmt.Sprintf("_Static_assert(%s %d, %[1]q);\n", expression, want)
	}
	source += fmt.Sprintf(`#if UCP_API_MINOR >= 14
_Static_assert(UCP_EP_ATTR_FIELD_TRANSPORTS == %d && offsetof(ucp_ep_attr_t, transports.entries) == %d &&
	offsetof(ucp_ep_attr_t, transports.entry_size) == %d && offsetof(ucp_transport_entry_t, device_name) == %d, "ucp_ep_attr_t");
#endif
`, fieldTransports, unsafe.Offsetof(endpointAttributes{}.entries), unsafe.Offsetof(endpointAttributes{}.entryBytes), unsafe.Offsetof(transportEntry{}.device))
	cmd := exec.Command("cc", "-fsyntax-only", "-I", include, "-x", "c", "-")
	if cmd.Err != nil {
		t.Skip("needs a C compiler")
	}
	cmd.Stdin = strings.NewReader(source)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}

// manyPorts has RoCE ports whose IPv6 GIDs differ in their index, one that is down, and one of InfiniBand.
func manyPorts() fstest.MapFS {
	sysfs := fstest.MapFS{}
	for name, files := range map[string]map[string]string{
		"roce0": {"gids/3": "::ffff:10.0.0.1", "gids/5": "fd00::1"}, "roce1": {"gids/3": "::ffff:10.0.1.1", "gids/7": "fd00::2"},
		"roce2": {"state": "1: DOWN"}, "ib0": {"link_layer": "InfiniBand"},
	} {
		files["state"], files["link_layer"] = cmp.Or(files["state"], "4: ACTIVE"), cmp.Or(files["link_layer"], "Ethernet")
		for file, text := range files {
			sysfs["class/infiniband/"+name+"/ports/1/"+file] = &fstest.MapFile{Data: []byte(text)}
		}
	}
	return sysfs
}

func TestDataStaysOnRDMAWithTheRightGID(t *testing.T) {
	const forMPI, rdma = "UCX_TLS=tcp UCX_NET_DEVICES=eth0 ", "TLS:^tcp,sm,self,cuda,rocm]"
	for _, test := range []struct {
		variables, want string
		minor           int
		bare            bool
	}{
		{variables: forMPI, want: "map[NET_DEVICES:ib0:1,roce0:1,roce1:1 " + rdma},
		{variables: "UCX_NET_DEVICES=roce1:1,roce2:1,eth0", want: "map[NET_DEVICES:roce1:1 " + rdma},
		{variables: "UCX_NET_DEVICES=roce1:1 NCCL_IB_HCA=ib NCCL_IB_GID_INDEX=3", want: "map[NET_DEVICES:ib0:1 " + rdma},
		{variables: forMPI + "NCCL_UCX_TLS=rc_x,cuda NCCL_IB_HCA=ib", want: "map[NET_DEVICES:ib0:1 TLS:rc_x]"},
		{variables: forMPI + "SHOAL_UCX_TLS=tcp", want: "map[TLS:tcp]"},
		{variables: forMPI, bare: true, want: "map[TLS:tcp]"},
		{variables: "NCCL_IB_HCA=ib", bare: true, want: "no RDMA adapter"},
		{variables: "NCCL_IB_HCA=roce2", want: "roce2:1 is DOWN"},
		{variables: "NCCL_IB_HCA=mlx", want: "leaves none"},
		{variables: "NCCL_IB_HCA=roce NCCL_IB_GID_INDEX=3 NCCL_IB_TC=0x6a NCCL_IB_SL=2", want: "map[IB_GID_INDEX:3 IB_SL:2 IB_TRAFFIC_CLASS:106 NET_DEVICES:roce0:1,roce1:1 "},
		{variables: "NCCL_IB_HCA=roce1 NCCL_IB_ADDR_FAMILY=AF_INET6", want: "IB_GID_INDEX:7"},
		{variables: "NCCL_IB_HCA=roce NCCL_IB_ADDR_FAMILY=AF_INET6", want: "roce0:1 needs 5 and roce1:1 needs 7"},
		{variables: "NCCL_IB_GID_INDEX=3", want: "ib0:1 needs 0 and roce0:1 needs 3"},
		{variables: "NCCL_IB_HCA=roce NCCL_IB_GID_INDEX=5", want: "roce1:1: NCCL_IB_GID_INDEX=5 names an empty entry"},
		{variables: "NCCL_IB_HCA=roce NCCL_IB_GID_INDEX=3", minor: 16, want: "set UCX_IB_GID_INDEX=3 too"},
		{variables: "NCCL_IB_HCA=roce NCCL_IB_GID_INDEX=3 UCX_IB_GID_INDEX=3", minor: 16, want: "map[NET_DEVICES:roce0:1,roce1:1 "},
	} {
		environment := map[string]string{}
		for variable := range strings.FieldsSeq(test.variables) {
			name, value, _ := strings.Cut(variable, "=")
			environment[name] = value
		}
		cfg, err := config.LoadFrom(func(name string) (string, bool) { return environment[name], true })
		if err != nil {
			t.Fatal(err)
		}
		h := host{manyPorts(), func(name string) string { return environment[name] }, cmp.Or(test.minor, takesGIDIndex)}
		if test.bare {
			h.sysfs = fstest.MapFS{}
		}
		s, err := h.setUp(cfg)
		got := fmt.Sprint(s.settings)
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, test.want) {
			t.Errorf("%s gave %s, want %s", test.variables, got, test.want)
		}
	}
}

func TestAnEndpointWithoutRDMAIsRefused(t *testing.T) {
	worker := &Transport{Options: Options{Config: config.Default()}, setup: setup{ports: []verbs.Port{{Adapter: "roce0", Number: 1}}}}
	tcp, rdma := route{"tcp", "eth0"}, route{"rc_verbs", "roce0:1"}
	if err := worker.checkRoutes(1, []route{tcp, rdma}); err != nil {
		t.Error(err)
	}
	if err := worker.checkRoutes(1, []route{tcp}); err == nil || !strings.Contains(err.Error(), "tcp/eth0, and none of the RDMA ports [roce0:1]") {
		t.Errorf("TCP alone gave %v", err)
	}
}

func TestGPUTransportsAreLeftOut(t *testing.T) {
	for list, want := range map[string]string{
		"": "^cuda,rocm", "all": "^cuda,rocm", "^sm": "^sm,cuda,rocm", "rc,cuda_copy,gdr_copy,tcp,rocm": "rc,tcp",
	} {
		if got := withoutGPUs(list); got != want {
			t.Errorf("%q became %q, want %q", list, got, want)
		}
	}
}

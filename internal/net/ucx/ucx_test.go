package ucx

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"
	"unsafe"

	"github.com/shoal/shoal/internal/config"
)

func TestDeclarationsMatchTheHeaders(t *testing.T) {
	include := "/usr/include"
	if library := os.Getenv("SHOAL_UCX"); library != "" {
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
	cmd := exec.Command("cc", "-fsyntax-only", "-I", include, "-x", "c", "-")
	if cmd.Err != nil {
		t.Skip("needs a C compiler")
	}
	cmd.Stdin = strings.NewReader(source)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}

func TestNCCLSettingsCarryOver(t *testing.T) {
	adapters := fstest.MapFS{"mlx5_1/ports/1": {}, "mlx5_1/ports/2": {}, "mlx5_10/ports/1": {}, "bnxt_re0/ports/1": {}}
	for filter, want := range map[string]string{
		"mlx5":               "mlx5_1:1,mlx5_1:2,mlx5_10:1",
		"=mlx5_1":            "mlx5_1:1,mlx5_1:2",
		"mlx5_1:1":           "mlx5_1:1,mlx5_10:1",
		"^=mlx5_1:2,mlx5_10": "bnxt_re0:1,mlx5_1:1",
		"=mlx5":              "",
	} {
		environment := map[string]string{"NCCL_IB_HCA": filter, "NCCL_IB_GID_INDEX": "3", "NCCL_IB_TC": "0x6a"}
		cfg, err := config.LoadFrom(func(name string) (string, bool) { return environment[name], true })
		if err != nil {
			t.Fatal(err)
		}
		got, err := carryOver(cfg, adapters)
		if want == "" && (err == nil || !strings.Contains(err.Error(), "NCCL_IB_HCA")) ||
			want != "" && (got["NET_DEVICES"] != want || got["IB_GID_INDEX"] != "3" || got["IB_TRAFFIC_CLASS"] != "106") {
			t.Errorf("%s gave %v, %v", filter, got, err)
		}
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

package doctor

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/topo"
	"github.com/shoal/shoal/internal/topo/topotest"
)

const mi300x, mi210 = 90402, 90010

// newHost makes the sysfs of four AMD GPUs, each under a switch with a NIC. GPU k is at 0000:k2:00.0, from k = 1.
func newHost(t *testing.T, target int, linked func(a, b int) bool) topotest.Tree {
	tree := topotest.NewTree(t)
	const nodes = "class/kfd/kfd/topology/nodes/"
	tree.Write(nodes+"0", "properties", "cpu_cores_count 8")
	for k := 1; k <= 4; k++ {
		under := fmt.Sprintf("0000:00:0%d.0/0000:%[1]d0:00.0/0000:%[1]d1:", k)
		tree.PCI(under+"00.0/"+gpuAt(k), 0x120000, topo.AMD, k/3)
		tree.PCI(fmt.Sprintf("%s01.0/0000:%d3:00.0", under, k), 0x020700, 0x15b3, k/3)
		tree.NIC(fmt.Sprintf("0000:%d3:00.0", k), fmt.Sprint("ib", k), fmt.Sprint("mlx5_", k), 400)
		tree.Write("bus/pci/devices/"+gpuAt(k), "xgmi_error", "0", "ras/xgmi_wafl_err_count", "ue: 0\nce: 0", "iommu_group/type", "identity")
		tree.Write(fmt.Sprint(nodes, k), "properties", fmt.Sprintf(
			"simd_count 1216\nsimd_per_cu 4\nnum_xcc 8\nvendor_id 4098\ngfx_target_version %d\nlocation_id %d", target, (k<<4|2)<<8))
		for peer := 1; peer <= 4; peer++ {
			if peer != k && linked(k, peer) {
				tree.Write(fmt.Sprint(nodes, k, "/io_links/", peer), "properties", fmt.Sprint("type 11\nweight 15\nnode_to ", peer))
			}
		}
	}
	return tree
}

func gpuAt(k int) string { return fmt.Sprintf("0000:%d2:00.0", k) }

func mesh(int, int) bool { return true }

func writeFile(t testing.TB, name, text string) string {
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// wantProblems checks that exactly these checks raise problems, and that the report has the mention.
func wantProblems(t *testing.T, r *Report, checks, mention string) {
	t.Helper()
	var got []string
	for _, f := range r.Findings {
		if f.Severity == Problem {
			got = append(got, f.Check)
		}
		if f.Cause == "" || f.Fix == "" {
			t.Errorf("%+v lacks a cause or a fix", f)
		}
	}
	slices.Sort(got)
	if strings.Join(slices.Compact(got), " ") != checks || !strings.Contains(r.String(), mention) {
		t.Errorf("want the problems [%s] and a mention of %q, got:\n%v", checks, mention, r)
	}
}

func examine(t *testing.T, p Patient) *Report {
	t.Helper()
	r, _, err := ExamineMachine(p)
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func TestLinks(t *testing.T) {
	const fineGrain = "HSA_FORCE_FINE_GRAIN_PCIE=1"
	without := func(x, y int) func(a, b int) bool {
		return func(a, b int) bool { return min(a, b) != x || max(a, b) != y }
	}
	bridged := func(a, b int) bool { return a/3 == b/3 }
	for name, c := range map[string]struct {
		target                    int
		linked                    func(a, b int) bool
		variable, checks, mention string
	}{
		"healthy":          {mi300x, mesh, "", "", "4 GPUs: gfx942"},
		"one link down":    {mi300x, without(2, 4), "", "link-down", "1 pair of GPUs fell from xGMI to PCIe, and the slowest link sets the pace of a collective: 0000:22:00.0 <-> 0000:42:00.0"},
		"down one way":     {mi210, func(a, b int) bool { return a != 3 || b != 1 }, "", "link-down", "0000:12:00.0 <-> 0000:32:00.0"},
		"down in a bridge": {mi210, without(1, 2), "", "link-down", "1 pair"},
		"one GPU cut off":  {mi210, func(a, b int) bool { return a != 4 && b != 4 }, fineGrain, "link-down", "3 pairs"},
		"board in halves":  {mi300x, bridged, fineGrain, "link-down", "4 pairs"},
		"ring":             {mi210, func(a, b int) bool { return (a+b)%2 == 1 }, "", "", ""},
		"bridged pairs":    {mi210, bridged, fineGrain, "", ""},
		"no fine grain":    {mi210, bridged, "", "fine-grain", "export " + fineGrain},
		"no peer access":   {mi210, bridged, "NCCL_P2P_DISABLE=1", "", ""},
	} {
		t.Run(name, func(t *testing.T) {
			wantProblems(t, examine(t, Patient{Sysfs: newHost(t, c.target, c.linked).Root, Environ: []string{c.variable}}), c.checks, c.mention)
		})
	}
}

func TestDriverFiles(t *testing.T) {
	for _, c := range []struct {
		file, text      string
		linkErrors      bool
		checks, mention string
	}{
		{"xgmi_error", "0", true, "", "Read and cleared xgmi_error on 4 GPUs"},
		{"xgmi_error", "2", true, "link-errors", "GPU 0000:32:00.0 had xGMI link errors"},
		{"xgmi_error", "2", false, "", "use --link-errors"},
		{"ras/xgmi_wafl_err_count", "ue: 3\nce: 0", false, "link-errors", "3 uncorrected"},
		{"ras/xgmi_wafl_err_count", "ue: 0\nce: 10", false, "", "10 corrected"},
		{"iommu_group/type", "DMA-FQ", false, "iommu", "iommu=pt"},
	} {
		host := newHost(t, mi300x, mesh)
		host.Write("bus/pci/devices/"+gpuAt(3), c.file, c.text)
		wantProblems(t, examine(t, Patient{Sysfs: host.Root, LinkErrors: c.linkErrors}), c.checks, c.mention)
	}
}

func TestVariables(t *testing.T) {
	host := newHost(t, mi300x, mesh)
	machine, err := topo.ReadSysfs(host.Root)
	if err != nil {
		t.Fatal(err)
	}
	topology := func(pairs ...string) string {
		return "NCCL_TOPO_FILE=" + writeFile(t, "topo.xml", strings.NewReplacer(pairs...).Replace(string(machine.XML())))
	}
	const nvidia = `<system version="1"><cpu numaid="0"><pci busid="0000:12:00.0" class="0x030200" vendor="0x10de"><gpu sm="90"/></pci></cpu></system>`
	for _, c := range []struct{ variables, checks, mention string }{
		{topology(), "", ""},
		{topology("0000:42:", "0000:e2:"), "topology-file", "from another machine: this one has no device at 0000:e2:00.0"},
		{topology("gfx942", "gfx90a"), "topology-file", "it has a gfx90a"},
		{topology(`version="2"`, `version="1"`), "topology-file", "RCCL takes only version 2"},
		{"NCCL_TOPO_FILE=" + writeFile(t, "topo.xml", nvidia), "topology-file", "another vendor"},
		{"NCCL_TOPO_FILE=/no/such.xml", "topology-file", "/no/such.xml"},

		{"HIP_VISIBLE_DEVICES=0,1 CUDA_VISIBLE_DEVICES=0,1", "", ""},
		{"HIP_VISIBLE_DEVICES=0,1 CUDA_VISIBLE_DEVICES=2,3", "visible-devices", "disagree"},
		{"ROCR_VISIBLE_DEVICES=2,3 HIP_VISIBLE_DEVICES=0,1", "", ""},
		{"ROCR_VISIBLE_DEVICES=2,3 HIP_VISIBLE_DEVICES=2,3", "visible-devices", "ROCR_VISIBLE_DEVICES leaves only 2"},

		{"PYTORCH_ROCM_ARCH=gfx90a;gfx942:xnack-", "", ""},
		{"PYTORCH_ROCM_ARCH=gfx9-4-generic", "", ""},
		{"PYTORCH_ROCM_ARCH=gfx90a;gfx9-generic", "rocm-arch", "PYTORCH_ROCM_ARCH='gfx942'"},
		{"PYTORCH_ROCM_ARCH=MI300X", "rocm-arch", "not a target"},

		{"NCCL_IB_HCA=mlx5", "", ""},
		{"NCCL_IB_HCA==mlx5_1:1,mlx5_2,mlx5_3,mlx5_4", "", ""},
		{"NCCL_IB_HCA=mlx5,bnxt_re0", "hca-missing", "names bnxt_re0"},
		{"NCCL_IB_HCA==mlx5", "hca-missing", "NCCL_IB_HCA==mlx5_1:1,mlx5_2:1,mlx5_3:1,mlx5_4:1"},
		{"NCCL_IB_HCA=^mlx5_2", "hca-distant hca-missing", "misses mlx5_2:1"},
		{"NCCL_IB_HCA=mlx5_1,mlx5_2", "hca-distant hca-missing", "0000:32:00.0 to mlx5_1:1 (SYS) instead of mlx5_3:1 (PIX)"},

		{"NCCL_SOCKET_IFNAME=eth0 NCCL_DEBUG=INFO", "", ""},
		{"NCCL_SOCKET_IFNAM=eth0", "misspelt", "did you mean NCCL_SOCKET_IFNAME?"},
		{"NCCL_BUFFSIZE=1", "", "NCCL_BUFFSIZE has no effect"},
		{"NCCL_DEBUG_SUBSYS=NET", "", "NCCL_DEBUG=INFO"},
		{"NCCL_ALGO=rnig", "bad-value", "dda-flat"},
		{"NCCL_TUNER_CONFIG_FILE=" + writeFile(t, "rules", "allreduce,1\n"), "bad-value", "rules:1"},
	} {
		wantProblems(t, examine(t, Patient{Sysfs: host.Root, Environ: strings.Fields(c.variables)}), c.checks, c.mention)
	}
	host.Write("class/infiniband/mlx5_4/ports/1", "state", "1: DOWN")
	wantProblems(t, examine(t, Patient{Sysfs: host.Root, Environ: []string{"NCCL_IB_HCA=mlx5"}}), "hca-down", "mlx5_4:1")
}

func TestRealMachinesAreHealthy(t *testing.T) {
	files, _ := filepath.Glob(filepath.Join(topotest.Shared(t, "topology"), "*.xml"))
	for _, file := range files {
		environ := []string{"HSA_FORCE_FINE_GRAIN_PCIE=1", "NCCL_TOPO_FILE=" + file}
		t.Run(filepath.Base(file), func(t *testing.T) { wantProblems(t, examine(t, Patient{File: file, Environ: environ}), "", "") })
	}
	for name, checks := range map[string]string{"kfd-mi300x-cpx": "", "kfd-mi210-two-hives": "fine-grain"} {
		tree := topotest.NewTree(t)
		tree.Unpack(name)
		wantProblems(t, examine(t, Patient{Sysfs: tree.KFD()}), checks, "")
	}
}

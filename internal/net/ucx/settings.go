package ucx

import (
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/config"
)

// adapterDir lists the RDMA adapters.
const adapterDir = "/sys/class/infiniband"

// carryOver returns the UCX settings that NCCL's stand for, without the prefix UCX_.
func carryOver(cfg *config.Config, adapters fs.FS) (map[string]string, error) {
	settings := map[string]string{}
	if cfg.IBGIDIndex != "" {
		settings["IB_GID_INDEX"] = cfg.IBGIDIndex
	}
	if cfg.IBTrafficClass != "" {
		settings["IB_TRAFFIC_CLASS"] = cfg.IBTrafficClass
	}
	if cfg.IBHCA == "" {
		return settings, nil
	}
	ports := listPorts(adapters)
	chosen := ChoosePorts(cfg.IBHCA, ports)
	if len(chosen) == 0 {
		return nil, fmt.Errorf("%s=%q leaves none of this host's RDMA ports %v; change or unset it", cfg.Spelling("SHOAL_IB_HCA"), cfg.IBHCA, ports)
	}
	settings["NET_DEVICES"] = strings.Join(chosen, ",")
	return settings, nil
}

func listPorts(adapters fs.FS) []string {
	ports, _ := fs.Glob(adapters, "*/ports/*") // the pattern is well formed
	for i, path := range ports {
		ports[i] = strings.Replace(path, "/ports/", ":", 1)
	}
	return ports
}

// Ports returns the RDMA ports of this host that the settings allow, such as mlx5_0:1.
func Ports(cfg *config.Config) []string {
	ports := listPorts(os.DirFS(adapterDir))
	if cfg.IBHCA == "" {
		return ports
	}
	return ChoosePorts(cfg.IBHCA, ports)
}

// withoutGPUs takes the GPUs' transports out of a UCX_TLS list. With them, UCX calls the GPU's driver even for host
// memory, and such a call can wait for the kernel that is waiting for UCX.
func withoutGPUs(list string) string {
	const gpus = "cuda,rocm"
	if strings.HasPrefix(list, "^") {
		return list + "," + gpus
	}
	kept := slices.DeleteFunc(strings.Split(list, ","), func(name string) bool {
		return name == "" || strings.HasPrefix(name, "cuda") || strings.HasPrefix(name, "rocm") || name == "gdr_copy"
	})
	if len(kept) == 0 || slices.Contains(kept, "all") {
		return "^" + gpus
	}
	return strings.Join(kept, ",")
}

// ChoosePorts filters names such as mlx5_0:1 by NCCL's [^][=]adapter[:port],... in which an adapter is a
// prefix unless there is the =.
func ChoosePorts(filter string, ports []string) []string {
	filter, exclude := strings.CutPrefix(filter, "^")
	filter, exact := strings.CutPrefix(filter, "=")
	return slices.DeleteFunc(slices.Clone(ports), func(name string) bool {
		adapter, port, _ := strings.Cut(name, ":")
		return exclude == slices.ContainsFunc(strings.Split(filter, ","), func(entry string) bool {
			fields := strings.Split(strings.TrimSpace(entry), ":")
			named := adapter == fields[0] || !exact && fields[0] != "" && strings.HasPrefix(adapter, fields[0])
			return named && (len(fields) == 1 || fields[1] == "" || fields[1] == port)
		})
	})
}

package ucx

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"

	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/net/verbs"
)

const (
	// onlyRDMA lists what to exclude, because UCX warns of each transport that is asked for and missing.
	onlyRDMA = "^tcp,sm,self"
	// UCX before this minor version accepts IB_GID_INDEX from a program, and then ignores it.
	takesGIDIndex = 17
)

// host is what decides UCX's settings, apart from Shoal's own.
type host struct {
	sysfs  fs.FS
	getenv func(string) string
	minor  int // of UCX's version
}

// setup is how UCX is to run.
type setup struct {
	// settings override UCX's variables, whose names they have without the prefix.
	settings map[string]string
	// ports must carry all data. There are none where RDMA is not expected.
	ports []verbs.Port
}

// setUp keeps data on RDMA where the host has it. Job scripts set UCX_TLS=tcp and UCX_NET_DEVICES=eth0 for their MPI.
func (h host) setUp(cfg *config.Config) (s setup, err error) {
	s.settings = map[string]string{}
	transports := cmp.Or(cfg.UCXTransports, onlyRDMA)
	if allowsRDMA(transports) {
		s.ports, err = verbs.AllowedPorts(cfg, h.sysfs)
	}
	switch {
	case errors.Is(err, verbs.ErrNoAdapter) && cfg.IBHCA == "":
		transports = cmp.Or(cfg.UCXTransports, h.getenv("UCX_TLS"))
	case errors.Is(err, verbs.ErrNoAdapter):
		return s, fmt.Errorf("%s=%q names RDMA ports, but %w", cfg.Spelling("SHOAL_IB_HCA"), cfg.IBHCA, err)
	case err != nil:
		return s, err
	}
	if !cfg.UCXDeviceMemory {
		transports = withoutGPUs(transports)
	}
	s.settings["TLS"] = cmp.Or(transports, "all")
	if s.ports == nil {
		return s, nil
	}
	named := strings.Split(h.getenv("UCX_NET_DEVICES"), ",")
	if both := slices.DeleteFunc(slices.Clone(s.ports), func(p verbs.Port) bool { return !slices.Contains(named, p.String()) }); len(both) > 0 {
		s.ports = both
	}
	s.settings["NET_DEVICES"] = strings.Join(verbs.Names(s.ports), ",")
	if cfg.IBTrafficClass != "" {
		s.settings["IB_TRAFFIC_CLASS"] = cfg.IBTrafficClass
	}
	if cfg.IBServiceLevel != 0 {
		s.settings["IB_SL"] = strconv.Itoa(cfg.IBServiceLevel)
	}
	index, err := h.gidIndex(cfg, s.ports)
	if index != "" {
		s.settings["IB_GID_INDEX"] = index
	}
	return s, err
}

// gidIndex returns "" to leave the choice to UCX, which by default makes the same as NCCL. UCX has one index for all
// ports, and drops each port whose entry there is empty, on InfiniBand too.
func (h host) gidIndex(cfg *config.Config, ports []verbs.Port) (string, error) {
	if !cfg.SteersGID() || !slices.ContainsFunc(ports, func(p verbs.Port) bool { return p.Link == verbs.Ethernet }) {
		return "", nil
	}
	var index int
	for i, p := range ports {
		gid, err := p.GID(cfg)
		if err != nil {
			return "", err
		}
		if i > 0 && gid.Index != index {
			return "", fmt.Errorf("UCX takes one GID index, but %v needs %d and %v needs %d; name ports that agree in NCCL_IB_HCA, or set SHOAL_NET=verbs",
				ports[0], index, p, gid.Index)
		}
		index = gid.Index
	}
	switch text := strconv.Itoa(index); {
	case h.minor >= takesGIDIndex:
		return text, nil
	case h.getenv("UCX_IB_GID_INDEX") == text:
		return "", nil
	}
	return "", fmt.Errorf("UCX 1.%d does not take a GID index from a program; set UCX_IB_GID_INDEX=%d too, install UCX 1.%d or later, or set SHOAL_NET=verbs",
		h.minor, index, takesGIDIndex)
}

// allowsRDMA reads a list in the form of UCX_TLS.
func allowsRDMA(list string) bool {
	list, excludes := strings.CutPrefix(list, "^")
	names := strings.Split(list, ",")
	if excludes {
		return !slices.Contains(names, "ib")
	}
	return slices.ContainsFunc(names, func(name string) bool {
		family, _, _ := strings.Cut(strings.TrimPrefix(name, `\`), "_")
		return slices.Contains([]string{"all", "ib", "rc", "dc", "ud"}, family)
	})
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

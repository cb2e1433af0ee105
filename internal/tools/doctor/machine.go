package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/topo"
)

// Patient says which machine to examine: this one, unless Sysfs or File is given.
type Patient struct {
	Sysfs   string // a copy of /sys, or of KFD's topology folder
	File    string // a topology file
	Environ []string
	// LinkErrors allows reading the counters that reading clears.
	LinkErrors bool
}

// examination holds what all checks of a machine look at.
type examination struct {
	*Report
	Patient
	settings config.Review
	found    *topo.Machine
	root     string // of sysfs; "" if the machine was read from less
	// placed is the machine as a job sees it, with a good topology file laid over it.
	placed *topo.Machine
}

// ExamineMachine checks a machine and its settings. It also returns the machine as a job would see it.
func ExamineMachine(p Patient) (*Report, *topo.Machine, error) {
	e := &examination{Report: newReport(), Patient: p, settings: config.Examine(p.Environ)}
	hosts, err := e.read()
	if err != nil {
		return nil, nil, err
	}
	if len(hosts) < 2 {
		e.examine()
		return e.Report, e.placed, nil
	}
	all := newReport()
	for _, host := range hosts {
		e.Report, e.found = newReport(), host.Machine
		e.examine()
		all.include(host.Name, e.Report)
	}
	return all, e.placed, nil
}

// include adds the report of one host of several.
func (r *Report) include(host string, of *Report) {
	for _, fact := range of.Facts {
		r.state("%s: %s", host, fact)
	}
	for _, f := range of.Findings {
		r.Add(f.Severity, f.Check, host+": "+f.Cause, f.Fix)
	}
}

func (e *examination) examine() {
	e.placed = e.found
	e.describe()
	for _, check := range []func(){
		e.checkLinks, e.checkLinkErrors, e.checkTopologyFile, e.checkIOMMU, e.checkAdapters,
		e.checkVisibleDevices, e.checkROCmArch, e.checkFineGrain, e.checkVariables,
	} {
		check()
	}
}

// read loads the machine to examine. For a file it loads the first host, and returns all of them.
func (e *examination) read() (hosts []topo.Host, err error) {
	switch {
	case e.File != "":
		if hosts, err = topo.ReadHosts(e.File); err == nil {
			e.found = hosts[0].Machine
		}
	case e.Sysfs == "":
		var missing error
		e.root = topo.SysfsRoot
		e.found, missing = topo.Discover(e.root, topo.NVMLLibrary)
		if missing != nil && len(e.found.GPUs) > 0 {
			e.Add(Note, "discovery", missing.Error(), "check that the GPU's driver is loaded, and that this user may use it")
		}
	case exists(e.Sysfs, "class") || exists(e.Sysfs, "bus"):
		e.root = e.Sysfs
		e.found, err = topo.ReadSysfs(e.root)
	default:
		e.found, err = topo.ReadKFD(e.Sysfs)
	}
	return hosts, err
}

func exists(path ...string) bool {
	_, err := os.Stat(filepath.Join(path...))
	return !errors.Is(err, os.ErrNotExist)
}

func readText(path ...string) (string, error) {
	text, err := topo.ReadAttribute(filepath.Join(path...))
	return strings.TrimSpace(text), err
}

// deviceFolder is where sysfs has a GPU, or the package of a partition.
func (e *examination) deviceFolder(g topo.GPU) string {
	return filepath.Join(e.root, "bus/pci/devices", topo.FunctionZero(g.BusID))
}

func (e *examination) describe() {
	kinds := map[string]int{}
	for _, g := range e.found.GPUs {
		kinds[cmp.Or(strings.Join(strings.Fields(g.Name+" "+g.Arch+" "+g.ComputeMode+" "+g.MemoryMode), " "), "of an unknown kind")]++
	}
	for _, kind := range slices.Sorted(maps.Keys(kinds)) {
		e.state("%s: %s", counted(kinds[kind], "GPU"), kind)
	}
	if len(kinds) == 0 {
		e.state("No GPU")
	}
	if e.root != "" || e.File != "" {
		e.state("%s", counted(len(rdmaPorts(e.found)), "RDMA port"))
	}
	if e.root == "" {
		e.state("Not checked without all of sysfs: link errors and the IOMMU")
	}
}

// checkIOMMU passes over Arm's SMMU, whose platforms are meant to run with translation.
func (e *examination) checkIOMMU() {
	smmus, _ := filepath.Glob(filepath.Join(e.root, "class/iommu/smmu*"))
	if e.root == "" || smmus != nil || e.found.Packages()+len(rdmaPorts(e.found)) < 2 {
		return
	}
	var translated []string
	for _, g := range e.found.GPUs {
		if mode, _ := readText(e.deviceFolder(g), "iommu_group/type"); strings.HasPrefix(mode, "DMA") && g.Partition == 0 {
			translated = append(translated, g.BusID)
		}
	}
	if translated != nil {
		e.Add(Problem, "iommu",
			fmt.Sprintf("the IOMMU translates the DMA of %s (%s), which slows or stalls direct transfers between GPUs and to NICs",
				counted(len(translated), "GPU"), some(translated)),
			"add iommu=pt to the kernel's command line, and reboot")
	}
}

func (e *examination) checkTopologyFile() {
	path := e.settings.Config.TopoFile
	if path == "" {
		return
	}
	const check = "topology-file"
	variable := e.settings.Config.Spelling("SHOAL_TOPO_FILE")
	replace := "unset " + variable + ", or name the file made for this type of machine"
	file, err := topo.ReadFile(path)
	if err != nil {
		e.Add(Problem, check, fmt.Sprintf("%s cannot be used: %v", variable, err), replace)
	} else if mismatch := e.mismatch(file); mismatch != "" {
		e.Add(Problem, check, fmt.Sprintf("%s=%s %s", variable, path, mismatch), replace)
	} else {
		e.placed = file.Over(e.found)
	}
}

// mismatch says how a topology file does not fit the machine, or returns "".
func (e *examination) mismatch(file *topo.Machine) string {
	vendors := map[int]struct {
		name, library string
		version       int
	}{topo.AMD: {"AMD", "RCCL", 2}, topo.NVIDIA: {"NVIDIA", "NCCL", 1}}
	ours, known := vendors[e.found.Vendor()]
	if theirs, stated := vendors[file.Vendor()]; known && stated && theirs != ours {
		return fmt.Sprintf("is for another vendor: it describes %s GPUs, and this machine's are %s's", theirs.name, ours.name)
	}
	strangers := slices.DeleteFunc(file.Strangers(e.found), func(busID string) bool {
		if e.root == "" {
			return file.GPUAt(busID) < 0 // nothing is known of other devices
		}
		return exists(e.root, "bus/pci/devices", busID) // though hidden from this container, or without a driver
	})
	if len(strangers) > 0 {
		return "is from another machine: this one has no device at " + some(strangers)
	}
	for _, g := range file.GPUs {
		if i := e.found.GPUAt(g.BusID); i >= 0 && g.Arch != "" && cmp.Or(e.found.GPUs[i].Arch, g.Arch) != g.Arch {
			return fmt.Sprintf("is from another machine: it has a %s at %s, where this one has a %s", g.Arch, g.BusID, e.found.GPUs[i].Arch)
		}
	}
	if known && file.Version != 0 && file.Version != ours.version {
		return fmt.Sprintf("is in another vendor's format: it has version %d, and %s takes only version %d", file.Version, ours.library, ours.version)
	}
	return ""
}

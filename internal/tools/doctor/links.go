package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"regexp"
	"slices"

	"github.com/shoal/shoal/internal/topo"
)

// boardPackages is the most GPUs on a board.
const boardPackages = 8

// fabric shows which packages have links of their own to each other.
type fabric struct {
	names, archs []string
	// up says that some GPU of a package has a link to the other's, and down that some GPU has none.
	up, down [][]bool
	domain   []int // the P2P domain: equal for packages that links join, however indirectly
}

func newFabric(names []string) *fabric {
	n := len(names)
	f := &fabric{names: names, archs: make([]string, n)}
	for p := range n {
		f.up, f.down, f.domain = append(f.up, make([]bool, n)), append(f.down, make([]bool, n)), append(f.domain, p)
	}
	return f
}

func fabricOf(m *topo.Machine) *fabric {
	f := newFabric(make([]string, m.Packages()))
	for i, row := range m.Connections() {
		g := m.GPUs[i]
		f.names[g.Package], f.archs[g.Package] = topo.FunctionZero(g.BusID), g.Arch
		for j, c := range row {
			f.set(g.Package, m.GPUs[j].Package, c.Kind != topo.PCIe)
		}
	}
	return f
}

func (f *fabric) set(from, to int, up bool) {
	if !up {
		f.down[from][to] = true
	} else if from != to {
		f.up[from][to] = true
		f.join(f.domain[from], f.domain[to])
	}
}

func (f *fabric) join(a, b int) {
	for p, domain := range f.domain {
		if domain == b {
			f.domain[p] = a
		}
	}
}

// shape returns the size of a package's P2P domain, and which share of its pairs are linked.
func (f *fabric) shape(p int) (size int, density float64) {
	links := 0
	for q, domain := range f.domain {
		if domain != f.domain[p] {
			continue
		}
		size++
		for _, up := range f.up[q] {
			if up {
				links++
			}
		}
	}
	return size, float64(links) / float64(max(1, size*(size-1)))
}

// meant reports whether two packages should be linked. Bridges that join pairs or fours, rings, and the sparse
// mesh of MI250X boards all leave some pairs to PCIe by design.
func (f *fabric) meant(a, b int) bool {
	arch := f.archs[a]
	meshed := arch == "gfx942" || arch == "gfx950"
	sizeA, density := f.shape(a)
	sizeB, _ := f.shape(b)
	switch {
	case f.up[a][b] || f.up[b][a]:
		return true
	case arch != f.archs[b]:
		return false
	case f.domain[a] == f.domain[b]:
		return meshed || density > 0.75
	case meshed:
		return sizeA+sizeB <= boardPackages
	}
	// A GPU is cut off if it is alone beside a P2P domain that lacks one member.
	return min(sizeA, sizeB) == 1 && sizeA+sizeB > 2 && (sizeA+sizeB)%2 == 0
}

func (e *examination) checkLinks() { e.checkFabric(fabricOf(e.found), e.found.Vendor(), "") }

func (r *Report) checkFabric(f *fabric, vendor int, where string) {
	var fallen []string
	for a := range f.names {
		for b := a + 1; b < len(f.names); b++ {
			if (f.down[a][b] || f.down[b][a]) && f.meant(a, b) {
				fallen = append(fallen, f.names[a]+" <-> "+f.names[b])
			}
		}
	}
	if link, _ := linkNames(vendor); fallen != nil {
		r.Add(Problem, "link-down", fmt.Sprintf("%s%s of GPUs fell from %s to PCIe, and the slowest link sets the pace of a collective: %s",
			where, counted(len(fallen), "pair"), link, some(fallen)), linkFix(vendor))
	}
}

func linkNames(vendor int) (link, tool string) {
	if vendor == topo.NVIDIA {
		return "NVLink", "nvidia-smi nvlink --status"
	}
	return "xGMI", "amd-smi xgmi"
}

func linkFix(vendor int) string {
	_, tool := linkNames(vendor)
	return fmt.Sprintf("look at %s and dmesg, then power-cycle the host; if the link stays down, have the GPU or its bridge reseated", tool)
}

var rasCount = regexp.MustCompile(`(?m)^(ue|ce): *([1-9]\d*)`)

func (e *examination) checkLinkErrors() {
	if e.root == "" || e.found.Vendor() != topo.AMD {
		return
	}
	const check = "link-errors"
	const fix = "run the job again and repeat this check; if errors return, power-cycle the host, and then have the GPU replaced"
	read := 0
	for _, folder := range e.driverFolders() {
		gpu := filepath.Base(folder)
		counts, _ := readText(folder, "ras/xgmi_wafl_err_count")
		for _, match := range rasCount.FindAllStringSubmatch(counts, -1) {
			if match[1] == "ue" {
				e.Add(Problem, check, fmt.Sprintf("GPU %s counts %s uncorrected xGMI errors", gpu, match[2]), fix)
			} else {
				e.Add(Note, check, fmt.Sprintf("GPU %s counts %s corrected xGMI errors", gpu, match[2]), "act only if the count keeps rising")
			}
		}
		if !e.LinkErrors {
			continue
		}
		state, err := readText(folder, "xgmi_error")
		switch {
		case errors.Is(err, fs.ErrPermission):
			e.Add(Note, check, err.Error(), "run this check as root")
		case err != nil: // the GPU has no such counter
		case state == "0":
			read++
		default:
			read++
			e.Add(Problem, check, fmt.Sprintf("GPU %s had xGMI link errors since they were last read (xgmi_error was %s, and is now cleared)", gpu, state), fix)
		}
	}
	if e.LinkErrors {
		e.state("Read and cleared xgmi_error on %s", counted(read, "GPU"))
	} else {
		e.state("Not read, because reading clears it: xgmi_error (use --link-errors)")
	}
}

// driverFolders names each GPU's folder once, whichever way sysfs leads to it.
func (e *examination) driverFolders() (folders []string) {
	names, _ := filepath.Glob(filepath.Join(e.root, "class/drm/card*/device"))
	for _, g := range e.found.GPUs {
		names = append(names, e.deviceFolder(g))
	}
	for _, name := range names {
		if folder, err := filepath.EvalSymlinks(name); err == nil && !slices.Contains(folders, folder) {
			folders = append(folders, folder)
		}
	}
	return folders
}

package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/topo"
)

// twoHopWeight is the least that the amdgpu driver gives to xGMI through a third GPU. One hop weighs 15.
const twoHopWeight = 30

// pastedTopology judges the tables of one file as they come.
type pastedTopology struct {
	matrixReader
	weights *matrix
	// seen counts the tables, and cut those that could not be checked.
	seen, cut int
}

func (p *pastedTopology) take(r *Report, path string, number int, line string) {
	before := p.open
	m := p.matrixReader.take(path, number, line)
	switch {
	case m == nil && before != nil && p.open != before:
		p.reportCut(r, before)
	case m == nil:
	case m.title == weights:
		p.weights = m
	case m.title == linkTypes || m.title == "":
		r.checkMatrix(m, p.weights)
		p.weights = nil
		p.seen++
	}
}

func (p *pastedTopology) end(r *Report) {
	if p.open != nil {
		p.reportCut(r, p.open)
	}
}

func (p *pastedTopology) reportCut(r *Report, m *matrix) {
	p.seen, p.cut = p.seen+1, p.cut+1
	r.Add(Note, "damaged-log", fmt.Sprintf("%s:%d: the table was not checked, because it has no whole row for %s", m.path, m.line, m.devices[len(m.rows)]),
		"give the whole output of nvidia-smi topo -m or rocm-smi --showtopo, with no line wrapped or cut")
}

// checkMatrix checks a table of links. weights is rocm-smi's table of weights, or nil.
func (r *Report) checkMatrix(m, weights *matrix) {
	where, vendor := fmt.Sprintf("%s:%d: ", m.path, m.line), topo.NVIDIA
	if m.title == linkTypes {
		vendor = topo.AMD
	}
	f, linked := newFabric(m.devices[:m.gpus]), 0
	for a := range m.gpus {
		for b := range m.gpus {
			up := strings.HasPrefix(m.rows[a][b], "NV") || m.rows[a][b] == "XGMI"
			// rocm-smi says XGMI for all of a hive, whatever the way.
			if weights != nil && weights.gpus == m.gpus && weights.number(a, b) >= twoHopWeight {
				up = false
			}
			if f.set(a, b, up); up && a < b {
				linked++
			}
		}
	}
	link, _ := linkNames(vendor)
	r.state("%s%s and %s; %s joins %d of the %s", where, counted(m.gpus, "GPU"), counted(len(m.devices)-m.gpus, "NIC"),
		link, linked, counted(m.gpus*(m.gpus-1)/2, "pair"))
	r.checkFabric(f, vendor, where)
	r.checkSwitchLinks(m, where)
	r.checkNICDistances(m, where)
}

// checkSwitchLinks knows that NVSwitches give a pair as many links as the poorer of the two has. Boards without switches
// have pairs of one or two links by design.
func (r *Report) checkSwitchLinks(m *matrix, where string) {
	const fewestToSwitches = 6
	widest := make([]int, m.gpus)
	for gpu := range widest {
		for peer := range m.gpus {
			if strings.HasPrefix(m.rows[gpu][peer], "NV") {
				widest[gpu] = max(widest[gpu], m.number(gpu, peer))
			}
		}
	}
	most := slices.Max(widest)
	for gpu, links := range widest {
		if most >= fewestToSwitches && 0 < links && links < most {
			r.Add(Problem, "link-down", fmt.Sprintf("%s%s has %d NVLinks where others have %d, and the slowest GPU sets the pace of a collective",
				where, m.devices[gpu], links, most), linkFix(topo.NVIDIA))
		}
	}
}

// checkNICDistances looks for a NIC under each GPU's own PCIe switches, where GPUDirect works.
func (r *Report) checkNICDistances(m *matrix, where string) {
	var without []string
	for gpu, row := range m.rows {
		if !slices.Contains(row[m.gpus:], "PIX") && !slices.Contains(row[m.gpus:], "PXB") {
			without = append(without, m.devices[gpu])
		}
	}
	switch near := m.gpus - len(without); {
	case len(m.devices) == m.gpus || without == nil:
	case near > len(without) && len(without) <= 2 && m.gpus >= boardPackages:
		r.Add(Problem, "nic-missing", fmt.Sprintf("%sno NIC is beside %s, although the other GPUs have one", where, some(without)),
			"see that lspci and ibstat on that host list every adapter, and that the container has them all")
	default:
		r.Add(Note, "hca-distant", fmt.Sprintf("%sa CPU lies between %s and every NIC, so traffic to other hosts goes without GPUDirect or through another GPU",
			where, some(without)), "act only if the host should have a NIC beside each GPU; a virtual machine may need NCCL_TOPO_FILE to show them")
	}
}

package doctor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/net/verbs"
	"github.com/shoal/shoal/internal/topo"
)

func isRDMA(nic topo.NIC) bool { return nic.Port > 0 }

func portName(nic topo.NIC) string { return fmt.Sprint(nic.Name, ":", nic.Port) }

func rdmaPorts(m *topo.Machine) (ports []string) {
	for _, nic := range m.NICs {
		if isRDMA(nic) {
			ports = append(ports, portName(nic))
		}
	}
	return ports
}

// checkAdapters compares what NCCL_IB_HCA leaves to each GPU with what the GPU would have without it.
func (e *examination) checkAdapters() {
	m, filter, ports := e.placed, e.settings.Config.IBHCA, rdmaPorts(e.placed)
	if filter == "" || e.root == "" && ports == nil {
		return
	}
	choose := func(filter string) []string { return verbs.ChoosePorts(filter, ports) }
	chosen := choose(filter)
	allowed := func(nic topo.NIC) bool { return isRDMA(nic) && slices.Contains(chosen, portName(nic)) }
	variable := e.settings.Config.Spelling("SHOAL_IB_HCA")
	best, given := m.AssignNICs(isRDMA), m.AssignNICs(allowed)
	fix := "unset " + variable
	if wanted := portsAt(m, best); wanted != nil {
		fix += fmt.Sprintf(", or set %s==%s", variable, strings.Join(wanted, ","))
	}

	var unmatched []string
	if list, exact := strings.CutPrefix(filter, "="); !strings.HasPrefix(filter, "^") {
		for entry := range strings.SplitSeq(list, ",") {
			alone := strings.TrimSpace(entry)
			if exact {
				alone = "=" + alone
			}
			if strings.TrimSpace(entry) != "" && len(choose(alone)) == 0 {
				unmatched = append(unmatched, entry)
			}
		}
	}
	if unmatched != nil {
		e.Add(Problem, "hca-missing", fmt.Sprintf("%s names %s, but this host has %s", variable, some(unmatched),
			cmp.Or(some(ports), "no RDMA port")), fix)
	}
	var down []string
	for _, nic := range m.NICs {
		if allowed(nic) && nic.Down {
			down = append(down, portName(nic))
		}
	}
	if down != nil {
		e.Add(Problem, "hca-down", fmt.Sprintf("%s selects ports that are down: %s", variable, some(down)),
			"check their cables with ibstat, or leave them out")
	}
	if wanted, used := portsAt(m, best), portsAt(m, given); len(used) < len(wanted) {
		missed := slices.DeleteFunc(slices.Clone(wanted), func(port string) bool { return slices.Contains(chosen, port) })
		if len(missed) > 0 {
			e.Add(Problem, "hca-missing", fmt.Sprintf("%s=%s misses %s, so the GPUs share %s instead of %d",
				variable, filter, some(missed), counted(len(used), "port"), len(wanted)), fix)
		}
	}
	if far := distantBindings(m, best, given); far != nil {
		e.Add(Problem, "hca-distant", fmt.Sprintf("%s=%s binds GPUs to distant NICs: %s", variable, filter, some(far)), fix)
	}
}

func portsAt(m *topo.Machine, indices []int) (ports []string) {
	for _, i := range slices.Compact(slices.Sorted(slices.Values(indices))) {
		if i >= 0 {
			ports = append(ports, portName(m.NICs[i]))
		}
	}
	return ports
}

func distantBindings(m *topo.Machine, best, given []int) (far []string) {
	for i, g := range m.GPUs {
		if given[i] < 0 || g.Partition > 0 {
			continue
		}
		has, could := m.NICs[given[i]], m.NICs[best[i]]
		if way, better := m.RouteToNIC(g.BusID, has).Distance, m.RouteToNIC(g.BusID, could).Distance; way > better && way >= topo.OneNode {
			far = append(far, fmt.Sprintf("%s to %s (%v) instead of %s (%v)", g.BusID, portName(has), way, portName(could), better))
		}
	}
	return far
}

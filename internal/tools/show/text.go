package show

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/shoal/shoal/internal/topo"
)

// legend explains the cells of the matrix, nearest first.
var legend = []struct{ prefix, meaning string }{
	{"XGMI", "xGMI, with the number of links if there are several"},
	{"NV", "NVLink, with the number of links"},
	{"PIX", "PCIe through one switch"},
	{"PXB", "PCIe through several switches"},
	{"PHB", "PCIe through a CPU"},
	{"SYS", "PCIe and the link between NUMA nodes"},
}

// cell names the way between two packages.
func (r *Report) cell(from, to int) string {
	switch way := r.ways[r.packages[from][0]][r.packages[to][0]]; {
	case from == to:
		return "-"
	case way.Kind == topo.NVLink:
		return fmt.Sprint("NV", way.Count)
	case way.Kind == topo.XGMI && way.Count > 1:
		return fmt.Sprint("XGMI", way.Count)
	case way.Kind == topo.XGMI:
		return "XGMI"
	default:
		return way.Distance.String()
	}
}

func (r *Report) distance(pkg, nic int) string {
	return r.machine.RouteToNIC(r.GPUs[r.packages[pkg][0]].BusID, r.machine.NICs[nic]).Distance.String()
}

// packageLabel calls a package a GPU unless some have partitions.
func (r *Report) packageLabel(number int) string {
	if len(r.packages) < len(r.GPUs) {
		return fmt.Sprint("PKG", number)
	}
	return fmt.Sprint("GPU", number)
}

func (n NIC) label() string {
	if n.Port > 1 {
		return fmt.Sprintf("%s:%d", cmp.Or(n.Name, n.BusID), n.Port)
	}
	return cmp.Or(n.Name, fmt.Sprint("NIC", n.Index))
}

func (p Place) node() string {
	if p.NUMA == topo.NoNUMA {
		return "?"
	}
	return fmt.Sprint(p.NUMA)
}

func (g GPU) model() string {
	return strings.Join(strings.Fields(strings.Join([]string{g.Name, g.Arch, g.ComputeMode, g.MemoryMode}, " ")), " ")
}

func counted(count int, noun string) string {
	if count == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", count, noun)
}

func (r *Report) headline() string {
	gpus := counted(len(r.GPUs), "GPU")
	if len(r.packages) < len(r.GPUs) {
		gpus += " in " + counted(len(r.packages), "package")
	}
	var models []string
	for _, g := range r.GPUs {
		if g.model() != "" && !slices.Contains(models, g.model()) {
			models = append(models, g.model())
		}
	}
	if models != nil {
		gpus += " (" + strings.Join(models, "; ") + ")"
	}
	return fmt.Sprintf("%s, %s, %s", gpus, counted(len(r.NICs), "NIC"), counted(len(r.machine.CPUs), "NUMA node"))
}

// String has a row for each package, since the partitions of one share all their links.
func (r *Report) String() string {
	sections := []string{r.Source + ": " + r.headline(), r.matrix(), r.nicTable(), r.unknownTable(), strings.Join(r.Notes, "\n")}
	return strings.Join(slices.DeleteFunc(sections, func(section string) bool { return section == "" }), "\n\n")
}

func table(rows [][]string) string {
	if len(rows) < 2 {
		return ""
	}
	var text strings.Builder
	aligned := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		_, _ = fmt.Fprintln(aligned, strings.Join(row, "\t")) // a builder takes all
	}
	_ = aligned.Flush()
	return strings.TrimSuffix(text.String(), "\n")
}

func (r *Report) matrix() string {
	header := []string{""}
	for number := range r.packages {
		header = append(header, r.packageLabel(number))
	}
	partitioned := len(r.packages) < len(r.GPUs)
	if partitioned {
		header = append(header, "GPUs")
	}
	rows := [][]string{append(header, "bus id", "NUMA", "nearest NIC")}
	for from, gpus := range r.packages {
		row, first, nic := []string{r.packageLabel(from)}, r.GPUs[gpus[0]], "-"
		for to := range r.packages {
			row = append(row, r.cell(from, to))
		}
		if partitioned {
			row = append(row, spans(gpus))
		}
		if first.NIC != nil {
			nic = fmt.Sprintf("%s (%s)", r.NICs[*first.NIC].label(), r.distance(from, *first.NIC))
		}
		rows = append(rows, append(row, first.BusID, first.node(), nic))
	}
	text, key := table(rows), ""
	for _, entry := range legend {
		if strings.Contains(text, " "+entry.prefix) || strings.Contains(text, "("+entry.prefix) {
			key += fmt.Sprintf("\n%-5s %s", entry.prefix, entry.meaning)
		}
	}
	if key != "" {
		text += "\n" + key
	}
	return text
}

// spans spells ascending numbers as 0-3,6.
func spans(numbers []int) string {
	var parts []string
	for len(numbers) > 0 {
		length := 1
		for length < len(numbers) && numbers[length] == numbers[0]+length {
			length++
		}
		if part := fmt.Sprint(numbers[0]); length == 1 {
			parts = append(parts, part)
		} else {
			parts = append(parts, fmt.Sprint(part, "-", numbers[length-1]))
		}
		numbers = numbers[length:]
	}
	return strings.Join(parts, ",")
}

func (r *Report) nicTable() string {
	rows := [][]string{{"NIC", "bus id", "NUMA", "GB/s"}}
	for _, nic := range r.NICs {
		speed := fmt.Sprintf("%.3g", nic.GBps)
		if nic.Down {
			speed = "down"
		}
		rows = append(rows, []string{nic.label(), cmp.Or(nic.BusID, "-"), nic.node(), speed})
	}
	return table(rows)
}

func (r *Report) unknownTable() string {
	rows := [][]string{{"unknown device", "NUMA"}}
	for _, device := range r.Unknown {
		rows = append(rows, []string{device.BusID, device.node()})
	}
	return table(rows)
}

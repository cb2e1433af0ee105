package doctor

import (
	"fmt"
	"strings"
	"testing"
)

// nvidiaMatrix has a NIC beside each GPU. The cells between GPUs are the function's.
func nvidiaMatrix(gpus int, cell func(a, b int) string) string {
	var header, rows string
	for a := range gpus {
		header, rows = header+fmt.Sprint("\tGPU", a), rows+fmt.Sprint("GPU", a)
		for b := range gpus {
			rows += "\t" + map[bool]string{true: " X ", false: cell(a, b)}[a == b]
		}
		rows += strings.Repeat("\tSYS", a) + "\tPIX" + strings.Repeat("\tNODE", gpus-1-a) + "\t0-55,112-167\t0\t\tN/A\n"
	}
	return "\x1b[4m" + header + strings.ReplaceAll(header, "GPU", "NIC") + "\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m\n" + rows + "\nLegend:\n\n  X    = Self\n"
}

// rocmTables takes each pair's weight. Those from 40 on are over PCIe.
func rocmTables(weight func(a, b int) int) (text string) {
	const gpus = 8
	for _, title := range []string{"Weight", "Hops", "Link Type"} {
		text += "\n===== " + title + " between two GPUs =====\n"
		rows := ""
		for a := range gpus {
			text, rows = text+fmt.Sprint("   GPU", a), rows+fmt.Sprint("\nGPU", a)
			for b := range gpus {
				cell := map[string]any{"Weight": weight(a, b), "Hops": 1, "Link Type": map[bool]string{true: "XGMI", false: "PCIE"}[weight(a, b) < 40]}[title]
				rows += fmt.Sprint("   ", map[bool]any{true: 0, false: cell}[a == b])
			}
		}
		text += rows + "\n"
	}
	return text + "\n===== Numa Nodes =====\nGPU[0]\t\t: (Topology) Numa Node: 0\n"
}

func pick[T any](odd func(a, b int) bool, then, otherwise T) func(a, b int) T {
	return func(a, b int) T { return map[bool]T{true: then, false: otherwise}[odd(a, b) || odd(b, a)] }
}

func TestPastedTopologies(t *testing.T) {
	none, fifth := func(int, int) bool { return false }, func(a, _ int) bool { return a == 5 }
	onePair := func(a, b int) bool { return a == 2 && b == 6 }
	apart := func(size int) func(a, b int) bool { return func(a, b int) bool { return a/size != b/size } }
	healthy := nvidiaMatrix(8, pick(none, "", "NV18"))
	for _, c := range [][3]string{
		{healthy, "", "8 GPUs and 8 NICs; NVLink joins 28 of the 28 pairs"},
		{nvidiaMatrix(1, pick(none, "", "")), "", "1 GPU and 1 NIC"},
		{nvidiaMatrix(8, pick(none, "", "SYS")), "", "joins 0"},
		{nvidiaMatrix(8, pick(apart(2), "SYS", "NV12")), "", "joins 4"},
		{nvidiaMatrix(8, pick(apart(4), "NV1", "NV2")), "", "joins 28"},
		{nvidiaMatrix(8, pick(fifth, "SYS", "NV18")), "link-down", "GPU4 <-> GPU5"},
		{nvidiaMatrix(8, pick(fifth, "NV16", "NV18")), "link-down", "GPU5 has 16 NVLinks where others have 18"},
		{strings.Replace(healthy, "PIX", "NODE", 1), "nic-missing", "beside GPU0,"},
		{strings.ReplaceAll(healthy, "PIX", "PHB"), "", "NOTE [hca-distant]"},
		{strings.Split(healthy, "\nGPU6")[0] + "\n" + healthy, "", "no whole row for GPU6"},
		{healthy + nvidiaMatrix(4, pick(onePair, "", "NV6")), "", "4 GPUs"},

		{rocmTables(pick(none, 0, 15)), "", "xGMI joins 28 of the 28 pairs"},
		{rocmTables(pick(apart(4), 72, 15)), "", "joins 12"},
		{rocmTables(pick(func(a, b int) bool { return (a^b)&((a^b)-1) != 0 }, 30, 15)), "", "xGMI joins"},
		{rocmTables(pick(fifth, 40, 15)), "link-down", "7 pairs"},
		{rocmTables(pick(onePair, 30, 15)), "link-down", "GPU2 <-> GPU6"},
		{rocmTables(pick(onePair, 40, 15)), "link-down", "amd-smi"},
	} {
		for _, paste := range []*strings.Replacer{
			strings.NewReplacer(), strings.NewReplacer("\t", "  ", "\x1b", "", "\n", "\r\n> "), strings.NewReplacer("\t", " | ", "\n", "\nnode1: "),
		} {
			wantProblems(t, examineLog(t, "paste.txt", "GPU Topology:\n"+paste.Replace(c[0]), Hardware{}), c[1], c[2])
		}
	}
	if _, err := ExamineLogs([]string{writeFile(t, "cut.txt", healthy[:400])}, Hardware{}); err == nil || !strings.Contains(err.Error(), "no whole row") {
		t.Errorf("a table that was cut short gave %v", err)
	}
}

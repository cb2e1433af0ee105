package main

import (
	"encoding/json"
	"encoding/xml"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/tools/show"
	"github.com/shoal/shoal/internal/tools/sim"
	"github.com/shoal/shoal/internal/topo/topotest"
)

func madeUpNode(t *testing.T, packages, partitions int) string {
	path := filepath.Join(t.TempDir(), "node.xml")
	if err := os.WriteFile(path, []byte(topotest.MI300X(packages, partitions)), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func decodeReport[T any](t *testing.T, args ...string) (report T) {
	t.Helper()
	got := runShoal(t, append(args, "--json")...)
	if err := json.Unmarshal([]byte(got.stdout), &report); err != nil {
		t.Fatalf("%v in %+v", err, got)
	}
	return report
}

func TestTopoShowsDrawsAndDumps(t *testing.T) {
	file, svg, dump := madeUpNode(t, 2, 8), filepath.Join(t.TempDir(), "node.svg"), filepath.Join(t.TempDir(), "dump.xml")
	got := runShoal(t, "topo", "--file", file, "--svg", svg, "--dump", dump)
	for _, want := range []string{"16 GPUs in 2 packages (gfx942 CPX)", "PKG1  XGMI  -     8-15", "mlx5_1 (PIX)", "I/O dies are assumed"} {
		if !strings.Contains(got.stdout, want) {
			t.Errorf("no %q in %+v", want, got)
		}
	}
	var drawing struct {
		Texts []string `xml:"text"`
	}
	if text, _ := os.ReadFile(svg); xml.Unmarshal(text, &drawing) != nil || !strings.Contains(strings.Join(drawing.Texts, " "), "PKG1  0000:21:00.0") {
		t.Errorf("the drawing is\n%s", text)
	}
	report, again := decodeReport[show.Report](t, "topo", "--file", file), decodeReport[show.Report](t, "topo", "--file", dump)
	if again.Source = file; report.GPUs[15].Package != 1 || report.Links[0].Kind != "xgmi" || !reflect.DeepEqual(report, again) {
		t.Errorf("got %+v, and from the dump %+v", report, again)
	}
}

func TestSimPricesBuiltInPlansAndFiles(t *testing.T) {
	file := madeUpNode(t, 8, 1)
	report := decodeReport[sim.Report](t, "sim", "--file", file, "--cpx", "--bytes", "1G")
	if direct, tree := report.Plans[1], report.Plans[3]; report.Kind != "prediction" || report.Ranks != 64 ||
		direct.Results[0].Predicted < 7*tree.Results[0].Predicted {
		t.Errorf("got %+v", report)
	}
	if report = decodeReport[sim.Report](t, "sim", mscclPair, "--file", file, "--gpus", "1", "--hosts", "2"); report.Plans[0].NetworkHops == 0 {
		t.Errorf("got %+v", report)
	}
}

func TestTopoAndSimSayWhatToChange(t *testing.T) {
	file := madeUpNode(t, 2, 1)
	for want, args := range map[string][]string{
		"write to another":       {"topo", "--file", file, "--dump", file},
		"give a folder like":     {"topo", "--sysfs", t.TempDir()},
		"single <system>":        {"topo", "--file", mscclPair},
		"unknown collective":     {"sim", "alreduce", "--file", file},
		"--bytes":                {"sim", "--file", file, "--bytes", "0"},
		"use dda-flat":           {"sim", "alltoall", "--file", file, "--algo", "tree"},
		"--proto does not apply": {"sim", "--file", file, "--hosts", "2", "--engine", "--proto", "ll"},
		"without --engine":       {"sim", "--file", file, "--block-gbps", "4"},
		"--hosts 2 or more":      {"sim", "--file", file, "--engine", "--block-gbps", "4"},
		"a block's speed":        {"sim", "--file", file, "--hosts", "2", "--engine", "--block-gbps", "-1"},
		"pat has no built-in":    {"sim", "--file", file, "--hosts", "2", "--engine", "--algo", "pat"},
		"--algo does not apply":  {"sim", mscclPair, "--file", file, "--algo", "tree"},
	} {
		if got := runShoal(t, args...); got.status != 1 || !strings.Contains(got.stderr, want) {
			t.Errorf("%v gave %+v, want %q", args, got, want)
		}
	}
}

func TestADumpOfSeveralHosts(t *testing.T) {
	cpu := func(host, numa, bus string) string {
		return `<cpu host_hash="` + host + `" numaid="` + numa + `"><pci busid="0008:` + bus + `:00.0" class="0x030200"><gpu sm="100"/></pci></cpu>`
	}
	inTempDir(t, map[string]string{
		"two.xml":   `<system version="1">` + cpu("0xa", "0", "01") + cpu("0xfffffffffffffffb", "0", "01") + cpu("0xA", "1", "02") + "</system>",
		"twice.xml": `<system version="1">` + cpu("0xa", "0", "01") + cpu("0xa", "1", "01") + "</system>",
	})
	var report hostsReport
	got := runShoal(t, "topo", "--file", "two.xml", "--json")
	if err := json.Unmarshal([]byte(got.stdout), &report); err != nil || len(report.Hosts) != 2 || len(report.Hosts[0].GPUs) != 2 || len(report.Hosts[1].GPUs) != 1 {
		t.Errorf("%v: %+v", err, got)
	}
	for line, want := range map[string]string{
		"topo --file two.xml": "host 1 (0xfffffffffffffffb) of two.xml", "topo --file two.xml --host 1 --dump one.xml": "host 1",
		"doctor --file two.xml": "host 0 (0xa) of two.xml: 2 GPUs", "sim --file two.xml": "1 x 2 ranks",
	} {
		if got := runShoal(t, strings.Fields(line)...); got.status != 0 || !strings.Contains(got.stdout, want) {
			t.Errorf("%s: %+v", line, got)
		}
	}
	wantAdvice(t, map[string]string{"topo --file two.xml --svg a.svg": "add --host", "topo --file twice.xml": "keep one"})
}

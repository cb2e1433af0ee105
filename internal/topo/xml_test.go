package topo_test

import (
	"reflect"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/textfile"
	"github.com/shoal/shoal/internal/tools/show"
	"github.com/shoal/shoal/internal/topo"
	"github.com/shoal/shoal/internal/topo/topotest"
)

func TestFilesAsPeopleSaveThem(t *testing.T) {
	clean := topotest.MI300X(2, 2)
	want, err := topo.ParseXML(clean, "clean")
	if err != nil {
		t.Fatal(err)
	}
	for name, text := range map[string]string{
		"windows":  "\ufeff" + `<?xml version="1.0" encoding="utf-16"?>` + strings.ReplaceAll(clean, "\n", "\r\n"),
		"quotes":   strings.ReplaceAll(clean, `"`, "'"),
		"blanks":   strings.ReplaceAll(clean, `="`, ` = " `),
		"comments": strings.ReplaceAll(clean, "<pci", "<!-- <gpu> --><c2c><gpu/></c2c><pci"),
		"case":     strings.NewReplacer("pci", "PCI", "busid", "BusID", "0x", "0X", "gfx", "GFX").Replace(clean),
		"older":    strings.NewReplacer("gfx942", "942", "32.0 GT/s PCIe", "32 GT/s", `"0000:`, `"00000000:`).Replace(clean),
	} {
		if got, err := topo.ParseXML(textfile.Decode([]byte(text)), name); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v and %v", name, got, err)
		}
	}
}

var wrongFiles = map[string]string{
	"":                     "f:1: there is no <system>",
	`<graphs version="1">`: "f:1: found <graphs>",
	`<system version="3">`: `f:1: version="3" must be`,
	`<system>`:             "f:1: <system> needs the attribute version",

	"+<pci busid='0000:01:00.0'>":                              "f:2: this is not well-formed XML",
	"+<pci busid='1:2:3'/>":                                    `f:2: busid="1:2:3" is no PCI address`,
	"+<pci busid='0000:01:00.0' busid='0000:02:00.0'/>":        "f:2: <pci> has busid twice",
	"+<pci busid='0000:0a:00.0'/>\n<pci busid='0A:00.0'/>":     "f:3: 0000:0a:00.0 is on line 2 too",
	"+<pci busid='0000:01:00.0' class='302'/>":                 `f:2: class="302" must be a hexadecimal`,
	"+<pci busid='0000:01:00.0' link_speed='16'/>":             `f:2: link_speed="16" is no speed`,
	"+<pcie busid='0000:01:00.0'/>":                            "f:2: <pcie> is unknown, but has busid: write <pci>",
	"+<gpu/>":                                                  "f:2: <gpu> cannot be inside <cpu>",
	"+<nic><net speed='100G'/></nic>":                          `f:2: speed="100G" must be`,
	"+<pci busid='0000:01:00.0'><gpu/><gpu/>":                  "f:2: 0000:01:00.0 has a second <gpu>",
	"+<pci busid='0000:01:00.0'><gpu><xgmi target='02:00.0'/>": "f:2: <xgmi> needs the attribute count",
	"+</cpu></system><system version='1'>":                     "f:2: found <system>",
}

// expand puts a text that starts with + on the second line, inside a CPU.
func expand(text string) string {
	return strings.Replace(text, "+", "<system version='1'><cpu numaid='0'>\n", 1)
}

func TestWrongFilesAreRefusedWithTheirLine(t *testing.T) {
	for text, want := range wrongFiles {
		if _, err := topo.ParseXML(expand(text), "f"); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", text, err, want)
		}
	}
}

// useFully does all that is done with a machine, none of which may panic.
func useFully(t *testing.T, m *topo.Machine) {
	readBack(t, m)
	readBack(t, m.Over(m))
	report := show.New(m, "fuzz")
	_, _ = report.String(), report.SVG()
	var gpus []int
	for gpu := range min(len(m.GPUs), 8) {
		gpus = append(gpus, gpu)
	}
	m.Place(gpus)
}

func FuzzXML(f *testing.F) {
	f.Add(topotest.MI300X(2, 2))
	f.Add(expand(`+<pci busid="0001:00:00.0" class="0x030200" link_speed="" link_width="0"><gpu dev="0" sm="80">
		<nvlink target="fffffff:ffff:ff" count="12" tclass="0x068000"/></gpu></pci><nic><net name="eth0" speed="-1"/></nic></cpu></system>`))
	for text := range wrongFiles {
		f.Add(expand(text))
	}
	f.Fuzz(func(t *testing.T, text string) {
		if m, err := topo.ParseXML(textfile.Decode([]byte(text)), "f"); err == nil {
			useFully(t, m)
		} else if !strings.HasPrefix(err.Error(), "f:") {
			t.Errorf("%v names no file", err)
		}
	})
}

func FuzzKFD(f *testing.F) {
	f.Add("cpu_cores_count 8", "simd_count 152\nsimd_per_cu 4\ngfx_target_version 90402\nlocation_id 1281\nnum_xcc 1",
		"type 11\nnode_to 0\nweight 13\nmin_bandwidth 50000\nmax_bandwidth 200000")
	f.Add("simd_count 4\r\ndomain 1", "simd_count 18446744073709551615", "type 11\nnode_to 0")
	f.Fuzz(func(t *testing.T, first, second, link string) {
		tree := topotest.NewTree(t)
		tree.Write("nodes", "0/properties", first, "1/properties", second, "1/io_links/0/properties", link)
		if m, err := topo.ReadKFD(tree.Root); err == nil {
			useFully(t, m)
		}
	})
}

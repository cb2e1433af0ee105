package rules

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/textfile"
)

const clean = "allreduce,0,4194304,tree,ll128,4,1,8\nreducescatter,1024,-1,nvls_tree,simple,-1,-1,-1,2,1\n"

func parse(t *testing.T, text string) []Rule {
	t.Helper()
	rules, err := Parse("x", textfile.Decode([]byte(text)))
	if err != nil {
		t.Fatal(err)
	}
	for i := range rules {
		rules[i].Line = 0
	}
	return rules
}

func TestSavedFormsReadAlike(t *testing.T) {
	want := parse(t, clean)
	first := Rule{plan.AllReduce, 0, 4 << 20, Choice{Algorithm(plan.Tree), plan.LL128}, 4, 1, 8, Any, Any, "", 0}
	if len(want) != 2 || want[0] != first || want[1].MaxBytes != Unlimited || want[1].Algorithm.InShoal() {
		t.Fatal(want)
	}
	for _, saved := range []string{
		"\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"),
		"Our rules;;;\ncolltype;minbytes;maxbytes;algorithm;protocol;channels;nNodes;nRanks\n;;;\n" + strings.ReplaceAll(clean, ",", ";"),
		strings.ReplaceAll(clean, ",", "\t"),
		"  # a; b\nAllReduce, 0, 4M, Tree, LL128, 4.0, 1, 8,, # small; fast\n\n" +
			`"Reduce_Scatter","1 KiB",18446744073709551615,NVLSTree,SIMPLE,-1,-1,-1,2,1`,
		Format(want),
	} {
		if got := parse(t, saved); !slices.Equal(got, want) {
			t.Errorf("%q reads as %v", saved, got)
		}
	}
}

func TestDirectiveLimitsRulesToADevice(t *testing.T) {
	rules := parse(t, clean+"# shoal-rules 1 device=CPU,,,\n"+clean+"# shoal-rules 1\n"+clean)
	for i, rule := range rules {
		if !rule.Serves(CPU, 1, 8) || rule.Serves(GPU, 1, 8) != (i/2 != 1) {
			t.Errorf("rule %d is for %q", i, rule.Device)
		}
	}
}

func TestRefusals(t *testing.T) {
	for line, want := range map[string]string{
		"allreduce,0,8,ring,ll,-1,1":                   "8 to 10 fields, not 7",
		"allreduce,0,8,ring,ll,-1,1,8,1,1,1":           "not 11",
		"allreduce 0 8 ring ll -1 1 8":                 "not 1",
		"allreduce,0,8,ring,ll,,1,8,1":                 "field 6 is empty",
		"allreduse,0,8,ring,ll,-1,1,8":                 "unknown collective",
		"allreduce,0,8,rnig,ll,-1,1,8":                 "nvls, nvls_tree",
		"allreduce,0,8,ring,ll64,-1,1,8":               "unknown protocol",
		"allreduce,9,8,ring,ll,-1,1,8":                 "swap them",
		"allreduce,0,65,536,ring,ll,-1,1,8":            `unknown algorithm "536"`,
		"allreduce;0;65.536;ring;ll;-1;1;8":            "not a size",
		"allreduce,0,1.71799E+10,ring,ll,-1,1,8":       "not a size",
		"allreduce,0,8,ring,ll,-1,1,8 ranks":           `ranks is "8 ranks"`,
		"allreduce,0,8,ring,ll,-1,0,8":                 `nodes is "0"`,
		"allreduce,0,8,ring,ll,-1,1,8,1,2":             "write 0, 1, or -1",
		"coll,min,max,algo,proto,channels,ranks,nodes": `column 7 is "ranks"`,
		"# shoal-rules 2":                              "version 2",
		"# shoal-rules 1 device=tpu":                   "out of place",
	} {
		for _, text := range []string{"\n\n" + line, "\n\n" + line + "\n" + clean, clean + line} {
			if _, err := Parse("x", text); err == nil || !strings.HasPrefix(err.Error(), "x:3: ") || !strings.Contains(err.Error(), want) {
				t.Errorf("%q: got %v, want %s", text, err, want)
			}
		}
	}
}

func TestEntriesOfNCCLsTable(t *testing.T) {
	for names, want := range map[string]uint32{
		"tree,ll": 1, "ring,simple": 1 << 5, "nvls,simple": 1 << 14, "pat,simple": 1 << 20, "ring,auto": 7 << 3, "dda-flat,ll": 0,
	} {
		if got := parse(t, "allreduce,0,8,"+names+",-1,-1,-1")[0].Entries(); got != want {
			t.Errorf("%s admits %b, want %b", names, got, want)
		}
	}
}

func TestPublishedFiles(t *testing.T) {
	const folder = "../../../../shared/data/tuner/"
	if _, err := os.Stat(folder); err != nil {
		t.Skip("the published rule files are absent:", err)
	}
	for name, want := range map[string]struct {
		count int
		last  string
	}{
		"nccl-example.conf":           {9, "reduce,0,4294967295,tree,simple,-1,-1,-1,-1,-1"},
		"rccl-builtin-gfx950.csv":     {4, "allreduce,1048576,2097000,ring,ll,56,1,8,-1,-1"},
		"mi300x-cpx-three-zone.conf":  {3, "allreduce,4194305,17179869184,ring,simple,-1,1,64,-1,-1"},
		"rccl-trailing-comments.conf": {60, "reducescatter,16777217,134217728,ring,simple,8,2,40,-1,-1"},
		"rccl-gfx950-multinode.conf":  {126, "reducescatter,1610612737,17179869184,ring,simple,64,8,64,-1,-1"},
	} {
		rules, err := Read(folder + name)
		if err != nil || len(rules) != want.count || rules[len(rules)-1].String() != want.last {
			t.Errorf("%s: %d rules, %v", name, len(rules), err)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(clean)
	f.Add("Title\ncoll;min;max\n# shoal-rules 1 device=gpu\nreduce;1K;1.5M;dda-tree;auto;-1;2;16 # why\n")
	f.Fuzz(func(t *testing.T, text string) {
		if _, err := Parse("x", textfile.Decode([]byte(text))); err != nil {
			if !strings.HasPrefix(err.Error(), "x:") {
				t.Errorf("%v names no line", err)
			}
		} else if rules := parse(t, text); !slices.Equal(parse(t, Format(rules)), rules) {
			t.Errorf("%v do not read back", rules)
		}
	})
}

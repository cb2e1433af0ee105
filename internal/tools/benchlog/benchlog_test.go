package benchlog

import (
	"os"
	"reflect"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/textfile"
)

const (
	testsLog = `# nThread 1 nGpus 1 minBytes 8 maxBytes 1048576 step: 2(factor)
#  Rank  0 Group  0 Pid 11 on a device  0 [0x19] Some GPU
#  Rank  1 Group  0 Pid 12 on b device  0 [0x19] Some GPU
a:11:11 [0] NCCL INFO NCCL_ALGO set by environment to Tree
#  size count type redop root time algbw busbw #wrong time algbw busbw #wrong
      8     2 float  sum   -1  9.50  0.00  0.00      0  9.25  0.00  0.00      0
1048576 262144 float sum   -1 10000  0.10  0.10      1 10001  0.10  0.10      2
`
	latencyTable = "bytes,tree_ll_us,ring_simple_us\n32,7.5,20\n1048576,90,\n"
	benchJSON    = `{"collective": "reduce", "ranks": 4, "results": [{"bytes": 8, "time_us": 2, "algorithm": "ring"}]}`
)

func parse(t *testing.T, text string) []Run {
	t.Helper()
	runs, err := Parse("x", textfile.Decode([]byte(text)))
	if err != nil {
		t.Fatal(err)
	}
	return runs
}

func TestLogsReadAlikeBehindAnyLauncher(t *testing.T) {
	want := []Run{{Path: "x", Line: 6, Collective: plan.AllReduce, Ranks: 2, Hosts: 2, Device: "Some GPU", Rows: []Row{
		{Line: 6, Bytes: 8, Type: "float", Microseconds: 9.5, InPlace: 9.25, Algorithm: "tree"},
		{Line: 7, Bytes: 1 << 20, Type: "float", Microseconds: 10000, InPlace: 10001, BusBW: 0.1, Wrong: 3, Algorithm: "tree"},
	}}}
	for _, prefix := range []string{"", "[1,0]<stdout>:", " 0: ", "[0] ", "[default0]:", "node-1: ", "2025-01-02T03:04:05.678Z "} {
		if got := parse(t, prefix+strings.ReplaceAll(testsLog, "\n", "\r\n"+prefix)); !reflect.DeepEqual(got, want) {
			t.Errorf("behind %q: %+v", prefix, got)
		}
	}
	torn := strings.Replace(testsLog, "-1 10000", "-1a:11:12 [0] NCCL INFO Connected all rings\nb:1:2 [0] NCCL INFO Done\n 10000", 1)
	if got := parse(t, torn); !reflect.DeepEqual(got, want) {
		t.Errorf("with a torn row: %+v", got)
	}
	if got := parse(t, testsLog+testsLog); len(got) != 2 || got[1].Ranks != 2 || got[1].Rows[0].Algorithm != "tree" {
		t.Errorf("two logs in a file: %+v", got)
	}
}

func TestTablesAndJSON(t *testing.T) {
	want := parse(t, latencyTable)
	if len(want) != 2 || len(want[1].Rows) != 1 || want[0].Rows[0] != (Row{Line: 2, Bytes: 32, Microseconds: 7.5, Algorithm: "tree", Protocol: "ll"}) {
		t.Fatalf("%+v", want)
	}
	if got := parse(t, "Size;Tree LL (µs);Ring/Simple\n32 B;7,5;20\n1M;90;N/A\n"); !reflect.DeepEqual(got, want) {
		t.Errorf("from a spreadsheet: %+v", got)
	}
	if got := parse(t, benchJSON+"\n"+benchJSON); len(got) != 2 || got[1].Collective != plan.Reduce || got[1].Rows[0].Microseconds != 2 {
		t.Errorf("JSON: %+v", got)
	}
}

func TestRefusals(t *testing.T) {
	for text, want := range map[string]string{
		"hello":                              "x: no timings",
		testsLog + "16 4 float sum -1 9.50":  "x:8: this row is cut short",
		latencyTable + "64,1,2,3":            "x:4: this row has 4 cells",
		latencyTable + "64;1,234":            "x:4: the comma",
		"bytes;ring_ll_us\n8;7,5\n64;1.234":  "x:3: other cells have decimal commas",
		latencyTable + "64,fast":             `x:4: "fast" is not a time`,
		"bytes,ring_ll_gbps\n8,1":            `x:1: the column "ring_ll_gbps"`,
		benchJSON + "\n" + `{"ranks": "no"}`: "x:2: this is not",
	} {
		if _, err := Parse("x", text); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestWrongElementsCountedOnlyInTheFooter(t *testing.T) {
	rows := parse(t, "8 2 float sum -1 9.50 0.00 0.00 0 9.25 0.00 0.00 0\n# Out of bounds values : 7 FAILED\n")[0].Rows
	if rows[0].Wrong != 7 {
		t.Errorf("%+v", rows)
	}
}

func TestCollectivesInNames(t *testing.T) {
	for _, name := range []string{"all_reduce_perf", "All Reduce latency.csv", "all.reduce.log"} {
		if got := collectiveIn(name); got != plan.AllReduce {
			t.Errorf("%s names %v", name, got)
		}
	}
}

func TestPublishedLogs(t *testing.T) {
	const folder = "../../../../shared/data/logs/"
	if _, err := os.Stat(folder); err != nil {
		t.Skip("the published logs are absent:", err)
	}
	type facts struct {
		collective         plan.Collective
		ranks, hosts, rows int
		lastTime           float64
	}
	for name, want := range map[string]facts{
		"nccl-tests-allreduce-8xa100-old.log":     {plan.AllReduce, 8, 1, 32, 63896},
		"nccl-tests-allgather-8xa100-old.log":     {plan.AllGather, 8, 1, 29, 33646},
		"nccl-tests-allreduce-8xh100.log":         {plan.AllReduce, 8, 1, 32, 62648},
		"nccl-tests-allreduce-2x8xh100.log":       {plan.AllReduce, 16, 0, 31, 34448.4},
		"rccl-tests-allreduce-8xmi300x.log":       {plan.AllReduce, 8, 1, 32, 94254},
		"mi300x-cpx-64rank-allreduce-latency.csv": {plan.AllReduce, 0, 0, 7, 21541},
	} {
		runs, err := Read(folder + name)
		if err != nil {
			t.Fatal(err)
		}
		r := runs[0]
		if got := (facts{r.Collective, r.Ranks, r.Hosts, len(r.Rows), r.Rows[len(r.Rows)-1].Microseconds}); got != want {
			t.Errorf("%s: %+v, want %+v", name, got, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, seed := range []string{testsLog, latencyTable, benchJSON} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		runs, err := Parse("x", textfile.Decode([]byte(text)))
		if err != nil && !strings.HasPrefix(err.Error(), "x:") {
			t.Errorf("%v names no file", err)
		}
		for _, run := range runs {
			for _, row := range run.Rows {
				if row.Bytes <= 0 || !(row.Microseconds > 0) {
					t.Errorf("accepted %+v", row)
				}
			}
		}
	})
}

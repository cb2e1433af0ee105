package main

import (
	"encoding/json"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/tools/benchlog"
)

func benchJSON(t *testing.T, flags string) (report benchReport) {
	t.Helper()
	got := runShoal(t, strings.Fields("bench --json -n 2 -w 1 "+flags)...)
	if err := json.Unmarshal([]byte(got.stdout), &report); err != nil || got.status != 0 || report.Wrong != 0 {
		t.Fatalf("%s: %v, %+v", flags, err, got)
	}
	return report
}

func TestBenchRunsEveryCollective(t *testing.T) {
	for collective, busFactor := range map[string]float64{
		"allreduce": 4.0 / 3, "allgather": 2.0 / 3, "reducescatter": 2.0 / 3, "alltoall": 2.0 / 3, "gather": 2.0 / 3,
		"scatter": 2.0 / 3, "broadcast": 1, "reduce": 1, "sendrecv": 1,
	} {
		report := benchJSON(t, collective+" --ranks 3 -b 12 -e 1M -f 17 -r 1 -u 1")
		if len(report.Results) != 5 || report.Collective != collective || report.Ranks != 3 {
			t.Errorf("%s: got %+v", collective, report)
		}
		for _, result := range report.Results {
			if want := float64(result.Bytes) / result.Microseconds / 1e3 * busFactor; result.BusBW < 0.999*want || result.BusBW > 1.001*want {
				t.Errorf("%s: got %+v, want a bus bandwidth of %v", collective, result, want)
			}
		}
	}
}

func TestBenchFlagsShapeTheSweep(t *testing.T) {
	for flags, rows := range map[string]int{
		"-b 1K -e 1K -d all -o all":       6*8 + 8*5,
		"-b 0 -e 3K -i 1K --touch -a 3":   4,
		"-e 64 -m 3 -c 2 -z 1":            4,
		"-e 64 -R 2 -z 3 --ranks 1":       4,
		"broadcast -e 8 -r all --ranks 4": 4,
	} {
		if report := benchJSON(t, flags); len(report.Results) != rows {
			t.Errorf("%s: got %d rows, want %d", flags, len(report.Results), rows)
		}
	}
	if result := benchJSON(t, "-b 4K -e 4K --algo ring --proto ll").Results[0]; result.Algorithm != "ring" || result.Protocol != "ll" {
		t.Errorf("got %+v", result)
	}
}

func TestBenchReportsTheErrorOfCompression(t *testing.T) {
	for flags, want := range map[string][2]float64{
		"allreduce --compress fp8 -o avg":           {0.02, 0.04},
		"reducescatter --compress int8 -d bfloat16": {0.002, 0.01},
		"allgather --compress fp8 -d float16 -m 2":  {0.02, 0.03},
		"alltoall --compress int8 -u 1":             {0.002, 0.01},
		"allreduce --compress auto":                 {0, 0}, // in shared memory
	} {
		r := benchJSON(t, flags+" --ranks 3 -b 300K -e 300K").Results[0]
		if min(r.Error, r.InPlace.Error) < want[0] || max(r.Error, r.InPlace.Error) > want[1] ||
			(r.Compression == "") != (want[1] == 0) || !strings.Contains(flags, r.Compression) {
			t.Errorf("%s: got %+v", flags, r)
		}
	}
	t.Setenv("RCCL_LOW_PRECISION_ENABLE", "1")
	t.Setenv("SHOAL_LOW_PRECISION_MIN_BYTES", "2K")
	if got := runShoal(t, "bench", "-b", "1K", "-e", "2K"); got.status != 0 || strings.Count(got.stdout, "/fp8  error ") != 1 {
		t.Errorf("got %+v", got)
	}
}

func TestBenchIsOneRankUnderALauncher(t *testing.T) {
	got := runShoal(t, "run", "-n", "3", "--no-prefix", "--", os.Args[0], "bench", "-b", "1K", "-e", "1K", "-n", "2")
	rows := slices.DeleteFunc(slices.Collect(strings.Lines(got.stdout)), func(line string) bool { return line[0] == '#' })
	if got.status != 0 || len(rows) != 1 || !strings.Contains(got.stdout, "Rank  2") || !strings.Contains(got.stdout, "values : 0 OK") {
		t.Fatalf("got %+v", got)
	}
	columns := strings.Fields(rows[0])
	if !slices.Equal(columns[:5], []string{"1024", "256", "float32", "sum", "-1"}) || columns[8] != "0" || columns[12] != "0" {
		t.Errorf("got %q", columns)
	}
}

func TestBenchRefusesBadFlags(t *testing.T) {
	wantAdvice(t, map[string]string{
		"bench barrier":               "use allreduce",
		"bench -b 4X":                 "--minbytes",
		"bench -b 2M -e 1M":           "swap them",
		"bench -e 1000T":              "lower --maxbytes",
		"bench -i 1":                  "raise --stepbytes",
		"bench allgather -e 4":        "raise --maxbytes",
		"bench -d quad":               "bfloat16",
		"bench -o xor":                "--datatype int32",
		"bench --ranks 0":             "--ranks is 0",
		"bench reduce -r 2":           "--root is 2",
		"bench -n 0":                  "--iters is 0",
		"bench -G 1":                  "--device gpu",
		"bench --device tpu":          "cpu or gpu",
		"bench --compress fp4":        "int8",
		"bench --compress fp8 -o max": "sum or avg",
		"bench --algo quick":          "dda-flat",
		"bench --device gpu -z 9":     "--blocking is 9",
	})
}

func TestBenchNamesTheKernelAndTransports(t *testing.T) {
	if testing.Short() {
		t.Skip("compiles the kernels")
	}
	t.Setenv(twoEmulatedGPUs, "1")
	t.Setenv("NCCL_P2P_DISABLE", "1")
	arguments := []string{"bench", "--device", "gpu", "--algo", "ring", "--proto", "simple", "-b", "1K", "-e", "1K", "-n", "1", "-w", "0"}
	table := runShoal(t, arguments...)
	if !strings.Contains(table.stdout, "ring/simple  interpreter over shared-host\n") {
		t.Errorf("got %+v", table)
	}
	parser := benchlog.NewParser("table")
	for number, line := range strings.Split(table.stdout, "\n") {
		_ = parser.Take(number+1, line) // Runs returns the error too
	}
	if runs, err := parser.Runs(); err != nil || runs[0].Rows[0].Protocol != "simple" {
		t.Errorf("the table reads back as %+v, %v", runs, err)
	}
	report := decodeReport[benchReport](t, arguments...)
	if result := report.Results[0]; result.Kernel != "interpreter" || result.Transports != "shared-host" {
		t.Errorf("got %+v", result)
	}
}

package sim_test

import (
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/textfile"
	"github.com/shoal/shoal/internal/tools/benchlog"
	"github.com/shoal/shoal/internal/tools/sim"
	"github.com/shoal/shoal/internal/topo"
	"github.com/shoal/shoal/internal/topo/topotest"
)

// A docsTable has a size at the head of each row, apart from a last one that may sum up.
type docsTable struct {
	*testing.T
	rows  [][]string
	sizes []int
}

// readTable returns the table of a page whose header starts so.
func readTable(t *testing.T, page, header string) docsTable {
	_, text, found := strings.Cut(string(must(os.ReadFile("../../../docs/"+page))), "\n"+header)
	if text, _, _ = strings.Cut(text, "\n\n"); !found {
		t.Fatalf("no table starts with %q", header)
	}
	table := docsTable{T: t}
	for _, line := range strings.Split(text, "\n")[2:] {
		cells := strings.Split(strings.Trim(line, "| "), " | ")
		table.rows = append(table.rows, cells)
		if size, err := textfile.ParseSize(strings.ReplaceAll(cells[0], " ", "")); err == nil {
			table.sizes = append(table.sizes, size)
		}
	}
	return table
}

// want allows for rounding to whole numbers, and for processors that round differently.
func (d docsTable) want(column int, figures []float64) {
	d.Helper()
	if len(figures) != len(d.rows) {
		d.Fatalf("the table has %d rows, want %d", len(d.rows), len(figures))
	}
	for i, row := range d.rows {
		stated, err := strconv.ParseFloat(strings.ReplaceAll(row[column], ",", ""), 64)
		if err != nil || math.Abs(stated-figures[i]) > 0.5+0.01*figures[i] {
			d.Errorf("column %d says %s for %s; it should be %.0f", column, row[column], row[0], figures)
			return
		}
	}
}

func published(t *testing.T, topology string) *topo.Machine {
	return must(topo.ReadFile(topotest.Shared(t, "topology/"+topology+".xml")))
}

// measured returns the best time of a log at each size.
func measured(t *testing.T, log string, sizes []int) (times []float64) {
	times = slices.Repeat([]float64{math.MaxFloat32}, len(sizes))
	for _, run := range must(benchlog.Read(topotest.Shared(t, "logs/"+log))) {
		for _, row := range run.Rows {
			if i := slices.Index(sizes, row.Bytes); i >= 0 {
				times[i] = min(times[i], row.Microseconds)
			}
		}
	}
	return times
}

func TestTheDocsGiveTheEnginesPredictions(t *testing.T) {
	table := readTable(t, "topology.md", "| Size | 4 x 8 MI300X")
	withBandwidth := func(times []float64, ranks int) []float64 {
		last := len(times) - 1
		return append(times, plan.AllReduce.BusFactor(ranks)*float64(table.sizes[last])/times[last]/1e3)
	}
	for i, c := range []struct {
		topology string
		hosts    int
	}{{"mi300x-8gpu-8nic", 4}, {"h100-oci-full", 4}, {"h100-oci-full", 2}} {
		var times []float64
		for _, result := range onEngine(sim.Hardware{Machine: published(t, c.topology)}, c.hosts, plan.AllReduce, plan.AnyAlgorithm, 0, table.sizes...) {
			times = append(times, result.Predicted)
		}
		table.want(1+i, withBandwidth(times, 8*c.hosts))
	}
	table.want(4, withBandwidth(measured(t, "nccl-tests-allreduce-2x8xh100.log", table.sizes), 16))
	table.want(5, withBandwidth(measured(t, "rccl-tests-allreduce-8xmi300x.log", table.sizes), 8))
}

func TestTheDocsGiveThePredictionsForCPX(t *testing.T) {
	const log = "mi300x-cpx-64rank-allreduce-latency.csv"
	table := readTable(t, "topology.md", "| Size | RCCL's best")
	figures := must(sim.Calibrate([]*sim.Log{realLog(t, "mi300x-8gpu-8nic", log)}, fittedSizes))
	c := must(sim.NewCluster(sim.Hardware{Machine: must(published(t, "mi300x-8gpu-8nic").AsCPX())}, 1, 64))
	table.want(1, measured(t, log, table.sizes))
	for i, algorithms := range [][]plan.Algorithm{{plan.DDAFlat, plan.DDATree}, {plan.Ring}, {plan.Tree}} {
		times := slices.Repeat([]float64{math.MaxFloat32}, len(table.sizes))
		for _, algorithm := range algorithms {
			profile := must(c.Profile(c.Spec(plan.AllReduce, algorithm, sim.DefaultChannels)))
			for row, size := range table.sizes {
				times[row] = min(times[row], profile.Predict(figures, plan.AnyProtocol, size).Microseconds)
			}
		}
		table.want(2+i, times)
	}
}

func TestTheDocsGiveThePredictionsForOneHostOfAMDs(t *testing.T) {
	table := readTable(t, "amd.md", "| Size | 8 MI300X")
	spx := published(t, "mi300x-8gpu-8nic")
	predict := func(machine *topo.Machine, log string) (predicted, logged []float64) {
		cluster := must(sim.NewCluster(sim.Hardware{Machine: machine}, 1, len(machine.GPUs)))
		report := must(cluster.PredictEngine(plan.AllReduce, plan.AnyAlgorithm, 0, table.sizes))
		if log != "" {
			report = must(report, report.Compare(topotest.Shared(t, "logs/"+log)))
		}
		for _, result := range report.Results {
			predicted, logged = append(predicted, result.Predicted), append(logged, result.Measured)
		}
		return predicted, logged
	}
	predicted, logged := predict(spx, "rccl-tests-allreduce-8xmi300x.log")
	table.want(1, predicted)
	table.want(2, logged)
	predicted, logged = predict(must(spx.AsCPX()), "mi300x-cpx-64rank-allreduce-latency.csv")
	table.want(3, predicted)
	table.want(4, logged)
	predicted, _ = predict(published(t, "mi350-8gpu-8nic"), "")
	table.want(5, predicted)
}

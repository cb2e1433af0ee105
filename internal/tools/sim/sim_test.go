package sim_test

import (
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/tools/sim"
	"github.com/shoal/shoal/internal/topo"
	"github.com/shoal/shoal/internal/topo/topotest"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func mi300x(partitions int) *topo.Machine {
	return must(topo.ParseXML(topotest.MI300X(8, partitions), "made up"))
}

// The expected times are those of the busiest link, worked out by hand.
func TestLargeCallsTakeTheTimeOfTheBusiestLink(t *testing.T) {
	const bytes, xgmi, nic = 64 << 30, 48e3, 48e3 // the NIC's PCIe link is narrower than its port
	spx, cpx := sim.Hardware{Machine: mi300x(1)}, sim.Hardware{Machine: mi300x(8)}
	for name, test := range map[string]struct {
		hardware        sim.Hardware
		hosts, channels int
		algorithm       plan.Algorithm
		perByte         float64
	}{
		"one ring uses one link of seven":     {spx, 1, 1, plan.Ring, 2 * 7.0 / 8 / xgmi},
		"seven rings use all":                 {spx, 1, 7, plan.Ring, 2.0 / 8 / xgmi},
		"64 pairs of partitions share a link": {cpx, 1, 1, plan.DDATree, 2 / xgmi},
		"packages add up first":               {cpx, 1, 1, plan.Tree, 2.0 / 8 / xgmi},
		"each GPU has a NIC":                  {spx, 4, 4, plan.DDATree, 2 * 24.0 / 32 / nic},
		"a slow network":                      {sim.Hardware{Machine: spx.Machine, NICGBps: 1}, 4, 4, plan.Ring, 2 * 3.0 / 4 / 8 / 1e3},
		"partitions share their NIC":          {sim.Hardware{Machine: cpx.Machine, NICGBps: 1}, 2, 1, plan.Tree, 1.0 / 8 / 1e3},
		"slow ranks":                          {sim.Hardware{Machine: spx.Machine, RankGBps: 2}, 1, 1, plan.DDATree, 2 * 7.0 / 8 / 2e3},
	} {
		c := must(sim.NewCluster(test.hardware, test.hosts, len(test.hardware.Machine.GPUs)))
		got := must(c.Profile(c.Spec(plan.AllReduce, test.algorithm, test.channels))).Predict(sim.Typical, plan.Simple, bytes)
		if want := test.perByte * bytes; math.Abs(got.Microseconds/want-1) > 0.01 {
			t.Errorf("%s: %.0f us, want %.0f", name, got.Microseconds, want)
		}
	}
}

// Selection takes a call's work from a formula, and the simulator from the plan. Where links set the pace, the
// two differ only by the share of a link that selection expects a kernel to fill.
func TestSelectionAgreesOnLargeCalls(t *testing.T) {
	const ranks, partBytes = 8, 1 << 30
	c := must(sim.NewCluster(sim.Hardware{Machine: mi300x(1)}, 1, ranks))
	m := algo.OnGPUs(ranks, algo.GPUs{Blocks: 80, PairGBps: 48, EgressGBps: 336, RoundTrip: 4}, nil)
	for _, algorithm := range []plan.Algorithm{plan.DDAFlat, plan.DDATree, plan.Ring} {
		for _, collective := range []plan.Collective{plan.AllReduce, plan.AllGather, plan.ReduceScatter, plan.AllToAll} {
			if !plan.Applies(collective, algorithm) {
				continue
			}
			profile := must(c.Profile(m.Spec(collective, algorithm, 0)))
			simulated := profile.Predict(sim.Typical, plan.Simple, partBytes*max(collective.Parts(ranks))).Microseconds
			priced := m.Price(call.Shape{Collective: collective, Algorithm: algorithm, Protocol: plan.Simple, Type: reduce.Uint8, Count: partBytes})
			if ratio := priced / simulated; ratio < 0.99 || ratio > 1.12 {
				t.Errorf("%v of %v: selection expects %.0f us, and the simulator %.0f", algorithm, collective, priced, simulated)
			}
		}
	}
}

func TestSmallCallsTakeTheTimeOfTheirHops(t *testing.T) {
	c := must(sim.NewCluster(sim.Hardware{Machine: mi300x(1)}, 128, 8))
	report := sim.NewReport(c, plan.AllReduce, sim.Typical, nil, nil)
	report.Add("tree", must(c.Profile(c.Spec(plan.AllReduce, plan.Tree, 1))), plan.AnyProtocol, []int{8})
	// The top of a tree of 128 hosts is seven hops from the deepest.
	tree := report.Plans[0]
	least := sim.Typical.Start + 2*sim.Typical.Inside.LLHop + 14*sim.Typical.Network.LLHop
	if time := tree.Results[0].Predicted; tree.Hops != 2 || tree.NetworkHops != 14 || time < least || time > 1.3*least {
		t.Errorf("got %+v, want a little over %.0f us", tree, least)
	}
	if !strings.HasPrefix(report.String(), "PREDICTION") {
		t.Errorf("the report is not labelled:\n%s", report)
	}
}

var fittedSizes = []int{1 << 10, 16 << 20, 1 << 30}

func realLog(t *testing.T, topology, log string) *sim.Log {
	machine := must(topo.ReadFile(topotest.Shared(t, "topology/"+topology+".xml")))
	if strings.Contains(log, "cpx") {
		machine = must(machine.AsCPX())
	}
	c := must(sim.NewCluster(sim.Hardware{Machine: machine}, 1, len(machine.GPUs)))
	return must(c.ReadLog(topotest.Shared(t, "logs/"+log), plan.AllReduce))
}

func TestThreeSizesPredictTheRest(t *testing.T) {
	for log, topology := range map[string]string{
		"nccl-tests-allreduce-8xh100.log":         "h100-oci-full",
		"nccl-tests-allreduce-2x8xh100.log":       "h100-oci-full",
		"nccl-tests-allreduce-8xa100-old.log":     "h100-oci-full",
		"nccl-tests-allgather-8xa100-old.log":     "h100-oci-full",
		"rccl-tests-allreduce-8xmi300x.log":       "mi300x-8gpu-8nic",
		"mi300x-cpx-64rank-allreduce-latency.csv": "mi300x-8gpu-8nic",
	} {
		l := realLog(t, topology, log)
		c := l.Compare(must(sim.Calibrate([]*sim.Log{l}, fittedSizes)))
		if t.Logf("%s: median %.3f, worst %.3f", log, c.MedianError, c.WorstError); c.MedianError >= 0.15 || c.Unseen != len(c.Rows)-3 {
			t.Errorf("%s: %d of %d rows are unseen", log, c.Unseen, len(c.Rows))
		}
	}
}

func TestASecondLogFitsOnlyTheNetwork(t *testing.T) {
	one, two := realLog(t, "h100-oci-full", "nccl-tests-allreduce-8xh100.log"), realLog(t, "h100-oci-full", "nccl-tests-allreduce-2x8xh100.log")
	inside := must(sim.Calibrate([]*sim.Log{one}, fittedSizes))
	if rows := two.Compare(inside).Rows; math.Abs(rows[len(rows)-1].Error) > 0.1 {
		t.Errorf("from one host alone, the largest size on two is %+v", rows[len(rows)-1])
	}
	both := must(sim.Calibrate([]*sim.Log{two, one}, fittedSizes))
	if both.Start != inside.Start || both.Inside != inside.Inside || both.Network == inside.Network {
		t.Errorf("%+v became %+v", inside, both)
	}
	if _, err := sim.Calibrate([]*sim.Log{one, one}, fittedSizes); err == nil {
		t.Error("two logs of one host were accepted")
	}
}

func TestUnusableInputSaysWhatToChange(t *testing.T) {
	noNICs := mi300x(1)
	noNICs.NICs = nil
	cluster := func(m *topo.Machine, hosts, perHost int) error {
		_, err := sim.NewCluster(sim.Hardware{Machine: m}, hosts, perHost)
		return err
	}
	short := filepath.Join(t.TempDir(), "short.csv")
	if err := os.WriteFile(short, []byte("bytes,ring_simple_us\n8,20\n16,21\n"), 0o644); err != nil {
		t.Fatal(err)
	}
	c := must(sim.NewCluster(sim.Hardware{Machine: noNICs}, 1, 8))
	_, tooShort := sim.Calibrate([]*sim.Log{must(c.ReadLog(short, plan.AllReduce))}, fittedSizes)
	_, otherRanks := c.ProfileOf(must(plan.BuildAll(plan.Spec{Algorithm: plan.Ring, Ranks: 4})))
	for want, err := range map[string]error{
		"--file": cluster(&topo.Machine{}, 1, 0), "1 to 8": cluster(noNICs, 1, 9), "1 to 512": cluster(noNICs, 513, 8),
		"--nic-gbps": cluster(noNICs, 2, 8), "short.csv: only 1": tooShort, "--gpus": otherRanks,
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

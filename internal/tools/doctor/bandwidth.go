package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/textfile"
	"github.com/shoal/shoal/internal/tools/bench"
	"github.com/shoal/shoal/internal/tools/benchlog"
)

// Hardware supplies what a benchmark's log may not say. Zero values leave it to the log.
type Hardware struct {
	GPU         string
	Hosts       int
	NetworkGbps int // of one host
	// These are the RDMA ports of a host and the rate of one, as the job's messages give them.
	ports, portGbps int
}

// board is what eight GPUs of a kind reach, in bus GB/s at large sizes. docs/doctor.md gives the sources.
type board struct {
	model   string
	peak    float64
	mesh    bool // each peer has a link of its own, so fewer GPUs reach less
	nicGbps int  // the usual NIC beside each GPU
}

var boards = []board{
	{"MI300X", 318, true, 400}, {"MI325X", 318, true, 400}, {"MI350X", 381, true, 400}, {"MI355X", 381, true, 400},
	{"H100", 370, false, 400}, {"H200", 370, false, 400}, {"B200", 720, false, 400}, {"A100", 235, false, 200},
}

const (
	// judgedBytes is the least size at which bandwidth outweighs latency.
	judgedBytes = 64 << 20
	// startMicroseconds is about what a large call takes in published logs beyond its bytes' share.
	startMicroseconds = 100
	// Between hosts, each step of a ring or each level of a tree adds about this much, by NCCL's own model.
	ringStepMicroseconds, treeLevelMicroseconds = 3.4, 60
	// treeShare is what trees reach of a ring's bandwidth on many hosts.
	treeShare = 0.6
	// Two hosts add up their own terms first, so an all-reduce sends half of what its bus bandwidth counts. It gains this much.
	twoHostGain    = 1.6
	healthyShare   = 0.8
	wireEfficiency = 0.92
	// pcieGBps is more than a PCIe 5 link carries.
	pcieGBps = 64
)

func findBoard(name string) (board, bool) {
	name = strings.ToUpper(name)
	// These are other products: cards without a board's links, and superchips.
	other := slices.ContainsFunc([]string{"PCIE", "NVL", "GH200", "GB200", "A1000", "MIG"}, func(word string) bool { return strings.Contains(name, word) })
	i := slices.IndexFunc(boards, func(b board) bool { return strings.Contains(name, b.model) })
	if i < 0 || other {
		return board{}, false
	}
	return boards[i], true
}

func knownModels() string {
	var models []string
	for _, b := range boards {
		models = append(models, b.model)
	}
	return strings.Join(models, ", ")
}

func (h Hardware) check() error {
	if _, known := findBoard(h.GPU); h.GPU != "" && !known {
		return fmt.Errorf("there is no figure for --gpu %q: name one of %s", h.GPU, knownModels())
	}
	if h.Hosts < 0 || h.NetworkGbps < 0 {
		return errors.New("--hosts and --network-gbps must not be negative")
	}
	return nil
}

// CheckBenchmark looks for wrong results, and compares the bandwidth with what the hardware should reach.
func (r *Report) CheckBenchmark(run benchlog.Run, h Hardware) {
	where := run.Path
	if run.Line > 0 {
		where += fmt.Sprint(":", run.Line)
	}
	if i := slices.IndexFunc(run.Rows, func(row benchlog.Row) bool { return row.Wrong > 0 }); i >= 0 {
		r.Add(Problem, "wrong-results", fmt.Sprintf("%s:%d: %d elements were wrong", run.Path, run.Rows[i].Line, run.Rows[i].Wrong),
			"run shoal doctor --selftest --link-errors on each host to find the path at fault")
	}
	if run.Unchecked {
		r.state("%s: the benchmark did not check its results", where)
	}
	expected, why, fix := expect(run, h)
	if expected == nil {
		r.Add(Note, "bandwidth", where+" is not compared, because "+why, fix)
		return
	}
	// The best size counts, so that one disturbed row raises no alarm.
	var best benchlog.Row
	var got, should float64
	for _, row := range run.Rows {
		moved := float64(row.Bytes) / 1000 * bench.Workload{Collective: run.Collective, Ranks: run.Ranks}.BusFactor()
		reached, due := moved/row.Microseconds, moved/expected.microseconds(run, moved)
		if row.Bytes >= judgedBytes && row.Microseconds > 0 && reached >= got {
			best, got, should = row, reached, due
		}
	}
	summary := fmt.Sprintf("%s: %v reaches a bus bandwidth of %.0f GB/s at %s, %.0f%% of the %.0f GB/s that %s should reach",
		where, run.Collective, got, textfile.FormatSize(best.Bytes), 100*got/should, should, expected.setup)
	switch restrictions := restrictionsOf(run, best); {
	case got >= healthyShare*should:
		r.state("%s", summary)
	case restrictions != nil:
		r.Add(Note, "bandwidth", summary+"; it was made with "+some(restrictions)+", which may be why", "run the benchmark without that to judge the hardware")
	case expected.hosts > 1:
		r.Add(Problem, "bandwidth", summary, "run the benchmark on each host alone; if that is healthy, give shoal doctor a log with "+
			"NCCL_DEBUG=INFO, to find missing NICs and channels without GDRDMA; if the network is slower by design, pass --network-gbps")
	case got < pcieGBps:
		r.Add(Problem, "bandwidth", summary+"; that is the speed of PCIe", "unset NCCL_P2P_DISABLE, and run shoal doctor on that host to find a link that is down")
	default:
		r.Add(Problem, "bandwidth", summary, "unset NCCL_ALGO, NCCL_PROTO and NCCL_MAX_NCHANNELS, see that nothing else uses the GPUs, "+
			"and run shoal doctor --selftest on that host to find a slow link")
	}
}

// restrictionsOf lists how a row was made that a library at its best would not be.
func restrictionsOf(run benchlog.Run, row benchlog.Row) []string {
	all := slices.Clone(run.Restrictions)
	if !run.Shoal && row.Algorithm != "" && !slices.Contains([]string{"ring", "nvls", "nvlstree"}, row.Algorithm) {
		all = append(all, "the algorithm "+row.Algorithm)
	}
	if row.Protocol == "ll" {
		all = append(all, "the protocol ll")
	}
	if run.Collective != plan.AllGather && (strings.Contains(row.Type, "int8") || strings.Contains(row.Type, "f8")) {
		all = append(all, "sums of "+row.Type)
	}
	return all
}

type expectation struct {
	peak  float64
	hosts int
	setup string
}

// microseconds returns the time of a call whose bus traffic takes moved microseconds at 1 GB/s.
func (e *expectation) microseconds(run benchlog.Run, moved float64) float64 {
	time := startMicroseconds + moved/e.peak
	if e.hosts == 1 {
		return time
	}
	ring := float64(run.Ranks-1) * ringStepMicroseconds
	if run.Collective != plan.AllReduce {
		return time + ring
	}
	return min(time+2*ring, startMicroseconds+treeLevelMicroseconds*math.Log2(float64(e.hosts))+moved/(treeShare*e.peak))
}

// expect returns the speed that a run should reach. If that is unknown, it says why and what to do.
func expect(run benchlog.Run, h Hardware) (_ *expectation, why, fix string) {
	b, known := findBoard(cmp.Or(h.GPU, run.Device, filepath.Base(run.Path)))
	hosts := cmp.Or(h.Hosts, run.Hosts, max(1, (run.Ranks+boardPackages-1)/boardPackages))
	local := run.Ranks / hosts
	switch {
	case !slices.Contains([]plan.Collective{plan.AllReduce, plan.AllGather, plan.ReduceScatter}, run.Collective):
		return nil, "it does not name all-reduce, all-gather or reduce-scatter", "time one of these, and put its name in the file's"
	case run.Ranks < 2 || local == 0:
		return nil, "it does not show two or more ranks, and one on each host", "give the benchmark's whole output, with its list of devices"
	case run.InHostMemory():
		return nil, "it ran in host memory", "time GPUs, with shoal bench --device gpu -e 1G"
	case !known:
		return nil, "there is no figure for its GPUs: " + cmp.Or(run.Device, "it does not name them"), "pass --gpu with one of " + knownModels()
	case local > boardPackages || run.SharesGPUs && h.Hosts == 0:
		return nil, "its ranks share GPUs, or use partitions of them", "run one rank on each whole GPU, or pass --hosts"
	case !slices.ContainsFunc(run.Rows, func(row benchlog.Row) bool { return row.Bytes >= judgedBytes && row.Microseconds > 0 }):
		return nil, "its sizes are too small to show bandwidth", "run the benchmark with -e 1G"
	}
	e := &expectation{peak: b.peak, hosts: hosts, setup: fmt.Sprint(run.Ranks, " ", b.model)}
	if b.mesh && local > 1 {
		e.peak *= float64(local-1) / (boardPackages - 1)
	}
	if hosts > 1 {
		// Groups that run side by side share a host's NICs as they share its GPUs.
		share := float64(local) / float64(max(local, min(boardPackages, local*run.Groups)))
		gbps := int(share * float64(cmp.Or(h.NetworkGbps, min(cmp.Or(h.ports, boardPackages), int(float64(local)/share))*cmp.Or(h.portGbps, b.nicGbps))))
		network := wireEfficiency * float64(max(1, gbps)) / 8
		if hosts == 2 && local > 1 && run.Collective == plan.AllReduce && e.peak >= twoHostGain*network {
			network *= twoHostGain
		}
		e.peak = min(e.peak, network)
		e.setup += fmt.Sprintf(" on %d hosts with %d Gb/s each", hosts, gbps)
	}
	if run.Groups > 1 {
		e.setup += fmt.Sprintf(", in each of %d groups,", run.Groups)
	}
	if h.GPU == "" && run.Device == "" {
		e.setup += " (going by the file's name)"
	}
	return e, "", ""
}

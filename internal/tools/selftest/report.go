package selftest

import (
	"cmp"
	"fmt"
	"runtime/debug"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/shoal/shoal/internal/device"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/textfile"
	"github.com/shoal/shoal/internal/tools/benchlog"
	"github.com/shoal/shoal/internal/tools/doctor"
	"github.com/shoal/shoal/internal/tools/rails"
	"github.com/shoal/shoal/internal/topo"
)

// Report adds the sessions to the doctor's report on the machine.
type Report struct {
	*doctor.Report
	Build    string   `json:"build"`
	GPUs     []GPU    `json:"gpus"`
	Topology string   `json:"topology"`
	Sessions []Result `json:"sessions"`
	// Network is there instead of GPUs and sessions if a launcher ran the test on several hosts.
	Network *rails.Result `json:"network,omitempty"`

	machine *topo.Machine
}

// GPU is a device as its runtime shows it.
type GPU struct {
	Name   string `json:"name"`
	Target string `json:"target"`
	BusID  string `json:"bus_id"`
}

// Result is a session and what came of it.
type Result struct {
	Session
	Outcome
	// Link is a pair's, and PlannedGBps what it should carry each way; both are empty where that is unknown.
	Link        topo.Kind `json:"link,omitempty"`
	PlannedGBps float64   `json:"planned_gbps,omitempty"`
}

func newReport(examined *doctor.Report, machine *topo.Machine) *Report {
	r := &Report{Report: examined, GPUs: []GPU{}, Sessions: []Result{}, Topology: string(machine.XML()), machine: machine}
	if build, ok := debug.ReadBuildInfo(); ok {
		r.Build = build.Main.Version + " " + build.GoVersion
	}
	return r
}

// NewReport finds the GPUs, or says why there are none.
func NewReport(examined *doctor.Report, machine *topo.Machine) (*Report, error) {
	r := newReport(examined, machine)
	vendor, err := device.OpenDriver()
	if err != nil {
		return nil, err
	}
	count, err := vendor.Count()
	if err != nil {
		return nil, err
	}
	for ordinal := range max(1, count) { // with none, the driver says so
		device, err := vendor.Open(ordinal)
		if err != nil {
			return nil, fmt.Errorf("GPU %d: %w", ordinal, err)
		}
		info := device.Info()
		r.GPUs = append(r.GPUs, GPU{info.Name, info.Target, info.BusID})
	}
	return r, nil
}

// Plan lists the sessions for the report's GPUs.
func (r *Report) Plan(bytes int) []Session {
	var busIDs []string
	for _, g := range r.GPUs {
		busIDs = append(busIDs, g.BusID)
	}
	return Plan(busIDs, bytes)
}

const sendUs = "send the report to Shoal's maintainers"

// Record adds a session, with findings if it failed, left its path or gave wrong results.
func (r *Report) Record(s Session, o Outcome) {
	result := Result{Session: s, Outcome: o}
	a, b := r.machine.GPUAt(r.GPUs[s.GPUs[0]].BusID), r.machine.GPUAt(r.GPUs[s.GPUs[1]].BusID)
	if len(s.GPUs) == 2 && s.Path.usesPeerMemory() && a >= 0 && b >= 0 {
		c := r.machine.Connections()[a][b]
		result.Link, result.PlannedGBps = c.Kind, c.GBps
	}
	r.Sessions = append(r.Sessions, result)
	if o.Error != "" {
		r.Add(doctor.Problem, "selftest-failed", fmt.Sprintf("%v failed: %s", s, o.Error), "act on the other findings; if none explains it, "+sendUs)
	}
	if s.Path.usesPeerMemory() && o.avoidedPeerMemory() {
		r.noteNoPeerMemory(result)
	}
	var wrong []string
	for _, m := range o.Measurements {
		if m.Wrong > 0 {
			wrong = append(wrong, fmt.Sprintf("%d in %s of %d bytes (%s, %s/%s)", m.Wrong, m.Collective, m.Bytes, m.Type, m.Algorithm, m.Protocol))
		}
	}
	if wrong == nil {
		return
	}
	fix := "do not use these GPUs together; check them with --link-errors, and " + sendUs
	if !slices.ContainsFunc(o.Measurements, func(m Measurement) bool { return m.Wrong > 0 && m.Protocol != plan.LL128.String() }) {
		fix = "only ll128 is wrong: set NCCL_PROTO=^LL128, and " + sendUs
	}
	r.Add(doctor.Problem, "wrong-results", fmt.Sprintf("%v gave wrong elements in %d of %d trials: %s",
		s, len(wrong), len(o.Measurements), strings.Join(wrong[:min(3, len(wrong))], ", ")), fix)
}

// noteNoPeerMemory reports a session that passed over another path than it was meant to test. Many cards on PCIe
// have no peer access, so that alone is no fault.
func (r *Report) noteNoPeerMemory(s Result) {
	severity := doctor.Note
	if s.Link != "" && s.Link != topo.PCIe {
		severity = doctor.Problem
	}
	r.Add(severity, "no-peer-memory", fmt.Sprintf("%v could not all use each other's memory, and ran over %s", s.Session, s.transports()),
		"if these GPUs should have peer access, run a job with NCCL_DEBUG=INFO, and check the IOMMU and PCIe's ACS")
}

func (o Outcome) transports() (all string) {
	for _, m := range o.Measurements {
		all = joinTransports(all, m.Transports)
	}
	return all
}

func (o Outcome) avoidedPeerMemory() bool {
	all := o.transports()
	return strings.Contains(all, "shared-host") || strings.Contains(all, "network")
}

func (o Outcome) in(role string) Measurement {
	if i := slices.IndexFunc(o.Measurements, func(m Measurement) bool { return m.Role == role }); i >= 0 {
		return o.Measurements[i]
	}
	return Measurement{}
}

// rate returns a pair's bus bandwidth, in the better of the two trials that fill its link.
func (o Outcome) rate() float64 { return max(o.in(bandwidthRole).BusGBps, o.in(exchangeRole).BusGBps) }

const (
	// A pair is slow below this share of the median of its like.
	shareOfPeers = 0.7
	// A planning figure is a link's, which no collective reaches in full.
	shareOfPlan = 0.3
)

// JudgeSpeed compares pairs with each other and with their links, and the whole machine with its kind.
func (r *Report) JudgeSpeed() {
	for _, s := range r.Sessions {
		if s.Error != "" || !s.Path.usesPeerMemory() || s.avoidedPeerMemory() || s.GPUs[0] == s.GPUs[1] {
			continue
		}
		if len(s.GPUs) == 2 {
			r.judgePair(s)
		} else if m := s.in(bandwidthRole); s.Path == IPC {
			r.CheckBenchmark(benchlog.Run{
				Path: "The self-test", Collective: plan.AllReduce, Ranks: len(s.GPUs), Hosts: 1, Device: r.GPUs[0].Name,
				Rows: []benchlog.Row{{Bytes: m.Bytes, Microseconds: m.Microseconds}},
			}, doctor.Hardware{})
		}
	}
}

func (r *Report) judgePair(s Result) {
	var rates []float64
	for _, other := range r.Sessions {
		if len(other.GPUs) == 2 && other.Error == "" && other.Path == s.Path && !other.avoidedPeerMemory() &&
			other.PlannedGBps == s.PlannedGBps {
			rates = append(rates, other.rate())
		}
	}
	slices.Sort(rates)
	const fix = "see that nothing else uses these GPUs, and run again with --link-errors; if it stays slow, "
	if median := rates[len(rates)/2]; s.rate() < shareOfPeers*median {
		r.Add(doctor.Problem, "slow-pair", fmt.Sprintf("%v reach %.1f GB/s, where pairs like them reach %.1f", s.Session, s.rate(), median),
			fix+"have their link checked")
	} else if s.rate() < shareOfPlan*s.PlannedGBps && s.Bytes >= DefaultBytes {
		r.Add(doctor.Note, "slow-pair", fmt.Sprintf("%v reach %.1f GB/s on %s, which should carry %.0f", s.Session, s.rate(), s.Link, s.PlannedGBps),
			fix+sendUs)
	}
}

func (r *Report) String() string {
	if r.Network != nil {
		return r.Network.String() + "\n" + r.Report.String()
	}
	var text strings.Builder
	for ordinal, g := range r.GPUs {
		fmt.Fprintf(&text, "GPU %d: %s (%s) %s\n", ordinal, g.Name, g.Target, g.BusID)
	}
	if len(r.GPUs) == 1 {
		text.WriteString("Two ranks share the only GPU, so no link between GPUs is tested.\n")
	}
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\nGPUs\tpath\tlink\t1K all-reduce, us\tsize\tall-reduce, bus GB/s\tsendrecv, GB/s\ttrials\tresult")
	for _, s := range r.Sessions {
		gpus, verdict := "all", "right"
		if len(s.GPUs) == 2 {
			gpus = fmt.Sprint(s.GPUs[0], ",", s.GPUs[1])
		}
		if slices.ContainsFunc(s.Measurements, func(m Measurement) bool { return m.Wrong > 0 }) {
			verdict = "WRONG"
		} else if s.Error != "" {
			verdict = "FAILED"
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%.1f\t%s\t%.1f\t%.1f\t%d\t%s\n", gpus, s.Path, cmp.Or(s.Link, "-"), s.in(latencyRole).Microseconds,
			textfile.FormatSize(s.Bytes), s.in(bandwidthRole).BusGBps, s.in(exchangeRole).BusGBps, len(s.Measurements), verdict)
	}
	_ = table.Flush() // a Builder never fails
	return text.String() + "\n" + r.Report.String()
}

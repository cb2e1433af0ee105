package rails

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/shoal/shoal/internal/tools/doctor"
)

const (
	// A transfer is slow below this share of the upper quartile of its like. One bad adapter spoils two transfers, which
	// in a small job is too many for the median.
	shareOfLike = 0.7
	// A port's stated rate is that of its signals, and one thread drives it here.
	shareOfStated = 0.5
	// mostRetested bounds the time that a broken fabric takes.
	mostRetested = 16

	checkPort = "check its cable, its port's rate and error counters (ibstat, perfquery), and its PCIe link's width (lspci -vv)"
)

// judge decides what to measure, and what that shows. Every rank has one, and they decide alike.
type judge struct {
	*Result
	report *doctor.Report
	// measure makes transfers at once.
	measure func([]Route) ([]Transfer, error)
	// normal is what each rail's transfers should reach.
	normal []float64
}

func (j *judge) run() error {
	if !j.checkNetworks() {
		return nil
	}
	rails := j.rails()
	for _, rail := range rails {
		j.checkComplete(rail)
		if len(rail) < 2 {
			continue
		}
		var routes []Route
		for i, from := range rail {
			routes = append(routes, Route{From: from, To: rail[(i+1)%len(rail)]})
		}
		transfers, err := j.measure(routes)
		if err != nil {
			return err
		}
		j.Transfers = append(j.Transfers, transfers...)
	}
	j.findNormal(rails)
	var suspects []Transfer
	for index, rail := range rails {
		bad := slices.DeleteFunc(j.onRail(index), j.isGood)
		if len(rail) < 3 || len(bad) < len(rail) {
			suspects = append(suspects, bad...)
			continue
		}
		j.report.Add(doctor.Problem, checkOf(bad[0], "rail"), fmt.Sprintf("rail %d (%s) is bad between all %d hosts: the first transfer %s",
			index, j.Adapters[rail[0]].Name, len(rail), j.outcome(bad[0])),
			"check the rail's switches and the adapters' settings, such as NCCL_IB_GID_INDEX; if it is not meant for jobs, leave it out with NCCL_IB_HCA")
	}
	return j.explain(suspects)
}

// checkNetworks reports whether all hosts have the same.
func (j *judge) checkNetworks() bool {
	having := slices.IndexFunc(j.Hosts, func(h Host) bool { return h.Network != "" })
	if having < 0 {
		j.report.Add(doctor.Problem, "no-adapter", fmt.Sprintf("no host has an RDMA network to test; on %s: %s", j.host(0), j.Hosts[0].Why),
			"give the job its adapters, and the net plugin if they need one; to test a host's GPUs, run without the launcher")
		return false
	}
	same := true
	for i, h := range j.Hosts {
		if network := j.Hosts[having].Network; h.Network != network {
			same = false
			j.report.Add(doctor.Problem, "no-adapter", fmt.Sprintf("%s lacks the network %s of %s, so no host would use it: %s",
				j.host(i), network, j.host(having), cmp.Or(h.Why, "it has "+h.Network)), "repair that host, or leave it out of the job")
		}
	}
	return same
}

func (j *judge) checkComplete(rail []int) {
	present := make([]bool, len(j.Hosts))
	for _, i := range rail {
		present[j.Adapters[i].Host] = true
	}
	for host := range j.Hosts {
		if a := j.Adapters[rail[0]]; !present[host] {
			j.report.Add(doctor.Problem, "adapter-missing", fmt.Sprintf("%s has no active port on rail %d, where %s has %s",
				j.host(host), a.Rail, j.host(a.Host), a.Name), "check that the port is up (ibstat), and that NCCL_IB_HCA is the same on every host")
		}
	}
}

// onRail leaves out retests.
func (r *Result) onRail(rail int) (transfers []Transfer) {
	for _, t := range r.Transfers {
		if !t.Retest && r.Adapters[t.From].Rail == rail {
			transfers = append(transfers, t)
		}
	}
	return transfers
}

// stated returns the highest nominal rate on a rail, so a port that came up at half its rate is held to the full one.
func (r *Result) stated(rail []int) (gbps float64) {
	for _, i := range rail {
		gbps = max(gbps, r.Adapters[i].GBps)
	}
	return gbps
}

// rates returns those of the transfers that worked, from the slowest up.
func rates(transfers []Transfer) (gbps []float64) {
	for _, t := range transfers {
		if t.Error == "" {
			gbps = append(gbps, t.GBps)
		}
	}
	slices.Sort(gbps)
	return gbps
}

// findNormal works out what each rail's transfers should reach, from all rails with the same nominal rate.
func (j *judge) findNormal(rails [][]int) {
	alike := map[float64][]Transfer{}
	for index, rail := range rails {
		alike[j.stated(rail)] = append(alike[j.stated(rail)], j.onRail(index)...)
	}
	for _, rail := range rails {
		normal, stated := 0.0, j.stated(rail)
		if gbps := rates(alike[stated]); gbps != nil {
			normal = gbps[len(gbps)*3/4]
		}
		if j.normal = append(j.normal, normal); normal > 0 && normal < shareOfStated*stated {
			j.report.Add(doctor.Note, "slow-network", fmt.Sprintf("ports that state %.3g GB/s reach %.3g", stated, normal),
				"see that no other job uses the fabric; if it stays slow, check PCIe's ACS and the IOMMU, and on RoCE flow control and NCCL_IB_TC")
		}
	}
}

func (j *judge) isGood(t Transfer) bool {
	return t.Error == "" && t.GBps >= shareOfLike*j.normal[j.Adapters[t.From].Rail]
}

// partners returns routes that try each end of a bad transfer with an adapter that did well. A route is zero if there
// is no such adapter.
func (j *judge) partners(bad Transfer) (routes [2]Route) {
	rail := j.Adapters[bad.From].Rail
	for _, sameRail := range []bool{true, false} {
		for _, t := range j.Transfers {
			from, to := j.Adapters[t.From], j.Adapters[t.To]
			if t.Retest || (from.Rail == rail) != sameRail || j.normal[from.Rail] != j.normal[rail] || !j.isGood(t) {
				continue
			}
			if to.Host != j.Adapters[bad.From].Host {
				routes[0] = cmp.Or(routes[0], Route{From: bad.From, To: t.To})
			}
			if from.Host != j.Adapters[bad.To].Host {
				routes[1] = cmp.Or(routes[1], Route{From: t.From, To: bad.To})
			}
		}
	}
	return routes
}

func (j *judge) retest(route Route) (Transfer, error) {
	transfers, err := j.measure([]Route{route})
	if err != nil {
		return Transfer{}, err
	}
	transfers[0].Retest = true
	j.Transfers = append(j.Transfers, transfers[0])
	return transfers[0], nil
}

// blame is what retests have shown of one adapter.
type blame struct {
	check, fix string
	// outcomes are those of sending and of receiving, or empty.
	outcomes [2]string
}

func (b *blame) String() string {
	switch sending, receiving := b.outcomes[0], b.outcomes[1]; sending {
	case "":
		return "receiving " + receiving
	case receiving:
		return "sending and receiving " + sending
	default:
		if receiving != "" {
			sending += "; receiving " + receiving
		}
		return "sending " + sending
	}
}

func (j *judge) explain(suspects []Transfer) error {
	blamed := map[int]*blame{}
	for i, suspect := range suspects {
		if i >= mostRetested {
			j.blameBoth(suspect, checkPort+", at both ends")
		} else if err := j.explainOne(suspect, blamed); err != nil {
			return err
		}
	}
	for _, index := range slices.Sorted(maps.Keys(blamed)) {
		b := blamed[index]
		j.report.Add(doctor.Problem, b.check, j.adapter(index)+": "+b.String(), b.fix)
	}
	return nil
}

func (j *judge) explainOne(suspect Transfer, blamed map[int]*blame) error {
	again, err := j.retest(suspect.Route)
	if err != nil {
		return err
	}
	if j.isGood(again) {
		j.report.Add(doctor.Note, "unsteady-link", fmt.Sprintf("%s once %s, but not when it was tried alone", j.route(suspect), j.outcome(suspect)),
			"run again while no other job uses the fabric; if it recurs, check the switches' uplinks")
		return nil
	}
	fix := checkPort
	if j.Adapters[suspect.From].GPU != "" || j.Adapters[suspect.To].GPU != "" {
		staged, err := j.retest(Route{suspect.From, suspect.To, true})
		if err != nil {
			return err
		}
		if j.isGood(staged) {
			fix = "host memory does well, so check the way to its GPU: PCIe's ACS, the IOMMU, the GPU's link, and the peer-memory module"
		}
	}
	explained, cleared := false, 0
	for side, route := range j.partners(suspect) {
		if route == (Route{}) {
			continue
		}
		t, err := j.retest(route)
		switch {
		case err != nil:
			return err
		case j.isGood(t):
			cleared++
			continue
		case t.Error != "" && j.Adapters[t.From].Rail != j.Adapters[t.To].Rail:
			continue // some fabrics have no route between rails
		}
		index := [...]int{t.From, t.To}[side]
		blamed[index] = cmp.Or(blamed[index], &blame{check: checkOf(t, "adapter"), fix: fix})
		blamed[index].outcomes[side], explained = j.outcome(t), true
	}
	if cleared == 2 {
		j.blameBoth(again, "both adapters do well with others, so check the switches and cables between them")
	} else if !explained {
		j.blameBoth(again, "it is not known which end is at fault, and a run on three or more hosts would tell; at each, "+fix)
	}
	return nil
}

func (j *judge) blameBoth(t Transfer, fix string) {
	j.report.Add(doctor.Problem, checkOf(t, "link"), j.route(t)+" "+j.outcome(t), fix)
}

func checkOf(t Transfer, what string) string {
	if t.Error != "" {
		return "broken-" + what
	}
	return "slow-" + what
}

func (j *judge) outcome(t Transfer) string {
	if t.Error != "" {
		return "failed (" + t.Error + ")"
	}
	return fmt.Sprintf("reached %.3g GB/s, where adapters like it reach %.3g", t.GBps, j.normal[j.Adapters[t.From].Rail])
}

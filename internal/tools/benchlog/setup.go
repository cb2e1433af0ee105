package benchlog

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/shoal/shoal/internal/textfile"
)

// maxRestrictions is the most restrictions that a finding shows.
const maxRestrictions = 8

var (
	// restriction matches the variables that keep a library from its best, as a script or the library's log gives them.
	restriction = regexp.MustCompile(`\b(NCCL_(?:MAX_NCHANNELS|MAX_CTAS|P2P_DISABLE|IB_DISABLE))(?:=| set by environment to )["']?([1-9]\d*)`)
	// handicaps maps what a run's first lines may say to what it means.
	handicaps = [][2]string{
		{"warmup iters: 0 ", "no warm-up"}, {"blocking enabled", "a wait after each call"},
		{"unalign: 1", "unaligned buffers"}, {"side_work: 1", "other work on the GPUs"},
	}
)

// setup gathers how a run was made.
type setup struct {
	// nccl-tests can split its ranks into groups that run side by side, and then prints the bandwidth of one.
	groupOf    map[int]int
	firstGroup int
	hosts      map[string]bool // of the first group
	rankOn     map[[3]string]int
	sharesGPUs bool
}

func newSetup() setup {
	return setup{groupOf: map[int]int{}, hosts: map[string]bool{}, rankOn: map[[3]string]int{}}
}

// addRank takes the parts of a line of the list of devices. All but the rank may be empty.
func (s *setup) addRank(rank int, group, host, device, bus string) {
	number, _ := strconv.Atoi(group)
	if len(s.groupOf) == 0 {
		s.firstGroup = number
	}
	if s.groupOf[rank] = number; host == "" {
		return
	}
	if host = textfile.Keep(host); number == s.firstGroup {
		s.hosts[host] = true
	}
	// A launcher may show each rank only its own GPU, as device 0, and a host's name may be cut or hidden.
	if bus != "" {
		key := [3]string{host, textfile.Keep(device), textfile.Keep(bus)}
		other, taken := s.rankOn[key]
		s.rankOn[key], s.sharesGPUs = rank, s.sharesGPUs || taken && other != rank
	}
}

func (s *setup) describe(run *Run) {
	sizes := map[int]int{}
	for _, group := range s.groupOf {
		sizes[group]++
	}
	if run.Hosts, run.SharesGPUs = len(s.hosts), s.sharesGPUs; len(sizes) > 1 {
		run.Groups, run.Ranks = len(sizes), sizes[s.firstGroup]
	}
}

func (run *Run) readConditions(line, lower string) {
	restrict := func(by string) {
		if len(run.Restrictions) < maxRestrictions && !slices.Contains(run.Restrictions, by) {
			run.Restrictions = append(run.Restrictions, textfile.Keep(by))
		}
	}
	if strings.Contains(line, "NCCL_") {
		for _, m := range restriction.FindAllStringSubmatch(line, -1) {
			restrict(m[1] + "=" + m[2])
		}
	}
	if !strings.Contains(lower, "minbytes") && !strings.Contains(lower, "blocking enabled") {
		return
	}
	for _, handicap := range handicaps {
		if strings.Contains(lower, handicap[0]) {
			restrict(handicap[1])
		}
	}
	run.Unchecked = run.Unchecked || strings.Contains(lower, "validation: 0")
}

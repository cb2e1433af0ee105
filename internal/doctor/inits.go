package doctor

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

const (
	initStart    = "Init START"
	initComplete = "Init COMPLETE"
)

// joiner is one rank's entry into one communicator.
type joiner struct {
	comm, id   string // its own address, and the name that all ranks share; either may be ""
	rank, size int
	last       message // of its thread, while it was joining
	done       bool
	// torn says that its last line is the start of what "Init COMPLETE" would end.
	torn bool
}

var (
	place      = regexp.MustCompile(`(?:comm (0x[0-9a-f]+) )?rank (\d{1,6}) nranks (\d{1,6})\b`)
	commID     = regexp.MustCompile(`commId (0x[0-9a-f]+) `)
	commPrefix = regexp.MustCompile(`^(?:nccl\w+ )?comm (0x[0-9a-f]+)`)
	// joining matches what a process says only after it has begun to make a communicator.
	joining = regexp.MustCompile(`^(Using network |Trees \[|Bootstrap: rank \d)`)
)

// inits follows every rank from its first line to "Init COMPLETE".
type inits struct {
	all  []*joiner
	open map[process][]*joiner
	// unplaced holds the last line of each process that has begun to join, and never said as which rank.
	unplaced map[process]message
	placed   map[process]bool
	// strays counts the ends of lines that say that some rank has finished, but not which.
	strays int
}

func followInits(messages []message) *inits {
	in := &inits{open: map[process][]*joiner{}, unplaced: map[process]message{}, placed: map[process]bool{}}
	for _, m := range messages {
		in.take(m)
	}
	return in
}

func (in *inits) take(m message) {
	if _, begun := in.unplaced[m.process]; m.process.pid != "" && !in.placed[m.process] && (begun || joining.MatchString(m.text)) {
		in.unplaced[m.process] = m
	}
	starts := strings.Contains(m.text, initStart)
	// Only a communicator that was made is timed or destroyed.
	ends := strings.Contains(m.text, initComplete) || strings.HasPrefix(m.text, "Init timings") || strings.Contains(m.text, "Destroy COMPLETE")
	var said *joiner
	if starts || ends {
		said = readPlace(m)
	}
	switch {
	case said == nil && strings.Contains(m.text, initComplete):
		in.strays++
	case said == nil:
		in.progress(m)
	case starts:
		in.all, in.open[m.process] = append(in.all, said), append(in.open[m.process], said)
	default:
		in.finish(said, strings.Contains(m.text, initComplete))
	}
	if said != nil || commPrefix.MatchString(m.text) && !strings.Contains(m.text, " nRanks ") {
		in.placed[m.process] = true
		delete(in.unplaced, m.process)
	}
}

func readPlace(m message) *joiner {
	parts := place.FindStringSubmatch(m.text)
	if parts == nil {
		return nil
	}
	j := &joiner{comm: parts[1], last: m}
	j.rank, _ = strconv.Atoi(parts[2])
	j.size, _ = strconv.Atoi(parts[3])
	if id := commID.FindStringSubmatch(m.text); id != nil {
		j.id = id[1]
	}
	return j
}

func (in *inits) progress(m message) {
	for _, j := range in.open[m.process] {
		if j.last.thread != m.thread {
			continue
		}
		comm := commPrefix.FindStringSubmatch(m.text)
		if comm != nil && comm[1] == j.comm && !strings.Contains(m.text, " nRanks ") && !strings.Contains(m.text, "Abort COMPLETE") {
			j.torn = true
		} else if strings.HasPrefix(m.text, "Trees [") { // so the init went on
			j.torn = false
		}
		j.last = m
	}
}

// finish closes the init that a line ends. Early versions of NCCL log no start.
func (in *inits) finish(said *joiner, alwaysCounts bool) {
	agree := func(a, b string) bool { return a == b || a == "" || b == "" }
	same := func(j *joiner) bool {
		return !j.done && j.rank == said.rank && j.size == said.size && agree(j.comm, said.comm) && agree(j.id, said.id)
	}
	p := said.last.process
	candidates := in.open[p]
	if p.pid == "" {
		candidates = in.all
	}
	for _, j := range slices.Backward(candidates) {
		if same(j) {
			j.done = true
			in.open[j.last.process] = slices.DeleteFunc(in.open[j.last.process], func(j *joiner) bool { return j.done })
			return
		}
	}
	if said.done = true; alwaysCounts {
		in.all = append(in.all, said)
	}
}

// communicators groups the ranks, in the order of the log.
func (in *inits) communicators() (groups [][]*joiner) {
	numbers := map[string]int{}
	for _, j := range in.all {
		key := fmt.Sprint(j.id, " ", j.size)
		if _, known := numbers[key]; !known {
			numbers[key], groups = len(groups), append(groups, nil)
		}
		groups[numbers[key]] = append(groups[numbers[key]], j)
	}
	return groups
}

func (m message) quote() string {
	return fmt.Sprintf("%s:%s last said %.120q (%s:%d)", m.process.host, m.process.pid, m.text, m.path, m.line)
}

const stuckFix = "read the output of the ranks that are missing or stopped first; check that every host has the interface in " +
	"NCCL_SOCKET_IFNAME and that no firewall is between them; if the job was still starting, take the log again"

func (r *Report) checkInits(messages []message) {
	in := followInits(messages)
	groups, unexplained := in.communicators(), -in.strays
	ranks, torn := 0, 0
	for _, j := range in.all {
		if ranks = max(ranks, j.size); !j.done && j.torn {
			torn++
		} else if !j.done {
			unexplained++
		}
	}
	if groups != nil {
		r.state("%s, of up to %s", counted(len(groups), "communicator"), counted(ranks, "rank"))
	}
	if torn > 0 {
		r.state("Counted as complete: %s whose last line other output has torn", counted(torn, "init"))
	}
	severity := Problem
	if unexplained+torn <= 0 { // every one of them may be a torn line
		severity = Note
	}
	for _, group := range groups {
		r.checkCommunicator(group, severity)
	}
	if len(in.unplaced) > 0 {
		stuck := slices.SortedFunc(maps.Values(in.unplaced), earlier)
		var names []string
		for _, m := range stuck {
			names = append(names, m.process.host+":"+m.process.pid)
		}
		r.Add(Problem, "init-unfinished", fmt.Sprintf("init never finished in %s, which gave no rank; %s", some(names), stuck[0].quote()), stuckFix)
	}
}

func earlier(a, b message) int {
	return cmp.Or(cmp.Compare(a.path, b.path), a.line-b.line, cmp.Compare(a.process.pid, b.process.pid))
}

func (r *Report) checkCommunicator(group []*joiner, severity Severity) {
	var stuck, absent []int
	var lastWords []message
	seen := map[int]bool{}
	for _, j := range group {
		if seen[j.rank] = true; !j.done && !j.torn {
			stuck, lastWords = append(stuck, j.rank), append(lastWords, j.last)
		}
	}
	if stuck == nil {
		return // a rank finishes only once all have come, so any others are merely in other files
	}
	for rank := range group[0].size {
		if !seen[rank] {
			absent = append(absent, rank)
		}
	}
	cause := fmt.Sprintf("init never finished on rank %s of %d", spans(stuck), group[0].size)
	if id := group[0].id; id != "" {
		cause += " (commId " + id + ")"
	}
	if absent != nil {
		cause += fmt.Sprintf("; rank %s logged no start", spans(absent))
	}
	r.Add(severity, "init-unfinished", cause+"; "+slices.MinFunc(lastWords, earlier).quote(), stuckFix)
}

package doctor

import (
	"cmp"
	"fmt"
	"maps"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/shoal/shoal/internal/textfile"
)

const (
	initStart    = "Init START"
	initComplete = "Init COMPLETE"
)

type seat struct{ rank, size int }

// communicator holds the ranks that gave one name and size.
type communicator struct {
	commKey
	seen big.Int // a bit for each rank
	// finished says that some rank has, which it does only once all have come.
	finished bool
}

type commKey struct {
	id   string
	size int
}

// joiner is one rank's entry into one communicator.
type joiner struct {
	seat
	comm, id string  // its own address, and the name that all ranks share; either may be ""
	last     message // of its thread, while it was joining
	// torn says that its last line is the start of what "Init COMPLETE" would end.
	torn bool
}

var (
	place      = regexp.MustCompile(`(?:comm (0x[0-9a-f]+) )?rank (\d{1,6}) nranks (\d{1,6})\b`)
	commID     = regexp.MustCompile(`commId (0x[0-9a-f]+) `)
	commPrefix = regexp.MustCompile(`^(?:nccl\w+ )?comm (0x[0-9a-f]+)`)
	// folded is how Ray ends a line that stands for similar ones of other processes, which it leaves out.
	folded = regexp.MustCompile(`\[repeated (\d{1,6})x across cluster\]`)
	// joining matches what a process says only after it has begun to make a communicator.
	joining = regexp.MustCompile(`^(Using network |Trees \[|Bootstrap: rank \d)`)
)

// inits follows every rank from its first line to "Init COMPLETE", and then forgets it.
type inits struct {
	communicators []*communicator // in the order of the log
	named         map[commKey]*communicator
	open          map[seat][]*joiner
	newest        map[thread]*joiner // of the open ones
	weight        int                // of the communicators and the open joiners, towards maxTracked
	// unplaced holds the last line of each process that has begun to join, and never said as which rank.
	unplaced map[process]message
	placed   map[process]bool
	// strays counts the ends of lines that say that some rank has finished, but not which.
	strays int
	// torn counts the forgotten inits whose last line was torn.
	torn int
	// begun and ended count the lines of each kind, with those that were folded into them.
	begun, ended int
	// folding says that Ray has left lines out, and ran that collectives were made.
	folding, ran bool
}

func newInits() *inits {
	return &inits{
		named: map[commKey]*communicator{}, open: map[seat][]*joiner{}, newest: map[thread]*joiner{},
		unplaced: map[process]message{}, placed: map[process]bool{},
	}
}

func (in *inits) tracked() int { return in.weight + len(in.unplaced) + len(in.placed) }

func (in *inits) take(m message) {
	if _, begun := in.unplaced[m.process]; m.process.pid != "" && !in.placed[m.process] && (begun || joining.MatchString(m.text)) {
		in.unplaced[m.process] = m.kept()
	}
	in.count(m)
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
		if before := in.newest[m.thread]; before != nil && before.torn { // its thread has moved on
			in.forget(before)
			in.torn++
		}
		in.enrol(said)
		in.open[said.seat], in.newest[m.thread] = append(in.open[said.seat], said), said
		in.weight++
	default:
		in.finish(said, strings.Contains(m.text, initComplete))
	}
	if said != nil || commPrefix.MatchString(m.text) && !strings.Contains(m.text, " nRanks ") {
		in.placed[m.process] = true
		delete(in.unplaced, m.process)
	}
}

func (in *inits) count(m message) {
	lines := 1
	if strings.Contains(m.text, "[repeated ") {
		if parts := folded.FindStringSubmatch(m.text); parts != nil {
			lines, _ = strconv.Atoi(parts[1])
			in.folding = true
		}
	}
	switch {
	case strings.Contains(m.text, initStart):
		in.begun += lines
	case strings.Contains(m.text, initComplete):
		in.ended += lines
	case strings.Contains(m.text, ": opCount "):
		in.ran = true
	}
}

func readPlace(m message) *joiner {
	parts := place.FindStringSubmatch(m.text)
	if parts == nil {
		return nil
	}
	j := &joiner{comm: textfile.Keep(parts[1]), last: m.kept()}
	j.rank, _ = strconv.Atoi(parts[2])
	j.size, _ = strconv.Atoi(parts[3])
	if id := commID.FindStringSubmatch(m.text); id != nil {
		j.id = textfile.Keep(id[1])
	}
	return j
}

// enrol records that a rank came to its communicator.
func (in *inits) enrol(j *joiner) *communicator {
	const ranksPerWeight = 2048 // whose bits take about the memory of a joiner
	key := commKey{j.id, j.size}
	c := in.named[key]
	if c == nil {
		c = &communicator{commKey: key}
		in.named[key], in.communicators = c, append(in.communicators, c)
		in.weight += 1 + j.size/ranksPerWeight
	}
	if j.rank < j.size {
		c.seen.SetBit(&c.seen, j.rank, 1)
	}
	return c
}

func (in *inits) progress(m message) {
	j := in.newest[m.thread]
	if j == nil {
		return
	}
	comm := commPrefix.FindStringSubmatch(m.text)
	if comm != nil && comm[1] == j.comm && !strings.Contains(m.text, " nRanks ") && !strings.Contains(m.text, "Abort COMPLETE") {
		j.torn = true
	} else if strings.HasPrefix(m.text, "Trees [") { // so the init went on
		j.torn = false
	}
	j.last = m.kept()
}

// finish closes the init that a line ends. Early versions of NCCL log no start.
func (in *inits) finish(said *joiner, alwaysCounts bool) {
	agree := func(a, b string) bool { return a == b || a == "" || b == "" }
	p := said.last.process
	for _, j := range slices.Backward(in.open[said.seat]) {
		if (p.pid == "" || j.last.process == p) && agree(j.comm, said.comm) && agree(j.id, said.id) {
			in.forget(j)
			in.enrol(j).finished = true
			return
		}
	}
	if alwaysCounts {
		in.enrol(said).finished = true
	}
}

func (in *inits) forget(j *joiner) {
	if in.open[j.seat] = slices.DeleteFunc(in.open[j.seat], func(other *joiner) bool { return other == j }); len(in.open[j.seat]) == 0 {
		delete(in.open, j.seat)
	}
	if in.newest[j.last.thread] == j {
		delete(in.newest, j.last.thread)
	}
	in.weight--
}

func (m message) quote() string {
	return fmt.Sprintf("%s:%s last said %.120q (%s:%d)", m.process.host, m.process.pid, m.text, m.path, m.line)
}

const stuckFix = "read the output of the ranks that are missing or stopped first; check that every host has the interface in " +
	"NCCL_SOCKET_IFNAME and that no firewall is between them; if the job was still starting, take the log again"

func (r *Report) checkInits(in *inits) {
	stuck := map[commKey][]*joiner{}
	ranks, torn, unexplained := 0, in.torn, -in.strays
	for _, open := range in.open {
		for _, j := range open {
			if key := (commKey{j.id, j.size}); j.torn {
				torn++
			} else {
				stuck[key], unexplained = append(stuck[key], j), unexplained+1
			}
		}
	}
	for _, c := range in.communicators {
		ranks = max(ranks, c.size)
	}
	if in.communicators != nil {
		r.state("%s, of up to %s", counted(len(in.communicators), "communicator"), counted(ranks, "rank"))
	}
	if torn > 0 {
		r.state("Counted as complete: %s whose last line other output has torn", counted(torn, "init"))
	}
	if in.folding && in.ended >= in.begun && in.ended > 0 {
		r.state("Ray has folded similar lines, and with those as many inits ended as began; RAY_DEDUP_LOGS=0 keeps them all")
		return
	}
	// Lines get lost, folded and torn. So the lack of one is a fault only where nothing shows that the job went on.
	severity := Problem
	if unexplained+torn <= 0 && in.strays > 0 || in.ran || in.folding && in.ended > 0 {
		severity = Note
	}
	for _, c := range in.communicators {
		r.checkCommunicator(c, stuck[c.commKey], severity)
	}
	if len(in.unplaced) > 0 {
		stuck := slices.SortedFunc(maps.Values(in.unplaced), earlier)
		var names []string
		for _, m := range stuck {
			names = append(names, m.process.host+":"+m.process.pid)
		}
		if in.ended > 0 && in.ended >= in.begun {
			severity = Note
		}
		r.Add(severity, "init-unfinished", fmt.Sprintf("no init is seen to finish in %s, which gave no rank; %s", some(names), stuck[0].quote()), stuckFix)
	}
}

func earlier(a, b message) int {
	return cmp.Or(cmp.Compare(a.path, b.path), a.line-b.line, cmp.Compare(a.process.pid, b.process.pid),
		cmp.Compare(a.process.host, b.process.host), cmp.Compare(a.text, b.text))
}

func (r *Report) checkCommunicator(c *communicator, joiners []*joiner, severity Severity) {
	if joiners == nil {
		return // a rank finishes only once all have come, so any others are merely in other files
	}
	var stuck, absent []int
	var lastWords []message
	for _, j := range joiners {
		stuck, lastWords = append(stuck, j.rank), append(lastWords, j.last)
	}
	for rank := range c.size {
		if c.seen.Bit(rank) == 0 {
			absent = append(absent, rank)
		}
	}
	cause := fmt.Sprintf("init never finished on rank %s of %d", spans(stuck), c.size)
	if c.finished || severity == Note {
		severity, absent = Note, nil
		cause = fmt.Sprintf("the job went on, so lines may merely be missing, but no init is seen to finish on rank %s of %d", spans(stuck), c.size)
	}
	if c.id != "" {
		cause += " (commId " + c.id + ")"
	}
	if absent != nil {
		cause += fmt.Sprintf("; rank %s logged no start", spans(absent))
	}
	r.Add(severity, "init-unfinished", cause+"; "+slices.MinFunc(lastWords, earlier).quote(), stuckFix)
}

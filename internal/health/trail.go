package health

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/fault"
)

// A rank that keeps one communicator waiting is often waiting in another. The rank that wants to know asks it what
// holds it up elsewhere, then asks those ranks, and so on. It can reach them only through the ranks before, which pass
// the question on. It asks each worker once, so the search ends even where the waits form a ring.

const (
	// mostSuspects is how many ranks one communicator adds to a search, and mostAsked how many more a search asks.
	mostSuspects = 8
	mostAsked    = 256
	// leadTime covers the survey that a rank may need for its answer, in which another rank may be stopped.
	leadTime = 6 * answerTime
)

// hop leads from a worker to a rank of one of its communicators.
type hop struct {
	Communicator string
	Rank         int
}

// suspect is a rank that holds others up, unless it is held up itself.
type suspect struct {
	Who     fault.Culprit
	Worker  string
	Finding string
	// Size is that of the communicator that it holds up.
	Size int
	// Delay is set for a straggler, which is not late now but comes late by habit.
	Delay time.Duration `json:",omitempty"`
	// Silent says that there is no use in asking it.
	Silent bool `json:",omitempty"`
	// Via leads to it from the rank of this communicator at which the search started.
	Via  []hop `json:",omitempty"`
	From int
}

// lead is a worker's account of one of its other communicators.
type lead struct {
	Communicator string
	// Excuse continues a sentence that names the worker.
	Excuse   string
	Suspects []suspect
}

// account is what a worker says of its other communicators.
type account struct {
	Leads   []lead       `json:",omitempty"`
	Failure *fault.Error `json:",omitempty"`
}

// trail is the outcome of a search.
type trail struct {
	// Origins are the ranks at its ends, and Findings what they do. In a ring of waits they may be empty.
	Origins  []fault.Culprit
	Findings []string
	// Excuses says whom each rank on the way is held up by, the nearest first.
	Excuses []string
	// Excused holds those that it started at, and that are held up themselves.
	Excused []int
	// Asked is how many ranks it started at.
	Asked int
}

// followTrail searches from some ranks of this communicator; in a large one, only from the first few.
func (m *Monitor) followTrail(ctx context.Context, start []suspect) (t trail) {
	if !m.large() {
		return m.search(ctx, start)
	}
	start = start[:min(len(start), mostSuspects)]
	if !m.decodeShared(ctx, question{Want: wantTrail, Suspects: start}, &t) {
		t = trail{Asked: len(start)}
		for _, s := range start {
			t.add([]fault.Culprit{s.Who}, s.Finding)
		}
	}
	return t
}

func (m *Monitor) search(ctx context.Context, suspects []suspect) (t trail) {
	t.Asked = len(suspects)
	var strays trail
	seen, limit := map[string]bool{}, len(suspects)+mostAsked
	for _, s := range suspects {
		seen[s.Worker] = true
	}
	for len(suspects) > 0 {
		var next []suspect
		for i, a := range m.askForAccounts(ctx, suspects) {
			s := suspects[i]
			if !t.weigh(s, a) {
				continue
			}
			if len(s.Via) == 0 {
				t.Excused = append(t.Excused, s.From)
			}
			if strayed(s, a) {
				strays.add([]fault.Culprit{s.Who}, s.Finding+", and has gone on to a call of a larger communicator")
			}
			for _, l := range a.Leads {
				for _, further := range l.Suspects {
					if !seen[further.Worker] && len(seen) < limit {
						further.From, further.Via = s.From, append(slices.Clip(s.Via), hop{l.Communicator, further.Who.Rank})
						seen[further.Worker], next = true, append(next, further)
					}
				}
			}
		}
		suspects = next
	}
	if len(t.Origins) == 0 {
		t.Origins, t.Findings = strays.Origins, strays.Findings
	}
	return t
}

// strayed picks the likely start of a ring of waits: a rank that has left out its subgroup's call, and waits for that
// subgroup in a call of more ranks.
func strayed(s suspect, a account) bool {
	return s.Delay == 0 && slices.ContainsFunc(a.Leads, func(l lead) bool { return len(l.Suspects) > 0 && l.Suspects[0].Size > s.Size })
}

// weigh adds a suspect's account to the trail, and reports whether it shows that another rank is to blame.
func (t *trail) weigh(s suspect, a account) bool {
	switch {
	case a.Failure != nil && a.Failure.Valid() && !amongProcesses([]fault.Culprit{s.Who}, a.Failure.Culprits):
		t.add(a.Failure.Culprits, a.Failure.Detail)
		t.Excuses = append(t.Excuses, fmt.Sprintf("%v has had that failure in another communicator", s.Who))
	case len(a.Leads) > 0:
		t.Excuses = append(t.Excuses, fmt.Sprintf("%v %s", s.Who, a.Leads[0].Excuse))
	default:
		t.add([]fault.Culprit{s.Who}, s.Finding)
		return false
	}
	return true
}

func (t *trail) add(origins []fault.Culprit, finding string) {
	known := len(t.Origins)
	for _, origin := range origins {
		if !amongProcesses([]fault.Culprit{origin}, t.Origins[:known]) {
			t.Origins = append(t.Origins, origin)
		}
	}
	if len(t.Origins) > known {
		t.Findings = append(t.Findings, finding)
	}
}

// askForAccounts leaves the account of a suspect that does not answer empty.
func (m *Monitor) askForAccounts(ctx context.Context, suspects []suspect) []account {
	accounts, slots := make([]account, len(suspects)), make(chan struct{}, askAtOnce)
	var asking sync.WaitGroup
	for i, s := range suspects {
		if s.Silent || s.From < 0 || s.From >= m.group.Size() {
			continue
		}
		slots <- struct{}{}
		asking.Go(func() {
			_ = json.Unmarshal(m.pass(ctx, s.From, question{Want: wantAccount, Via: s.Via, Delay: s.Delay}), &accounts[i])
			<-slots
		})
	}
	asking.Wait()
	return accounts
}

// pass puts a question to any rank, this one too, and returns nil if there is no answer.
func (m *Monitor) pass(ctx context.Context, rank int, q question) (answer []byte) {
	if rank == m.group.Rank() {
		return m.answer(encode(q))
	}
	m.askEach(ctx, []int{rank}, leadTime, func(ctx context.Context, rank int) { answer, _ = m.ask(ctx, rank, encode(q)) })
	return answer
}

// passOn takes a question one hop further.
func (m *Monitor) passOn(q question) []byte {
	next := q.Via[0]
	for _, other := range m.siblings() {
		if other.Name() == next.Communicator && next.Rank >= 0 && next.Rank < other.Size() {
			q.Via = q.Via[1:]
			return other.pass(m.open, next.Rank, q)
		}
	}
	return nil
}

// account says what holds this worker up in its other communicators: now, or with a delay, by habit.
func (m *Monitor) account(delay time.Duration) (a account) {
	for _, other := range m.siblings() {
		if other.Err() != nil || len(a.Leads) == mostSuspects {
			continue
		}
		if l := other.lead(m.open, delay); len(l.Suspects) > 0 {
			a.Leads = append(a.Leads, l)
		}
	}
	// This comes last, because a wait may have just ended in a failure.
	if c := m.worker.Load().cause.Load(); delay == 0 && len(a.Leads) == 0 && c != nil && c.own && !c.deliberate() {
		a.Failure = withFewCulprits(c.first)
	}
	return a
}

func withFewCulprits(failure *fault.Error) *fault.Error {
	few := *failure
	few.Culprits = few.Culprits[:min(len(few.Culprits), mostSuspects)]
	return &few
}

func (m *Monitor) lead(ctx context.Context, delay time.Duration) lead {
	l, rank := lead{Communicator: m.Name()}, m.group.Rank()
	if delay > 0 {
		if s := m.stragglerBehind(ctx, delay); s != nil {
			l.Excuse, l.Suspects = fmt.Sprintf("is itself kept waiting in %s by %v", m.title(), s.Who), []suspect{*s}
		}
		return l
	}
	if len(m.Report().Waits) == 0 {
		return l
	}
	// Many ranks may ask at once.
	shared, _, _ := m.shared.Do("lead", func() (any, error) { return m.collectAll(m.open), nil })
	reports := shared.(Reports)
	if len(reports[rank].Waits) == 0 {
		return l
	}
	graph := reports.WaitGraph()
	awaited, _ := graph.follow(rank)
	if len(awaited) == 0 {
		awaited = graph.Awaited(rank, mostSuspects)
	}
	l.Suspects = m.suspectsAmong(reports, awaited[:min(len(awaited), mostSuspects)])
	var whom []fault.Culprit
	for _, s := range l.Suspects {
		whom = append(whom, m.group.Mention(s.Who.Rank))
	}
	l.Excuse = fmt.Sprintf("is waiting in %s of %s, for %s", m.spell(reports[rank].Waits[0]), m.title(), fault.JoinSome(whom, ", "))
	return l
}

// title is what the ranks of other communicators call this one.
func (m *Monitor) title() string {
	if label := m.group.Label(); label != "" {
		return fmt.Sprintf("group %q", label)
	}
	return "another communicator"
}

func (m *Monitor) suspectsAmong(reports Reports, idle []int) (suspects []suspect) {
	for _, rank := range idle {
		who, finding := m.describeIdle(rank, reports[rank])
		suspects = append(suspects, suspect{
			Who: who, Worker: m.group.Worker(rank), Finding: finding, From: rank, Size: m.Size(),
			Silent: reports[rank] == nil || reports[rank].Closed,
		})
	}
	return suspects
}

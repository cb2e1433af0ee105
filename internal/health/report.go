package health

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/version"
)

const (
	// answerTime is how long a rank may take to answer a question.
	answerTime = 500 * time.Millisecond
	// askAtOnce bounds the connections that a diagnosis opens.
	askAtOnce = 64
	// surveyedCalls bounds the calls of each track in a Survey, over all ranks.
	surveyedCalls = 1 << 17
)

// Report is what a rank tells others about itself.
type Report struct {
	Calls Calls
	Waits []Wait
	Step  Step
	// Late is the warning that stands about the ranks that this one waits for.
	Late string `json:",omitempty"`
	// Waited estimates all the time that the rank has spent waiting for others.
	Waited time.Duration
	// Stalled is how long its oldest wait has stood still, or its step has lasted.
	Stalled time.Duration `json:",omitempty"`
	Label   string        `json:",omitempty"`
	Closed  bool
	Fault   *fault.Error
	// Elsewhere is set only in the announcement of a fault of another communicator, and Overcome with it once the
	// program has gone on from that.
	Elsewhere bool `json:",omitempty"`
	Overcome  bool `json:",omitempty"`
	// ShrinkRound is set only in the announcement of a mismatch between calls of Shrink.
	ShrinkRound int `json:",omitempty"`
}

// Reports is indexed by rank. A rank that was not asked, or did not answer, has nil.
type Reports []*Report

// Report describes this rank.
func (m *Monitor) Report() *Report {
	r := &Report{Waited: time.Duration(m.waited.Load()), Stalled: time.Duration(m.stalled.Load()), Label: m.group.Label()}
	m.mu.Lock()
	if r.Step = m.step; r.Step.Name != "" {
		r.Stalled = max(r.Stalled, time.Since(m.stepStarted))
	}
	if m.late != nil {
		r.Late = m.late.Detail
	}
	m.mu.Unlock()
	m.observing.RLock()
	defer m.observing.RUnlock()
	// In this order, the calls include every one that is waited in, and waits that a fault has ended come
	// with the fault.
	for _, engine := range m.engines {
		r.Waits, _, _ = engine.Observe(r.Waits)
		engine.Recent(&r.Calls)
	}
	m.sampler.toHostClock(&r.Calls)
	r.Fault = m.fault.Load()
	return r
}

func encode(value any) []byte {
	encoded, _ := json.Marshal(value) // numbers and strings cannot fail
	return encoded
}

// encodeNews leaves out as many culprits, and then words, as keep an announcement or a final status from fitting.
func encodeNews(r Report) []byte {
	const mostHalvings = 64
	news := encode(r)
	for i := 0; i < mostHalvings && len(news) > bootstrap.MaxNews && r.Fault != nil; i++ {
		r.Fault = halved(r.Fault)
		news = encode(r)
	}
	return news
}

func halved(failure *fault.Error) *fault.Error {
	half := *failure
	switch {
	case half.Origin != nil && len(encode(half.Origin)) > len(encode(failure))/2:
		half.Origin = halved(half.Origin)
	case len(half.Culprits) > 1:
		half.Culprits = half.Culprits[:len(half.Culprits)/2]
	default:
		half.Detail = strings.ToValidUTF8(half.Detail[:len(half.Detail)/2], "")
	}
	return &half
}

// decodeReport returns nil for anything that no rank would send.
func (m *Monitor) decodeReport(encoded []byte) *Report {
	r := &Report{}
	if json.Unmarshal(encoded, r) != nil || !r.Valid(m.group.Size()) {
		return nil
	}
	return r
}

// Valid reports whether a rank of a communicator of that size could have made the report.
func (r *Report) Valid(size int) bool {
	return (r.Fault == nil || r.Fault.Valid()) &&
		!slices.ContainsFunc(r.Waits, func(w Wait) bool { return w.Track >= numTracks || w.Peer < 0 || w.Peer >= size })
}

// collect returns the reports of this rank and the given ones. A rank that has failed waits no longer and
// would look guilty, so its fault becomes this rank's.
func (m *Monitor) collect(ctx context.Context, ranks ...int) Reports {
	return m.collectBy(ctx, question{}, ranks)
}

func (m *Monitor) collectBy(ctx context.Context, q question, ranks []int) Reports {
	reports := make(Reports, m.group.Size())
	reports[m.group.Rank()] = m.Report()
	q.Calls = reports[m.group.Rank()].callNumbers()
	encoded := encode(q)
	m.askEach(ctx, ranks, answerTime, func(ctx context.Context, rank int) {
		reports[rank] = m.askForReport(ctx, rank, encoded)
		m.adopt(reports[rank])
	})
	m.recallFor(reports)
	return reports
}

func (m *Monitor) collectAll(ctx context.Context) Reports {
	if m.large() {
		return m.collectShared(ctx)
	}
	return m.collect(ctx, m.everyone()...)
}

func (m *Monitor) everyone() []int {
	ranks := make([]int, m.group.Size())
	for rank := range ranks {
		ranks[rank] = rank
	}
	return ranks
}

// askEach calls ask for the ranks other than this one, side by side and each for a limited time.
func (m *Monitor) askEach(ctx context.Context, ranks []int, limit time.Duration, ask func(context.Context, int)) {
	var asking errgroup.Group
	asking.SetLimit(askAtOnce)
	for _, rank := range ranks {
		if rank == m.group.Rank() {
			continue
		}
		asking.Go(func() error {
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			go cancelAfter(ctx, cancel, limit)
			ask(ctx, rank)
			return nil
		})
	}
	_ = asking.Wait()
}

// cancelAfter calls cancel after the limit. It counts short naps, so that the limit stretches on an overloaded host, as the
// peers' answers do.
func cancelAfter(ctx context.Context, cancel func(), limit time.Duration) {
	const nap = 10 * time.Millisecond
	for range limit / nap {
		select {
		case <-ctx.Done():
			return
		case <-time.After(nap):
		}
	}
	cancel()
}

// ask puts a question to a rank, and fails at once if that is known to be gone.
func (m *Monitor) ask(ctx context.Context, rank int, q []byte) ([]byte, error) {
	if m.isGone(rank) {
		return nil, &bootstrap.DepartedError{Rank: rank}
	}
	return m.group.Ask(ctx, rank, q)
}

func (m *Monitor) askForReport(ctx context.Context, rank int, q []byte) *Report {
	if answer, err := m.ask(ctx, rank, q); err == nil {
		return m.decodeReport(answer)
	}
	return m.finalStatus(rank)
}

// made reports whether the rank has made a collective.
func (r *Report) made(track Track, number uint64) bool {
	calls := r.Calls[track]
	return len(calls) > 0 && int64(calls[len(calls)-1].Number-number) >= 0
}

func (r *Report) finished(track Track, number uint64) bool {
	entry, remembered := findEntry(r.Calls[track], number)
	return r.made(track, number) && (!remembered || !entry.running())
}

// Running describes the call that the rank is in; it is empty if there is none.
func (r *Report) Running() string {
	if len(r.Waits) > 0 {
		return r.Waits[0].String()
	}
	for track, calls := range r.Calls {
		if i := slices.IndexFunc(calls, Entry.running); i >= 0 {
			return describe(Track(track), calls[i].Number, calls[i].Shape)
		}
	}
	return r.Step.Name
}

// LastCalls describes the latest call of each track; it is empty if there was none.
func (r *Report) LastCalls() string {
	var last []string
	for track, calls := range r.Calls {
		if len(calls) > 0 {
			entry := calls[len(calls)-1]
			last = append(last, describe(Track(track), entry.Number, entry.Shape))
		}
	}
	return strings.Join(last, ", and ")
}

// Counts returns how many collectives, and how many sends and receives, the rank has started.
func (r *Report) Counts() (collectives, transfers uint64) {
	for track, calls := range r.Calls {
		switch {
		case len(calls) == 0:
		case Track(track).collective():
			collectives += calls[len(calls)-1].Number
		default:
			transfers += calls[len(calls)-1].Number
		}
	}
	return collectives, transfers
}

func (w Wait) String() string {
	text := describe(w.Track, w.Number, w.Shape)
	if w.Shape.Unpack().Form&call.Tagged != 0 {
		text += fmt.Sprint(" with tag ", w.Tag)
	}
	return text
}

func describe(track Track, number uint64, shape call.Packed) string {
	if track.collective() {
		return fmt.Sprintf("%v %d, %v", track, number, shape.Unpack())
	}
	return shape.Unpack().String()
}

// Survey is what one rank can learn of its whole communicator.
type Survey struct {
	Name string
	// Label is the name that the program has given it, on any rank.
	Label string
	Ranks []fault.Culprit
	// Version is that of Shoal, which all ranks share.
	Version string
	// Workers holds each rank's bootstrap.Group.Worker.
	Workers []string
	Reports Reports
}

// Name identifies the communicator. It is the same on all ranks.
func (m *Monitor) Name() string { return m.group.Name() }

// Size returns the number of ranks.
func (m *Monitor) Size() int { return m.group.Size() }

// Survey asks every rank for its report. The more ranks there are beyond 2,048, the fewer calls each tells of.
func (m *Monitor) Survey(ctx context.Context) Survey {
	var q question
	if last := surveyedCalls / m.group.Size(); last < FlightRecorderLength {
		q.Last = last
	}
	return m.survey(m.collectBy(ctx, q, m.everyone()))
}

func (m *Monitor) survey(reports Reports) Survey {
	s := Survey{Name: m.Name(), Version: version.Number, Reports: reports}
	for rank, r := range reports {
		s.Ranks, s.Workers = append(s.Ranks, m.culprit(rank, "")), append(s.Workers, m.group.Worker(rank))
		if r != nil && r.Label != "" && (s.Label == "" || r.Calls.any()) { // PyTorch names a group at its first call
			s.Label = r.Label
		}
	}
	return s
}

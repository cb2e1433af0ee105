package health

import (
	"bytes"
	"cmp"
	"compress/flate"
	"context"
	"encoding/json"
	"slices"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/bootstrap/rendezvous"
)

// When one rank is late, all the others want to know why at the same moment. If each asked all, a large communicator
// would drown in questions. So a rank asks its parent in a tree, which asks its own once for all that are waiting, and
// only the rank at the top asks everyone.

// sharedMark tells a shared answer from the final status with which a closing rank answers anything.
const sharedMark = "="

func (m *Monitor) large() bool { return m.group.Size() > bootstrap.SmallGroup }

// SurveyTime bounds how long it takes one rank to hear from all the ranks of a communicator.
func SurveyTime(ranks int) time.Duration {
	return 3*time.Second + time.Duration(ranks)*2*time.Millisecond
}

// surveyAnswerTime grows with the communicator, because one rank in thousands is always slow.
func (m *Monitor) surveyAnswerTime() time.Duration {
	return answerTime * time.Duration(min(1+m.group.Size()/256, 4))
}

// collectShared is collectAll for a large communicator.
func (m *Monitor) collectShared(ctx context.Context) Reports {
	var all briefs
	reports := make(Reports, m.group.Size())
	if m.decodeShared(ctx, question{Want: wantAllBriefs}, &all) && len(all.Ranks) == len(reports) {
		reports = all.reports()
		if failed := (&Report{Fault: all.Fault}); failed.Valid(len(reports)) {
			m.adopt(failed)
		}
	}
	reports[m.group.Rank()] = m.Report()
	m.recallFor(reports)
	return reports
}

func (m *Monitor) decodeShared(ctx context.Context, q question, answer any) bool {
	encoded, ok := bytes.CutPrefix(m.askShared(ctx, q), []byte(sharedMark))
	return ok && json.NewDecoder(flate.NewReader(bytes.NewReader(encoded))).Decode(answer) == nil
}

// askShared returns the marked answer to a question about the whole communicator, or nil if ctx ends first. It joins
// an equal question that is under way.
func (m *Monitor) askShared(ctx context.Context, q question) []byte {
	if ctx.Err() != nil {
		return nil
	}
	select {
	case result := <-m.shared.DoChan(string(encode(q)), func() (any, error) { return m.fetch(q), nil }):
		return result.Val.([]byte)
	case <-ctx.Done():
		return nil
	}
}

// fetch does the work itself if no rank above this one will.
func (m *Monitor) fetch(q question) []byte {
	for _, rank := range m.ranksAbove() {
		if answer := m.delegate(rank, q); bytes.HasPrefix(answer, []byte(sharedMark)) {
			return answer
		}
	}
	var answer any
	if q.Want == wantAllBriefs {
		answer = m.gatherBriefs()
	} else {
		answer = m.search(m.open, q.Suspects)
	}
	if m.open.Err() != nil { // the ranks that were not asked would look silent
		return nil
	}
	return encodeShared(answer)
}

// encodeShared compresses, because the answer crosses every edge of the tree and must fit one message.
func encodeShared(answer any) []byte {
	marked := bytes.NewBufferString(sharedMark)
	compressor, _ := flate.NewWriter(marked, flate.BestSpeed) // with a valid level and a buffer, nothing fails
	_, _ = compressor.Write(encode(answer))
	_ = compressor.Close()
	return marked.Bytes()
}

// ranksAbove returns this rank's ancestors in a tree of the ranks that remain, and then a deputy for the top. All are
// lower than this one, so questions cannot go round even where ranks differ on who remains.
func (m *Monitor) ranksAbove() (above []int) {
	var lower []int
	for rank := range m.group.Rank() {
		if !m.isGone(rank) {
			lower = append(lower, rank)
		}
	}
	for node := range rendezvous.Ancestors(len(lower)) {
		above = append(above, lower[node])
	}
	if len(lower) > 1 && !slices.Contains(above, lower[1]) {
		above = append(above, lower[1])
	}
	return above
}

// delegate passes a question to the rank above. It first checks that the rank is not stopped, because the real answer may
// take long.
func (m *Monitor) delegate(rank int, q question) (answer []byte) {
	m.askEach(m.open, []int{rank}, m.surveyAnswerTime(), func(ctx context.Context, rank int) {
		answer, _ = m.group.Ask(ctx, rank, encode(question{Want: wantSignOfLife}))
	})
	if string(answer) != sharedMark {
		return nil
	}
	ctx, cancel := context.WithTimeout(m.open, 2*SurveyTime(m.group.Size()))
	defer cancel()
	answer, _ = m.group.Ask(ctx, rank, encode(q))
	return answer
}

// gatherBriefs asks every rank.
func (m *Monitor) gatherBriefs() briefs {
	const mostKnown = 8
	var mu sync.Mutex
	own := m.Report()
	all := briefs{Ranks: make([]*brief, m.group.Size()), Common: map[string]json.RawMessage{}}
	all.add(m.group.Rank(), briefOf(own))
	q := question{Want: wantBrief, Calls: own.callNumbers(), Known: []string{all.Ranks[m.group.Rank()].Common}}
	encoded := encode(q)
	m.askEach(m.open, m.everyone(), m.surveyAnswerTime(), func(ctx context.Context, rank int) {
		mu.Lock()
		asked := encoded
		mu.Unlock()
		one, ok := m.askForBrief(ctx, rank, asked)
		if !ok {
			return
		}
		mu.Lock()
		defer mu.Unlock()
		if all.add(rank, one); !slices.Contains(q.Known, one.Ranks[0].Common) {
			q.Known = append(q.Known[max(0, len(q.Known)+1-mostKnown):], one.Ranks[0].Common)
			encoded = encode(q)
		}
	})
	return all
}

func (m *Monitor) askForBrief(ctx context.Context, rank int, q []byte) (one briefs, ok bool) {
	var last *Report
	if answer, err := m.ask(ctx, rank, q); err == nil {
		if json.Unmarshal(answer, &one) == nil && len(one.Ranks) == 1 && one.Ranks[0] != nil {
			return one, true
		}
		last = m.decodeReport(answer) // it is closing
	}
	if last = cmp.Or(last, m.finalStatus(rank)); last == nil {
		return briefs{}, false
	}
	return briefOf(last), true
}

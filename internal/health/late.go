package health

import (
	"fmt"
	"time"

	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/lateness"
)

// warnOfLateness names the ranks that hold up the oldest stall, when it has lasted SHOAL_WARN_AFTER and whenever it
// has doubled. Asking them may show a fault instead.
func (w *watcher) warnOfLateness() *fault.Error {
	var oldest stall
	for _, s := range w.stalls {
		if s.age > oldest.age {
			oldest = s
		}
	}
	switch first := w.config.WarnAfter; {
	case first == 0:
	case oldest.age < first && w.warnedAt > 0:
		w.warnedAt = 0
		w.setLate("")
		lateness.Warn(w.config, fmt.Sprintf("%v has got what it was waiting for", w.group.Mention(w.group.Rank())))
	case oldest.age >= max(first, 2*w.warnedAt):
		w.warnedAt = oldest.age
		return w.warn(oldest.age)
	}
	return nil
}

func (m *Monitor) warn(waited time.Duration) *fault.Error {
	h, failure := m.findHoldUp(nil)
	if h != nil {
		text := lateness.Describe(h.findings, m.group.Subject(), waited, h.call)
		m.setLate(text)
		lateness.Warn(m.config, text)
	}
	return failure
}

func (m *Monitor) setLate(text string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.late = text
}

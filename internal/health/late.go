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
	w.stalled.Store(int64(oldest.age))
	switch first := w.config.WarnAfter; {
	case first == 0:
	case oldest.age < first && w.warnedAt > 0:
		w.warnedAt = 0
		w.setLate(nil)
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
		late := h.timeout(lateness.Describe(h.findings, m.group.Subject(), waited, h.call))
		m.setLate(late)
		lateness.Warn(m.config, late.Detail)
	}
	return failure
}

// setLate stores the warning about late ranks, in the form of the error that a timeout would give. Nil clears it.
func (m *Monitor) setLate(late *fault.Error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.late = late
}

func (m *Monitor) standingWarning() *fault.Error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.late
}

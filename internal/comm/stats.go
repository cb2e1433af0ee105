package comm

import (
	"io"
	"time"

	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/status"
)

// Stats is a rank's counters. The Go API's type of the same name describes the fields.
type Stats struct {
	Collectives, Transfers uint64
	Waited                 time.Duration
	ScratchBytes           int
	BytesSent              []uint64
}

// Stats returns the rank's counters. Those of a closed communicator are zero.
func (c *Comm) Stats() Stats {
	if c.checkOpen() != nil {
		return Stats{}
	}
	traffic, err := c.parts.Traffic()
	if err != nil {
		_ = c.parts.Monitor.Fail(err) // the GPU is broken, as Err will say
	}
	report := c.parts.Monitor.Report()
	stats := Stats{Waited: report.Waited, ScratchBytes: c.parts.ScratchBytes(), BytesSent: traffic}
	stats.Collectives, stats.Transfers = report.Counts()
	return stats
}

// WriteTrace writes this rank's recent calls as JSON that Perfetto opens.
func (c *Comm) WriteTrace(w io.Writer) error {
	if err := c.checkOpen(); err != nil {
		return err
	}
	if w == nil {
		return fault.Invalidf("the writer is nil; pass a file or a buffer")
	}
	return status.WriteTrace(w, c.parts.Monitor.OwnSurvey())
}

// GPUScratchBytes returns the most memory that the rank holds for itself on its GPU.
func (c *Comm) GPUScratchBytes() int {
	if c.parts.GPU == nil {
		return 0
	}
	return c.parts.GPU.ScratchBytes()
}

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
	DirectCalls            uint64
}

// Stats returns the rank's counters. Those of a closed communicator are zero.
func (c *Comm) Stats() Stats {
	if c.checkOpen() != nil {
		return Stats{}
	}
	report := c.parts.Monitor.Report()
	stats := Stats{Waited: report.Waited, ScratchBytes: c.parts.hostScratch + c.parts.links.bytes() + c.parts.gpuBytes(), BytesSent: make([]uint64, c.size)}
	if c.parts.Host.AddTraffic(stats.BytesSent); c.parts.GPU != nil {
		var err error
		if stats.DirectCalls, err = c.parts.GPU.AddTraffic(stats.BytesSent); err != nil {
			_ = c.parts.Monitor.Fail(err) // the GPU is broken, as Err will say
		}
	}
	c.parts.oneSided.remote.Load().addStats(&stats)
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

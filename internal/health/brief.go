package health

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"maps"
	"slices"
	"time"

	"github.com/shoal/shoal/internal/fault"
)

// briefWaits is the most waits in a brief.
const briefWaits = 16

// briefs holds as much of some ranks' reports as a diagnosis needs. Nearly all ranks have made the same calls, so
// what they have in common is there once.
type briefs struct {
	Ranks  []*brief
	Common map[string]json.RawMessage // by digest
	// One fault stands for those of all ranks.
	Fault *fault.Error `json:",omitempty"`
}

type brief struct {
	Common    string
	Waits     []Wait        `json:",omitempty"`
	Transfers [2][]Entry    `json:",omitzero"`
	Waited    time.Duration `json:",omitempty"`
	Closed    bool          `json:",omitempty"`
}

type common struct {
	Collectives [DeviceCollectives + 1][]Entry
	Step        Step
}

// untimed returns the entries without their times. They still show whether each call is running.
func untimed(entries []Entry) (plain []Entry) {
	for _, entry := range entries {
		running := entry.running()
		if entry.Started, entry.Finished = 0, 0; running {
			entry.Started = 1
		}
		plain = append(plain, entry)
	}
	return plain
}

// briefOf returns the briefs of one rank.
func briefOf(r *Report) briefs {
	encoded := encode(common{[...][]Entry{untimed(r.Calls[HostCollectives]), untimed(r.Calls[DeviceCollectives])}, r.Step})
	digest := sha256.Sum256(encoded)
	b := &brief{
		Common: base64.RawStdEncoding.EncodeToString(digest[:9]),
		Waits:  r.Waits[:min(len(r.Waits), briefWaits)], Waited: r.Waited, Closed: r.Closed,
	}
	for i, calls := range r.Calls[HostTransfers:] {
		if running := slices.IndexFunc(calls, Entry.running); running >= 0 && running < len(calls)-1 {
			b.Transfers[i] = untimed(calls[running : running+1])
		}
		b.Transfers[i] = append(b.Transfers[i], untimed(calls[max(0, len(calls)-1):])...)
	}
	return briefs{Ranks: []*brief{b}, Common: map[string]json.RawMessage{b.Common: encoded}, Fault: r.Fault}
}

// add takes in the briefs of one rank.
func (all *briefs) add(rank int, one briefs) {
	all.Ranks[rank] = one.Ranks[0]
	maps.Copy(all.Common, one.Common)
	if all.Fault == nil && one.Fault != nil && one.Fault.Kind != fault.Closed {
		all.Fault = one.Fault
	}
}

// reports shares what is common among the reports, so they must not be changed.
func (all *briefs) reports() Reports {
	commons := map[string]*common{}
	for digest, encoded := range all.Common {
		if c := new(common); json.Unmarshal(encoded, c) == nil {
			commons[digest] = c
		}
	}
	reports := make(Reports, len(all.Ranks))
	for rank, b := range all.Ranks {
		if b == nil || commons[b.Common] == nil {
			continue
		}
		c := commons[b.Common]
		r := &Report{
			Calls: Calls{c.Collectives[HostCollectives], c.Collectives[DeviceCollectives], b.Transfers[0], b.Transfers[1]},
			Waits: b.Waits, Step: c.Step, Waited: b.Waited, Closed: b.Closed,
		}
		if r.Valid(len(reports)) {
			reports[rank] = r
		}
	}
	return reports
}

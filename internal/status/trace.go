package status

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/version"
)

// TraceVersion numbers the layout of a trace. Adding a key does not change it.
const TraceVersion = 1

// trace is in the Trace Event Format, which Perfetto and chrome://tracing open.
type trace struct {
	Events []event `json:"traceEvents"`
	Unit   string  `json:"displayTimeUnit"`
	// Base is Origin under the name that PyTorch's traces give it.
	Base  uint64 `json:"baseTimeNanoseconds"`
	About struct {
		Format  string `json:"format"`
		Version int    `json:"version"`
		Release string `json:"shoal_version"`
		// Origin is text because JSON numbers have too few digits.
		Origin uint64 `json:"origin_ns,string"`
	} `json:"otherData"`

	rows int
}

type event struct {
	Name     string         `json:"name"`
	Category string         `json:"cat,omitempty"`
	Phase    string         `json:"ph"`
	Process  int            `json:"pid"`
	Thread   int            `json:"tid"`
	Start    float64        `json:"ts"`
	Duration *float64       `json:"dur,omitempty"`
	Args     map[string]any `json:"args"`
}

// WriteTrace shows each rank as a process, and each of its tracks as one or more threads.
func WriteTrace(w io.Writer, surveys ...health.Survey) error {
	t := trace{Events: []event{}, Unit: "ns"}
	t.About.Format, t.About.Version, t.About.Origin = "shoal-trace", TraceVersion, originOf(earliestStart(surveys))
	t.Base, t.About.Release = t.About.Origin, version.Number
	process := 0
	for _, survey := range surveys {
		for rank, r := range survey.Reports {
			if process++; r == nil {
				continue
			}
			t.label("process_name", process, 0, processName(survey, rank))
			for track, entries := range r.Calls {
				t.addTrack(process, health.Track(track), entries, survey, rank)
			}
		}
	}
	return json.NewEncoder(w).Encode(t)
}

// originOf rounds down as PyTorch's profiler does, to a quarter of a year. Perfetto ignores where a trace's times start,
// so only traces with the same origin line up in it.
func originOf(nanoseconds uint64) uint64 {
	const quarter = 7889238 * uint64(time.Second)
	return nanoseconds - nanoseconds%quarter
}

func processName(survey health.Survey, rank int) string {
	who := survey.Ranks[rank]
	if who.Group = cmp.Or(survey.Label, who.Group); who.Group == "" {
		return fmt.Sprintf("%s %v", survey.Name, who)
	}
	return who.String()
}

func earliestStart(surveys []health.Survey) (earliest uint64) {
	for _, survey := range surveys {
		for _, r := range survey.Reports {
			if r == nil {
				continue
			}
			for _, entry := range slices.Concat(r.Calls[:]...) {
				if entry.Started != 0 && (earliest == 0 || entry.Started < earliest) {
					earliest = entry.Started
				}
			}
		}
	}
	return earliest
}

func (t *trace) label(kind string, process, thread int, name string) {
	t.Events = append(t.Events, event{Name: kind, Phase: "M", Process: process, Thread: thread, Args: map[string]any{"name": name}})
}

// addTrack spreads calls that overlap over several rows, since the slices of one must nest.
func (t *trace) addTrack(process int, track health.Track, entries []health.Entry, survey health.Survey, rank int) {
	// Thread numbers must differ from the processes' and from each other.
	const firstThread, never = 1 << 20, ^uint64(0)
	var freeAt []uint64
	for _, entry := range entries {
		if entry.Started == 0 {
			continue
		}
		row := slices.IndexFunc(freeAt, func(at uint64) bool { return at <= entry.Started })
		if row < 0 {
			row, freeAt = len(freeAt), append(freeAt, 0)
			t.label("thread_name", process, firstThread+t.rows+row, track.String()+"s")
		}
		shape := entry.Shape.Unpack()
		e := event{
			Name: shape.Collective.String(), Category: track.String(), Phase: "B", Process: process, Thread: firstThread + t.rows + row,
			Start: float64(entry.Started-t.About.Origin) / 1e3,
			Args: map[string]any{
				"number": entry.Number, "job_rank": survey.Ranks[rank].JobRank, "group": survey.Label,
				"call": fault.Translate(shape.String(), func(rank int) fault.Culprit { return mention(survey, rank) }),
			},
		}
		if freeAt[row] = never; entry.Finished >= entry.Started {
			e.Phase, e.Duration, freeAt[row] = "X", new(float64(entry.Finished-entry.Started)/1e3), entry.Finished
		}
		t.Events = append(t.Events, e)
	}
	t.rows += len(freeAt)
}

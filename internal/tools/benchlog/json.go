package benchlog

import (
	"encoding/json"
	"strings"

	"github.com/shoal/shoal/internal/textfile"
)

// report is what shoal bench --json prints.
type report struct {
	Collective, Device string
	Ranks              int
	Results            []timed
}

type result struct {
	Bytes                     int
	Type, Algorithm, Protocol string
	timing
	InPlace timing `json:"in_place"`
}

// timed holds a result only if it has a timing, so that a long list of empty ones takes little memory.
type timed struct{ *result }

func (t *timed) UnmarshalJSON(text []byte) error {
	var r result
	err := json.Unmarshal(text, &r)
	if r.Bytes > 0 && r.Microseconds > 0 {
		t.result = &r
	}
	return err
}

type timing struct {
	Microseconds float64 `json:"time_us"`
	BusBW        float64 `json:"busbw_gbps"`
	Wrong        int
}

// parseJSON reads one report, or several that were appended to a file.
func parseJSON(path, text string) (runs []Run, err error) {
	decoder := json.NewDecoder(strings.NewReader(text))
	line, counted := 1, int64(0)
	for decoder.More() {
		line, counted = line+strings.Count(text[counted:decoder.InputOffset()], "\n"), decoder.InputOffset()
		var r report
		if err := decoder.Decode(&r); err != nil {
			return nil, textfile.Errorf(path, line, "this is not the output of shoal bench --json: %w", err)
		}
		run := Run{Path: path, Line: line, Collective: collectiveIn(r.Collective), Ranks: r.Ranks, Device: r.Device, Shoal: true}
		for _, result := range r.Results {
			if result.result != nil {
				run.Rows = append(run.Rows, Row{
					Line: line, Bytes: result.Bytes, Type: result.Type, Algorithm: result.Algorithm, Protocol: result.Protocol,
					Microseconds: result.Microseconds, InPlace: result.InPlace.Microseconds,
					BusBW: result.BusBW, Wrong: result.Wrong + result.InPlace.Wrong,
				})
			}
		}
		if len(run.Rows) > 0 {
			runs = append(runs, run)
		}
	}
	return runs, nil
}
